"""Downloads from the Hugging Face hub, which is imported only when a download is requested."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from hdc_venice.utils.errors import InputError

URL_SCHEME = "hf://"
_URL_PATTERN = re.compile(
    r"hf://(?:(?P<repo_type>model|dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<filename>.*))?"
)


def download_file(
    repository: str, filename: str, *, revision: str | None = None, repo_type: str | None = None
) -> str:
    """Return the path of a file in the hub's cache. A cached commit needs no network."""
    import huggingface_hub

    return huggingface_hub.hf_hub_download(
        repository, filename, repo_type=repo_type, revision=revision
    )


def is_cached(repository: str, filename: str, revision: str) -> bool:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
    return isinstance(path, str)


def download_snapshot(repository: str, patterns: Sequence[str]) -> Path:
    """Return a directory with the files of `repository` that match the glob `patterns`."""
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))


def download_url(url: str, default_filename: str) -> str:
    """Download "hf://owner/repository[@revision][/file]", and return the file's path."""
    match = _URL_PATTERN.fullmatch(url)
    if not match:
        raise InputError(f"{url}: expected hf://owner/repository[@revision][/file]")
    with translate_download_errors(lambda cause: f"{url}: {cause}"):
        return download_file(
            match["repository"],
            match["filename"] or default_filename,
            revision=unquote(match["revision"]) if match["revision"] else None,
            repo_type=match["repo_type"],
        )


def get_hub_cache_directory() -> Path:
    import huggingface_hub

    return Path(huggingface_hub.constants.HF_HUB_CACHE)


@contextmanager
def translate_download_errors(format_message: Callable[[str], str]) -> Iterator[None]:
    """Convert any exception in the block to an `InputError`.

    `format_message` builds the new message from the first line of the original one.
    """
    try:
        yield
    except Exception as error:  # The hub's errors have no narrower common base class.
        lines = str(error).strip().splitlines()
        raise InputError(format_message(lines[0] if lines else "file not found")) from error
