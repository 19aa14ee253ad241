"""Caches of the candidate masks of a host, the model that the Venice re-ranker is fitted for."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from hdc_venice import InputError
from hdc_venice.venice import Cache, Samples, build_cache, label
from hdc_venice.venice.features import compute_features
from tests.venice.samples import make_candidates, make_labeled_samples

NUM_SAMPLES = 1100  # Three shards.
ALL_SAMPLES = make_labeled_samples(NUM_SAMPLES)


def produce_samples(indices):
    for batch_indices in itertools.batched(indices, 100):
        yield Samples(*(tensor[list(batch_indices)] for tensor in ALL_SAMPLES))


def test_build_cache_resumes_without_repeating_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("hdc_venice.venice.fitting.cache.MAX_READS_PER_MAPPING", 2000)
    build_cache(tmp_path, NUM_SAMPLES, produce_samples, process=(0, 2))
    with pytest.raises(InputError, match=r"shard_00001\.safetensors is missing"):
        Cache.open(tmp_path)
    requested_ranges = []

    def record_request(indices):
        requested_ranges.append(indices)
        return produce_samples(indices)

    build_cache(tmp_path, NUM_SAMPLES, record_request)
    assert requested_ranges == [range(512, 1024)]
    cache = Cache.open(tmp_path)
    indices = torch.randperm(NUM_SAMPLES)
    actual = {name: cache.gather_field(name, indices) for name in Samples._fields}
    expected = {name: tensor[indices] for name, tensor in ALL_SAMPLES._asdict().items()}
    assert_close(actual, expected)


def test_build_cache_rejects_the_directory_of_another_host(tmp_path):
    build_cache(tmp_path, 10, produce_samples, host="a")
    with pytest.raises(InputError, match="another host"):
        build_cache(tmp_path, 10, produce_samples, host="b")


def test_cache_open_rejects_caches_of_different_hosts(tmp_path):
    for fingerprint in ("a", "b"):
        build_cache(tmp_path / fingerprint, 10, produce_samples, host=fingerprint)
    with pytest.raises(InputError, match="other weights"):
        Cache.open(tmp_path / "a", tmp_path / "b")


def test_cache_features_equal_those_of_inference():
    candidates, gt_masks = make_candidates(9)
    cached_features = Cache([label(candidates, gt_masks, range(9))]).gather_features(
        torch.arange(9)
    )
    assert_close(cached_features, compute_features(candidates), atol=0, rtol=0)


def test_venice_fit_names_a_truncated_shard(tmp_path, cli):
    build_cache(tmp_path, 10, produce_samples)
    shard_path = tmp_path / "shard_00000.safetensors"
    shard_path.write_bytes(shard_path.read_bytes()[:-9])
    result = cli("venice", "fit", tmp_path, "--output", tmp_path / "venice.pth")
    assert result.is_input_error(shard_path, "damaged")


def test_venice_fit_names_an_incomplete_manifest(tmp_path, cli):
    build_cache(tmp_path, 10, produce_samples)
    (tmp_path / "cache.json").write_text('{"format": "feature cache", "format_version": 1}')
    result = cli("venice", "fit", tmp_path, "--output", tmp_path / "venice.pth")
    assert result.is_input_error("cache.json", "samples")
