"""Decoding images: their stored values at full bit depth, and their 8-bit RGB rendering."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from hdc_venice.utils.errors import InputError

_BIT_DEPTHS = (8, 10, 12, 14, 16)  # The depths that cameras and scanners store in 16-bit files.
# The gray levels that can replace transparency.
_BACKGROUND_LEVELS = (255, 0, 128)  # White, black and gray, in order of preference.
# A pixel resembles a background if all of its channels differ from it by less than this.
_MIN_BACKGROUND_CONTRAST = 32
# The fraction of the visible pixels that may resemble the background.
_MAX_LOW_CONTRAST_FRACTION = 0.1
_BITS_PER_SAMPLE_TAG = 258  # TIFF's BitsPerSample.
EXIF_ORIENTATION_TAG = 0x0112


class Pixels(NamedTuple):
    color: np.ndarray  # (H, W, 1) or (H, W, 3)
    alpha: np.ndarray | None = None  # (H, W) uint8, or None if every pixel is opaque
    indices: np.ndarray | None = None  # (H, W) each pixel's entry in the palette, if there is one


def read_pixels(image: Image.Image) -> Pixels:
    """Decode an image upright, with its palette and its color key applied."""
    indices = None
    if _has_16_bit_color(image):
        channels = _decode_16_bit_color(image)
    else:
        image = ImageOps.exif_transpose(image)
        if image.mode in ("P", "PA"):
            indices = _to_array(image)[..., 0]
        if image.mode.startswith(("I", "F")):  # Converting these would clip them to 8 bits.
            channels = _to_array(image)
            color_key = image.info.get("transparency")
            if color_key is not None:
                return _make_pixels(channels, np.uint8(255) * (channels[..., 0] != color_key), None)
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            channels = _to_array(image.convert(f"{mode}A" if image.has_transparency_data else mode))
    if channels.shape[2] in (1, 3):
        return Pixels(channels, None, indices)
    alpha = channels[..., -1]
    return _make_pixels(channels[..., :-1], _scale_to_uint8(alpha), indices)


def _to_array(image: Image.Image) -> np.ndarray:
    """Return (H, W, C), also for a single channel."""
    return np.atleast_3d(np.asarray(image))


def _make_pixels(color: np.ndarray, alpha: np.ndarray, indices: np.ndarray | None) -> Pixels:
    return Pixels(color, alpha if alpha.min() < 255 else None, indices)


def _has_16_bit_color(image: Image.Image) -> bool:
    """Whether this is an undecoded file with 16-bit color, which Pillow truncates to 8 bits."""
    tiles = getattr(image, "tile", None)
    if image.mode not in ("RGB", "RGBA") or not tiles or image.tell():
        return False
    if image.format == "TIFF":
        return 16 in getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, ())
    decoder_args = tiles[0].args
    if image.format == "PNG":
        return ";16" in decoder_args
    return image.format == "PPM" and decoder_args[-1] == 65535


def _decode_16_bit_color(image: Image.Image) -> np.ndarray:
    """Decode with OpenCV to upright (H, W, 3 or 4) uint16, in RGB(A) order."""
    import cv2

    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    image.fp.seek(0)
    file_bytes = image.fp.read()
    # The caller's image stays undecoded, so that it can be passed again.
    image = Image.open(io.BytesIO(file_bytes))
    bgra = cv2.imdecode(np.frombuffer(file_bytes, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgra is not None and bgra.ndim == 3:
        planes = [Image.fromarray(bgra[..., index]) for index in (2, 1, 0, 3)[: bgra.shape[2]]]
        if image.format != "TIFF":  # OpenCV applies a TIFF's orientation itself.
            for plane in planes:
                plane.getexif()[EXIF_ORIENTATION_TAG] = image.getexif().get(EXIF_ORIENTATION_TAG, 1)
        channels = np.dstack([_to_array(ImageOps.exif_transpose(plane)) for plane in planes])
        # `cv2.imdecode` silently misreads some 16-bit layouts. Accept its result only if the high
        # 8 bits match Pillow's.
        high_bits = (channels[..., :3] >> 8).view(np.int16)
        expected = _to_array(ImageOps.exif_transpose(image))[..., :3]
        if high_bits.shape == expected.shape and np.abs(high_bits - expected).max() <= 1:
            return channels
    raise InputError("its 16-bit color cannot be decoded. Save it as PNG, or with 8 bits")


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an image upright and in 8-bit RGB. Transparency gets a contrasting background."""
    is_opaque_8_bit = image.mode in ("RGB", "L") and not image.has_transparency_data
    if is_opaque_8_bit and not _has_16_bit_color(image):
        image.load()
        # `exif_transpose` copies the image even for the upright orientation 1, so skip it there.
        if image.getexif().get(EXIF_ORIENTATION_TAG, 1) != 1:
            image = ImageOps.exif_transpose(image)
        return image if image.mode == "RGB" else image.convert("RGB")
    color, alpha, _ = read_pixels(image)
    color = _scale_to_uint8(color)
    rgb_image = Image.fromarray(color if color.shape[2] == 3 else color[..., 0]).convert("RGB")
    if alpha is None or not alpha.any():  # Some programs leave an unused alpha channel at zero.
        return rgb_image
    level = _choose_background_level(color[alpha > alpha.max() // 2])
    background = Image.new("RGB", rgb_image.size, (level, level, level))
    return Image.composite(rgb_image, background, Image.fromarray(alpha))


def _scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale to uint8 from the smallest usual bit depth that fits, as files seldom state theirs."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise InputError(
            f"its pixels are {values.dtype} from {values.min():g} to {values.max():g}, which have "
            "no known range. Save it with 8 or 16 unsigned bits"
        )
    if (values % 257).any():
        bit_depth = next(bits for bits in _BIT_DEPTHS if int(values.max()) < 2**bits)
    else:  # Multiples of 257 were scaled from 8 to 16 bits, even if the maximum is low.
        bit_depth = 16
    return (values >> (bit_depth - 8)).astype(np.uint8)


def _choose_background_level(visible_colors: np.ndarray) -> int:
    """Choose the gray level of the background for (N, C) visible colors.

    It is the first of `_BACKGROUND_LEVELS` that resembles at most `_MAX_LOW_CONTRAST_FRACTION` of
    them, or else the one that resembles the fewest.
    """
    darkest_channels = visible_colors.min(1)
    brightest_channels = visible_colors.max(1)

    def compute_cost(level: int) -> float:
        is_similar = darkest_channels > level - _MIN_BACKGROUND_CONTRAST
        is_similar &= brightest_channels < level + _MIN_BACKGROUND_CONTRAST
        return max(_MAX_LOW_CONTRAST_FRACTION, is_similar.mean())

    return min(_BACKGROUND_LEVELS, key=compute_cost)
