"""Reading and writing images and masks. Reading applies the EXIF orientation."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from hdc_venice.data.codecs.pixels import EXIF_ORIENTATION_TAG, Pixels, convert_to_rgb, read_pixels
from hdc_venice.data.record import Record, Size, Value
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath, open_atomic

ImageLike = StrPath | Image.Image | np.ndarray

MAX_PIXELS = 178_956_970  # Pillow's decompression bomb limit.
# Only these formats are opened, because some of Pillow's others, such as EPS, run a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif", ".jp2"),
)
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.

register_heif_opener()


@contextmanager
def _open_image(path: StrPath, file: IO[bytes] | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(file or path, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path}: not an image of a known format ({', '.join(_FORMATS)}). Save other "
            "formats, such as camera RAW, as JPEG"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path}: exceeds the limit of {MAX_PIXELS:,} pixels. Scale it down"
        ) from error
    except Exception as error:  # Pillow raises many exception types for damaged files.
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def read_image(source: ImageLike) -> Image.Image:
    """Return a path, a Pillow image or a uint8 array as an upright RGB image."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            raise InputError(
                f"an image array must be uint8 (H, W, 3) or (H, W), not {source.dtype} "
                f"{source.shape}"
            )
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        return _decode_rgb(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"give one image as a path, a PIL image or an array, not {type(source).__name__}"
        )
    with _open_image(source) as image:
        return _decode_rgb(image)


def read_reduced_image(path: StrPath, min_size: int) -> Image.Image:
    """Like `read_image`, but decode a large JPEG faster, with edges of at least `min_size`."""
    with _open_image(path) as image:
        image.draft(None, (min_size, min_size))
        return _decode_rgb(image)


def read_upload(file: IO[bytes], name: str) -> Image.Image:
    """Like `read_image`, for an open file."""
    with _open_image(name, file) as image:
        return _decode_rgb(image)


def _decode_rgb(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"an image must have 1 to {MAX_PIXELS:,} pixels")
    return convert_to_rgb(image)


def write_image(path: StrPath, image: Image.Image, *, is_mask: bool = False) -> None:
    """Write atomically, in the format of the path's suffix. A mask needs a lossless format."""
    formats = ("PNG", "TIFF", "BMP") if is_mask else ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
    file_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if file_format not in formats:
        raise InputError(
            f"{path}: unsupported image format. Give it the suffix of one of {', '.join(formats)}"
        )
    options = {"compress_level": 1} if file_format == "PNG" else {}
    with open_atomic(path) as file:
        image.save(file, file_format, **options)


def resize_image(image: Image.Image, size: Size) -> np.ndarray:
    """Resize to (H, W, 3) with Pillow's bilinear filter, as HDC's authors do."""
    height, width = size
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR))


def read_size(path: StrPath, *, verify: bool = False) -> Size:
    """Return the upright size. With `verify`, also check that the whole file decodes."""
    with _open_image(path) as image:
        width, height = image.size
        if verify:
            image.draft(None, (1, 1))  # A JPEG decodes faster at an eighth of its size.
            _decode_rgb(image)
        # Pillow already gives a TIFF's size upright.
        is_transposed = (
            image.format != "TIFF"
            and image.getexif().get(EXIF_ORIENTATION_TAG) in _TRANSPOSING_ORIENTATIONS
        )
        return (width, height) if is_transposed else (height, width)


def count_pixels(path: StrPath) -> int:
    """Count the pixels from the header alone. `read_size` may have to decode a whole PNG."""
    with _open_image(path) as image:
        return image.width * image.height


class ImageSizeCache:
    """Returns the size of a record's image, and caches the sizes that it read from files."""

    def __init__(self) -> None:
        self._read_size = functools.lru_cache(maxsize=1024)(read_size)

    def __call__(self, record: Record) -> Size:
        return record.size or self._read_size(record.image)


def find_images(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return sorted lists of the images and the other files in a tree, without hidden files."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    files: list[Path] = []
    visited_directories = {directory.resolve()}  # A symbolic link may lead back to one of them.
    for parent, subdirectories, file_names in os.walk(
        directory, onerror=raise_input_error, followlinks=True
    ):
        unvisited = []
        for name in sorted(subdirectories):
            resolved_path = Path(parent, name).resolve()
            if not name.startswith(".") and resolved_path not in visited_directories:
                visited_directories.add(resolved_path)
                unvisited.append(name)
        subdirectories[:] = unvisited
        files += [Path(parent, name) for name in sorted(file_names) if not name.startswith(".")]
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    return images, [path for path in files if path.suffix.lower() not in _SUFFIXES]


def read_labels(path: StrPath) -> Pixels:
    """Return the stored values of a mask or a label image."""
    with _open_image(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise InputError("JPEG is lossy, so it cannot hold a mask. Save the mask as PNG")
        return read_pixels(image)


def read_mask(path: StrPath, value: Value | None = None) -> np.ndarray:
    """Return (H, W) bool: the foreground of a mask image, or the pixels that have `value`."""
    # Imported here because OpenCV is slow to import.
    from hdc_venice.data.codecs.binarization import binarize_mask, select_label_value

    pixels = read_labels(path)
    with prefix_errors(path):
        return binarize_mask(pixels) if value is None else select_label_value(pixels, value)
