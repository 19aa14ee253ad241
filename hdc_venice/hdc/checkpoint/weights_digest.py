"""Identifying tested weights by their content, as other weights may later replace their file."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from hdc_venice.hdc.checkpoint.model_file import locate_model
from hdc_venice.utils.hashing import hash_chunks
from hdc_venice.weights import read_tensors, resolve_weights_path


def hash_weights(model_source: str, venice_source: str) -> str:
    """Hash the content of a model file and, if it is named, of a Venice re-ranker's file."""
    return hash_chunks(_serialize_files(model_source, venice_source)).hex()[:32]


def _serialize_files(model_source: str, venice_source: str) -> Iterator[bytes]:
    yield from _serialize_content(read_tensors(locate_model(model_source)))
    if venice_source:
        # The file of a custom postprocessor can have any format, so its bytes are hashed.
        venice_path = Path(resolve_weights_path(venice_source, "venice_final.pth"))
        if venice_path.is_file():
            yield venice_path.read_bytes()


def _serialize_content(value: object) -> Iterator[bytes]:
    """Yield the bytes to hash. Test results store the hash, so they must not change."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield repr(key).encode()
            yield from _serialize_content(item)
    elif isinstance(value, torch.Tensor):
        yield value.detach().flatten().view(torch.uint8).numpy().tobytes()
    else:
        yield repr(value).encode()
