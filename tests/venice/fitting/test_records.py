"""Caching the candidate masks that a host function returns for the records of a dataset."""

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice.data import load_dataset
from hdc_venice.metrics.scorer import PROTOCOLS, Scorer
from hdc_venice.venice import Cache, Candidates
from hdc_venice.venice.fitting.records import cache_dataset, hash_samples
from tests.support import write_lines

HOST_MODULE_SOURCE = """
import os
import torch
from hdc_venice.venice import Candidates

def run_host(records):
    logits = torch.full((len(records), 2, 4, 4), float(os.environ["HOST_WEIGHT"]))
    return Candidates(logits, torch.ones(len(records), 2))

def run_other_host(records):
    return run_host(records)
"""


@pytest.mark.parametrize("changed_input", ["mask", "function", "code", "weights"])
def test_venice_cache_resumes_only_with_unchanged_inputs(tmp_path, cli, monkeypatch, changed_input):
    Image.new("RGB", (8, 8)).save(tmp_path / "image.png")
    Image.new("L", (8, 8), 255).save(tmp_path / "mask.png")
    entry = {"image": "image.png", "expression": "all", "targets": [{"mask": "mask.png"}]}
    dataset_path = write_lines(tmp_path / "dataset.jsonl", [entry])
    module_name = f"host_with_new_{changed_input}"
    module_path = tmp_path / f"{module_name}.py"
    module_path.write_text(HOST_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOST_WEIGHT", "1")
    command = ["venice", "cache", "--dataset", dataset_path, "--output", tmp_path / "cache"]
    host_name = f"{module_name}:run_host"
    for _ in range(2):
        assert cli(*command, "--host", host_name).status == 0

    if changed_input == "mask":
        Image.fromarray(np.eye(8, dtype=bool)).save(tmp_path / "mask.png")
    elif changed_input == "function":
        host_name = f"{module_name}:run_other_host"
    elif changed_input == "code":
        module_path.write_text(HOST_MODULE_SOURCE.replace("ones", "zeros"))
    else:
        monkeypatch.setenv("HOST_WEIGHT", "2")
    assert cli(*command, "--host", host_name).is_input_error("Use a new directory")


def test_venice_cache_rejects_several_gpus_for_a_host_function(tmp_path, cli):
    command = ["venice", "cache", "--dataset", tmp_path / "dataset.jsonl", "--output", tmp_path]
    assert cli(*command, "--host", "module:host", "--num-gpus", 2).is_input_error("one process")


def test_hash_samples_depends_on_the_protocol(synthetic_directory):
    dataset = load_dataset(synthetic_directory / "test.jsonl")
    scorers = [Scorer(dataset, protocol) for protocol in PROTOCOLS]
    assert len({hash_samples(dataset, np.zeros(1), [scorer]) for scorer in scorers}) == 2


def test_cache_dataset_labels_boxes_and_ignored_regions_like_the_scorer(tmp_path):
    Image.new("RGB", (16, 8)).save(tmp_path / "image.png")
    shared_fields = {"image": "image.png", "expression": "a"}
    left_polygon = {"segmentation": [[0, 0, 8, 0, 8, 8, 0, 8]]}
    entries = [
        shared_fields | {"targets": [{"bbox": [0, 0, 8, 8]}]},
        shared_fields | {"targets": [left_polygon], "ignore": [{"bbox": [8, 0, 8, 8]}]},
    ]
    dataset_path = write_lines(tmp_path / "dataset.jsonl", entries)
    # The candidates are the diagonal of the left half, and the whole image.
    logits = torch.stack([2 * torch.eye(8, 16) - 1, torch.ones(8, 16)]).expand(2, -1, -1, -1)
    cache_dataset(lambda _: Candidates(logits, torch.ones(2, 2)), dataset_path, tmp_path / "cache")
    assert Cache.open(tmp_path / "cache").ious.tolist() == [[1, 0.5], [1 / 8, 1]]
