import torch

from hdc_venice.ops.components import (
    connected_components,
    connected_components_reference,
)


def test_components_reference_matches_opencv():
    torch.manual_seed(0)
    serpentine_mask = torch.zeros(31, 40, dtype=torch.bool)
    serpentine_mask[::2] = True
    serpentine_mask[1::4, 0] = True
    serpentine_mask[3::4, -1] = True
    masks = torch.cat(
        [serpentine_mask[None], torch.rand(21, 31, 40) < torch.linspace(0, 1, 21)[:, None, None]]
    )
    for actual, expected in zip(
        connected_components_reference(masks), connected_components(masks), strict=True
    ):
        assert torch.equal(actual > 0, expected > 0)
        label_pairs = set(zip(actual.flatten().tolist(), expected.flatten().tolist(), strict=True))
        assert len(label_pairs) == len(actual.unique()) == len(expected.unique())
