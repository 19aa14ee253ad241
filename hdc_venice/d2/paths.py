"""The package's configs and named models, for code that opens files through `PathManager`."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from iopath.common.file_io import NativePathHandler

from hdc_venice.config.loading import expand_package_prefix
from hdc_venice.hdc.checkpoint.model_file import ModelFile, locate_model
from hdc_venice.hdc.checkpoint.model_zoo import MODELS
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile
from hdc_venice.utils.files import get_cache_directory
from hdc_venice.utils.hashing import hash_file, hash_json


class PackagePathHandler(NativePathHandler):
    """Handles local paths as iopath does, and also `hdc-venice://` configs and model names.

    A handler for a prefix would not be called for either: a name has no prefix, and fvcore prepends
    the including file's directory to a `_BASE_`.
    """

    def _open(self, path: str, *args: Any, **kwargs: Any) -> IO[Any]:
        return super()._open(expand_package_prefix(path), *args, **kwargs)

    def _isfile(self, path: str, **kwargs: Any) -> bool:
        return super()._isfile(expand_package_prefix(path), **kwargs)

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        if is_model_name(path):
            return str(cache_complete_model(path))
        return super()._get_local_path(path, **kwargs)


def is_model_name(path: str) -> bool:
    """Return whether `path` names a model. As in `Checkpointer.load`, a file takes precedence."""
    return path in MODELS and not os.path.isfile(path)  # noqa: PTH113


def cache_complete_model(name: str) -> Path:
    """Return a file with all weights of a named model, including those of its frozen encoders.

    For an open-vocabulary model, the file holds its base HDC model, which fine-tuning starts from.
    """
    if open_file := OpenVocabularyModelFile.read_if_open_vocabulary(name):
        return cache_complete_model(open_file.base)
    model_file = ModelFile.read(name)
    source_path = Path(locate_model(name))
    if not model_file.encoders:
        return source_path
    # The state-dict keys of the encoders depend on the version of transformers.
    key = hash_json([hash_file(source_path).hex(), version("transformers")])
    path = get_cache_directory() / "models" / f"{source_path.stem}-{key}.pth"
    if not path.exists():
        model_file._replace(weights=model_file.load_all_weights(), encoders={}).write(path)
    return path
