"""Attaching the Venice re-ranker to a host, the model whose masks it chooses among."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import ImageList
from torch import nn

from hdc_venice import InputError, Predictor
from hdc_venice.d2 import Tap, attach_postprocessor, detach_postprocessor, load_config, load_model
from hdc_venice.d2.catalog import SampleIndexLookup, hash_record
from hdc_venice.d2.postprocessor import get_postprocessor_hook
from hdc_venice.data import Dataset, Record
from hdc_venice.venice import Recipe, Venice
from hdc_venice.venice.model import Host


class PaddingHost(nn.Module):
    """Pads its batch as Mask2Former does. Its only mask is the image's first channel."""

    def __init__(self, encoder_name, size_divisibility):
        super().__init__()
        self.encoder_name = encoder_name
        self.size_divisibility = size_divisibility
        self.sem_seg_head = nn.Identity()
        self.add_module(encoder_name, nn.AvgPool2d(4))

    def forward(self, batched_inputs):
        images = [sample["image"] for sample in batched_inputs]
        padded_images = ImageList.from_tensors(images, self.size_divisibility).tensor
        logits = self.get_submodule(self.encoder_name)(padded_images) - 0.5
        self.sem_seg_head({"pred_masks": logits, "pred_logits": torch.zeros(len(logits), 1, 2)})
        return [{} for _ in batched_inputs]


class BatchDictHost(nn.Module):
    """Like the model DeRIS, it returns one dictionary for the whole batch."""

    def __init__(self):
        super().__init__()
        self.perception_branch = nn.Identity()

    def forward(self):
        log_odds = torch.tensor([[3.0, 1, 4], [0, 1, 0]])
        self.perception_branch(
            {
                "pred_masks": torch.eye(3)[:, None].expand(2, 3, 1, 3) - 0.5,
                "pred_refer_logits": torch.stack([log_odds, torch.zeros_like(log_odds)], 2),
                "query_feat": torch.zeros(2, 3, 4),
            }
        )
        return {"pred_masks": "host output"}


@pytest.fixture
def deris_cfg(tmp_path):
    """A config with an unfitted Venice. Its gate is closed, so it keeps the host's prediction."""
    path = tmp_path / "venice.pth"
    Venice(Recipe(width=16, heads=2, members=1), Host(candidates=5, embedding_size=4)).save(path)
    return load_config(None, ["MODEL.VENICE.ADAPTER", "deris", "MODEL.VENICE.WEIGHTS", str(path)])


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    ("encoder_name", "size_divisibility"), [("backbone", 32), ("backbone", 2048), ("encoder", 32)]
)
@pytest.mark.parametrize("sizes", [[(428, 640)], [(428, 640), (640, 428), (301, 203)]])
def test_tap_removes_the_padding_of_mask2former(encoder_name, size_divisibility, sizes):
    gt_masks = [
        F.pad(torch.ones(120, 120), (width - 120, 0, height - 140, 20)) for height, width in sizes
    ]
    host = PaddingHost(encoder_name, size_divisibility).eval()
    with Tap(host, load_config(None, ["MODEL.VENICE.ADAPTER", "mask2former"])) as tap:
        host(batched_inputs=[{"image": mask[None]} for mask in gt_masks])
        candidates = tap.take()
    no_target = torch.zeros(len(sizes), dtype=bool)
    assert candidates.compute_ious([mask.bool() for mask in gt_masks], no_target).min() > 0.98


def test_postprocessor_adds_lists_to_a_batch_dictionary(deris_cfg):
    results = attach_postprocessor(BatchDictHost().eval(), deris_cfg)()
    assert results["pred_masks"] == "host output"
    assert results["no_target"] == [False, True]
    assert (results["logits"][0] > 0).tolist() == [[True, False, True]]


def test_attach_postprocessor_replaces_an_earlier_one(deris_cfg):
    host = attach_postprocessor(BatchDictHost().eval(), deris_cfg)
    first_hook = get_postprocessor_hook(host)
    first_hook.postprocess = mock.Mock()
    second_hook = get_postprocessor_hook(attach_postprocessor(host, deris_cfg))
    second_hook.postprocess = mock.Mock(wraps=second_hook.postprocess)
    assert "venice" in host()
    first_hook.postprocess.assert_not_called()
    second_hook.postprocess.assert_called_once()


def test_detach_postprocessor_restores_the_host(deris_cfg):
    host = BatchDictHost().eval()
    attach_postprocessor(host, deris_cfg)
    attach_postprocessor(host, deris_cfg)
    assert detach_postprocessor(host)() == {"pred_masks": "host output"}
    assert not any(module._forward_hooks for module in host.modules())


@pytest.mark.parametrize("copy_function", [copy.deepcopy, copy_by_pickling])
def test_model_copy_has_an_independent_postprocessor(
    trained_run_directory, synthetic_directory, copy_function
):
    venice_path = trained_run_directory / "venice_final.pth"
    cfg = load_config(None, ["MODEL.VENICE.WEIGHTS", str(venice_path)])
    model = attach_postprocessor(load_model(trained_run_directory / "model_final.pth"), cfg)

    def predict_gains(predictor):
        prediction = predictor(synthetic_directory / "test/0.png", "red circle")
        return [candidate.gain for candidate in prediction.rivals]

    original = Predictor(model)
    expected_gains = predict_gains(original)
    detached_copy = copy_function(original)
    modified_copy = copy_function(original)
    assert predict_gains(detached_copy) == expected_gains
    detach_postprocessor(detached_copy.model)
    assert predict_gains(detached_copy) == []
    doubled_weights = {key: 2 * value for key, value in model.state_dict().items()}
    modified_copy.model.load_state_dict(doubled_weights)
    with pytest.raises(InputError, match="other weights"):
        predict_gains(modified_copy)
    assert len(predict_gains(original)) == len(expected_gains) > 1


def test_sample_index_lookup_matches_entries_without_ids_by_content():
    records = [Record(index, "a.png", text, ()) for index, text in enumerate(["cup", "dog", "cup"])]
    lookup = SampleIndexLookup(Dataset("custom", records))
    samples = [{"id": 0, "content": hash_record(records[index])} for index in (1, 0, 0)]
    assert [lookup.pop_index(sample) for sample in samples] == [1, 0, 2]
    with pytest.raises(InputError, match="came twice"):
        lookup.pop_index(samples[0])
