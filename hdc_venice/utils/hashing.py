"""SHA-256 hashes of bytes, text, files and settings. Stored files depend on their values."""

import hashlib
import json
from collections.abc import Buffer, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hdc_venice.utils.files import StrPath

_UNIT_INTERVAL_BYTES = 6  # 48 bits, which a float64 holds exactly.


def hash_chunks(chunks: Iterable[Buffer | str]) -> bytes:
    """Return the digest of the concatenated `chunks`. Text is encoded as UTF-8."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk)
    return hasher.digest()


def hash_to_hex(*chunks: Buffer | str, length: int | None = None) -> str:
    """Return the first `length` hexadecimal digits of the digest of `chunks`."""
    return hash_chunks(chunks).hex()[:length]


def hash_json(value: object, length: int | None = None) -> str:
    """Hash JSON-serializable settings. Unlike `repr`, JSON does not depend on class names."""
    return hash_to_hex(json.dumps(value, sort_keys=True), length=length)


def hash_file(path: StrPath) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def digest_to_key(digest: bytes) -> int:
    """Return the first 63 bits of `digest`, which fit a non-negative int64."""
    return int.from_bytes(digest[:8]) >> 1


def hash_to_unit_interval(keys: ArrayLike, salt: str) -> np.ndarray:
    """Hash each key to a float in [0, 1). Each `salt` gives independent values.

    A split by these values assigns each image independently of the other images.
    """
    unique_keys, inverse_indices = np.unique(keys, return_inverse=True)
    digests = (hash_chunks([f"{salt} {key}"]) for key in unique_keys.tolist())
    integers = [int.from_bytes(digest[:_UNIT_INTERVAL_BYTES]) for digest in digests]
    return (np.array(integers) / 256**_UNIT_INTERVAL_BYTES)[inverse_indices]
