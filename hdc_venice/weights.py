"""Weight files: opened without running code, versioned, and loaded strictly."""

import argparse
import pickle
import re
import threading
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hdc_venice import hub
from hdc_venice.upgrade import upgrade_content
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import StrPath, open_atomic
from hdc_venice.utils.hashing import hash_to_hex

FORMAT_VERSION = 1

# The globals that `torch.load` may unpickle besides its defaults. Other projects' checkpoints often
# hold an `argparse.Namespace`, and metrics that are NumPy scalars.
_NUMPY_SCALAR_CONSTRUCTOR: Any = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
    np.dtypes.Int64DType,
    _NUMPY_SCALAR_CONSTRUCTOR,
    (_NUMPY_SCALAR_CONSTRUCTOR, "numpy.core.multiarray.scalar"),  # Its name in NumPy 1.
]
_SAFE_GLOBALS_LOCK = threading.Lock()  # torch has one list of safe globals for the whole process.
_FINGERPRINT_VALUES_PER_PARAMETER = 64


def read_tensors(path: StrPath) -> dict[str, Any]:
    """Read a safetensors file or a `torch.save` dictionary. Tensors are memory-mapped."""
    path = Path(path)
    if not path.is_file():
        cause = "is a directory, not a weight file" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = _load_torch_file(path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: not a weight file, or one that holds Python objects, which could run code"
        ) from error
    except Exception as error:  # Damaged files raise many exception types.
        raise InputError(f"{path}: damaged, or not a weight file ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds a {type(content).__name__}, not a dictionary of weights")
    return content


def _load_torch_file(path: Path) -> object:
    with _SAFE_GLOBALS_LOCK:
        # On exit, `safe_globals` removes all its entries, even those that the user had registered.
        registered_globals = torch.serialization.get_safe_globals()
        new_globals = [entry for entry in _SAFE_GLOBALS if entry not in registered_globals]
        with torch.serialization.safe_globals(new_globals):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def check_format(path: StrPath, content: Mapping[str, Any], file_format: str) -> None:
    """Reject a stored file that is not a `file_format` file, or is from a later release."""
    if "format" not in content:
        raise InputError(
            f"{path}: not a {file_format} file of hdc_venice. "
            "Convert a file of the papers' authors with `hdc-venice import-weights`; in "
            "your own trainer, write one with `hdc_venice.d2.save_model`"
        )
    if content["format"] != file_format:
        raise InputError(
            f"{path}: is a {content['format']} file, where a {file_format} file is needed"
        )
    version = content.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade hdc_venice"
        )


def build_format_header(file_format: str) -> dict[str, Any]:
    return {"format": file_format, "format_version": FORMAT_VERSION}


def read_stored(path: StrPath, file_format: str, required_entries: Iterable[str]) -> dict[str, Any]:
    """Read a file that `write_stored` wrote, in this or an earlier release, and upgrade it."""
    content = read_tensors(path)
    check_format(path, content, file_format)
    missing_entries = [entry for entry in required_entries if entry not in content]
    if missing_entries:
        raise InputError(
            f"{path}: lacks its {format_list(missing_entries)}. The file is damaged or incomplete"
        )
    return upgrade_content(content, file_format)


def write_stored(path: StrPath, file_format: str, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, with a header that names its format and version."""
    with open_atomic(path) as file:
        torch.save({**build_format_header(file_format), **content}, file)


def require_state_dict(state: object) -> None:
    """Raise an `InputError` unless `state` maps names to tensors."""
    is_state_dict = isinstance(state, Mapping) and all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    )
    if not is_state_dict:
        raise InputError("damaged: `model` does not hold weights by name")


def load_strictly(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load `state` into `module`. If any key or shape differs, load nothing and raise."""
    require_state_dict(state)
    module_state = module.state_dict()
    mismatches = {
        "missing": [key for key in module_state if key not in state],
        "unknown": [key for key in state if key not in module_state],
        "of another shape": [
            f"{key} {list(state[key].shape)} for {list(value.shape)}"
            for key, value in module_state.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    causes = [f"{label}: {format_list(keys)}" for label, keys in mismatches.items() if keys]
    if causes:
        raise InputError(f"the weights do not fit the model; {'; '.join(causes)}")
    module.load_state_dict(state)


def rename_key(key: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply each (regular expression, replacement) of `rules` to a state-dict key, in order."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def fingerprint(module: nn.Module) -> str:
    """Return a short hash that identifies a module's weights, from a sample of every parameter."""
    chunks = []
    for parameter in module.parameters():
        values = parameter.detach().flatten()
        stride = max(1, len(values) // _FINGERPRINT_VALUES_PER_PARAMETER)
        chunks.append(values[::stride].float().cpu().numpy().tobytes())
    return hash_to_hex(*chunks, length=16)


def resolve_weights_path(source: StrPath, default_filename: str) -> StrPath:
    """Return a local path unchanged, and download "hf://owner/repository[@revision][/file]"."""
    if str(source).startswith(hub.URL_SCHEME):
        return hub.download_url(str(source), default_filename)
    return source
