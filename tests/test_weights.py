import argparse

import huggingface_hub
import pytest
import torch

from hdc_venice import InputError
from hdc_venice.weights import read_tensors, resolve_weights_path


def test_read_tensors_preserves_registered_safe_globals(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save({"args": argparse.Namespace(lr=1)}, path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        expected_globals = set(torch.serialization.get_safe_globals())
        assert read_tensors(path)["args"].lr == 1
        assert set(torch.serialization.get_safe_globals()) == expected_globals


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hf://me/hdc", ("me/hdc", "default.pth", None, None)),
        ("hf://me/hdc/a/b@2.pth", ("me/hdc", "a/b@2.pth", None, None)),
        ("hf://me/hdc@v1.0", ("me/hdc", "default.pth", None, "v1.0")),
        ("hf://models/me/hdc@main/b.pth", ("me/hdc", "b.pth", "model", "main")),
        ("hf://me/hdc@refs/pr/3/b.pth", ("me/hdc", "b.pth", None, "refs/pr/3")),
        ("hf://datasets/me/hdc@a%2Fb/", ("me/hdc", "default.pth", "dataset", "a/b")),
    ],
)
def test_resolve_weights_path_parses_hub_url(monkeypatch, url, expected):
    def mock_download(repository, filename, *, repo_type, revision):
        return repository, filename, repo_type, revision

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_download)
    assert resolve_weights_path(url, "default.pth") == expected


def test_resolve_weights_path_rejects_url_without_owner():
    with pytest.raises(InputError, match="owner/repository"):
        resolve_weights_path("hf://hdc", "default.pth")
