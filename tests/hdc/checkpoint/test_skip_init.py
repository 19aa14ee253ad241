import torch

from hdc_venice.hdc.checkpoint.skip_init import SkipInit


def test_skip_init_replaces_normal_sampling_with_the_mean():
    with SkipInit():
        assert torch.full((3,), 1e30).normal_(0.5, 0.02, generator=None).tolist() == [0.5] * 3
