import io
import re
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFilter

from hdc_venice import InputError
from hdc_venice.data.images import find_images, read_image, read_mask, read_size

GRAY = np.random.default_rng(0).integers(0, 256, (40, 60), dtype=np.uint8)
RGB = np.repeat(GRAY[..., None], 3, 2)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_read_image_and_read_size_apply_exif_orientation(
    tmp_path, suffix, orientation, quarter_turns
):
    upright_path = tmp_path / f"plain.{suffix}"
    Image.fromarray(RGB).save(upright_path)
    path = tmp_path / f"rotated.{suffix}"
    Image.fromarray(RGB).save(path, exif=make_exif(orientation))
    expected = np.rot90(read_image(upright_path), quarter_turns)
    np.testing.assert_array_equal(read_image(path), expected)
    with Image.open(path) as opened_image:
        np.testing.assert_array_equal(read_image(opened_image), expected)
    assert read_size(path) == read_size(path, verify=True) == expected.shape[:2]


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.fromarray(GRAY), "png"),
        (Image.fromarray(GRAY.astype(np.uint16) * 257), "png"),
        (Image.fromarray(GRAY.astype(np.uint16) * 257), "tif"),
        (Image.fromarray(RGB).convert("RGBA"), "png"),
        (Image.fromarray(GRAY).convert("LA"), "png"),
        (Image.fromarray(GRAY).convert("P"), "png"),
        (Image.fromarray(RGB).convert("CMYK"), "tif"),
    ],
)
def test_read_image_converts_every_pixel_format_to_rgb(tmp_path, image, suffix):
    path = tmp_path / f"image.{suffix}"
    image.save(path)
    np.testing.assert_array_equal(read_image(path), RGB)


def test_read_image_accepts_a_grayscale_array():
    np.testing.assert_array_equal(read_image(GRAY), RGB)


def test_read_image_rejects_invalid_arrays():
    for invalid_array in (RGB / 255, RGB.transpose(2, 0, 1), RGB[:0]):
        with pytest.raises(InputError):
            read_image(invalid_array)


MASK = GRAY > 128


@pytest.mark.parametrize(
    "pixels",
    [
        MASK,
        MASK.astype(np.uint8),
        MASK.astype(np.uint16) * 256,
        MASK[..., None] * np.uint8([0, 0, 1]),
        np.where(MASK[..., None], np.uint8([9, 0, 0, 255]), np.uint8([0, 0, 0, 255])),
        np.where(MASK[..., None], np.uint8([9, 0, 0, 255]), np.uint8([255, 255, 255, 0])),
        MASK[..., None] * np.uint8([0, 0, 0, 255]),
    ],
)
def test_read_mask_selects_nonzero_opaque_pixels(tmp_path, pixels):
    path = tmp_path / "mask.png"
    Image.fromarray(pixels).save(path, exif=make_exif(6))
    np.testing.assert_array_equal(read_mask(path), np.rot90(MASK, -1))


def test_read_mask_rejects_jpeg(tmp_path):
    path = tmp_path / "image.jpg"
    Image.fromarray(RGB).save(path)
    with pytest.raises(InputError, match=r"image\.jpg: JPEG"):
        read_mask(path)


def test_read_size_reports_a_truncated_file(tmp_path):
    path = tmp_path / "image.jpg"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(InputError, match=r"image\.jpg: .*truncated"):
        read_size(path, verify=True)


def test_read_image_rejects_too_many_pixels(tmp_path):
    path = tmp_path / "huge.ppm"
    path.write_bytes(b"P6 60000 60000 255 ")
    with pytest.raises(InputError, match=r"huge\.ppm: .*limit"):
        read_image(path)


COLORS = np.random.default_rng(1).integers(0, 256, (40, 60, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("factor", [1, 4, 16, 64, 256, 257])
@pytest.mark.parametrize("pixels", [RGB[..., :1], COLORS], ids=["gray", "color"])
def test_read_image_infers_the_bit_depth_of_16_bit_files(tmp_path, pixels, factor, suffix):
    path = tmp_path / f"16_bit.{suffix}"
    cv2.imwrite(path, pixels[..., ::-1] * np.uint16(factor))
    expected = np.broadcast_to(pixels, RGB.shape)
    np.testing.assert_array_equal(read_image(path), expected)
    with Image.open(path) as opened_image:
        np.testing.assert_array_equal([read_image(opened_image) for _ in range(2)], [expected] * 2)
    assert read_size(path, verify=True) == (40, 60)


def test_read_image_keeps_a_dark_16_bit_image_dark():
    dark_image = Image.fromarray(GRAY // 8 * np.uint16(257))
    np.testing.assert_array_equal(read_image(dark_image), RGB // 8)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_image_applies_exif_orientation_to_16_bit_color(tmp_path, suffix):
    file_bytes = cv2.imencode(f".{suffix}", COLORS[..., ::-1] * np.uint16(16))[1].tobytes()
    if suffix == "png":
        chunk = b"eXIf" + make_exif(6).tobytes()[6:]
        chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        file_bytes = file_bytes[:33] + chunk + file_bytes[33:]
    else:  # The planar configuration is the default, so its tag can become the orientation.
        planar, orientation = (
            struct.pack("<HHII", *fields) for fields in ((284, 3, 1, 1), (274, 3, 1, 6))
        )
        file_bytes = file_bytes.replace(planar, orientation)
    path = tmp_path / f"16_bit.{suffix}"
    path.write_bytes(file_bytes)
    np.testing.assert_array_equal(read_image(path), np.rot90(COLORS, -1))
    assert read_size(path) == read_size(path, verify=True) == (60, 40)


@pytest.mark.parametrize(
    "values", [GRAY / np.float32(255), GRAY - np.int32(99), GRAY * np.int32(999)]
)
def test_read_image_rejects_pixels_without_a_known_range(values):
    with pytest.raises(InputError, match="no known range"):
        read_image(Image.fromarray(values))


DISC = np.hypot(*np.ogrid[-32:32, -32:32]) <= 20
SMALL_SQUARE = np.pad(np.ones((6, 6), bool), ((1, 57), (1, 57)))
WHITE_DISC = Image.fromarray(DISC * np.uint8(255))


def draw_disc(disc_color, background_color, square_color=None):
    pixels = np.where(DISC[..., None], np.uint8(disc_color), np.uint8(background_color))
    pixels[SMALL_SQUARE] = background_color if square_color is None else square_color
    return Image.fromarray(pixels.squeeze())


def make_palette_image(indices, palette):
    image = Image.fromarray(np.uint8(indices)).convert("P")
    image.putpalette(palette)
    return image


def set_color_key(image, key):
    image.info["transparency"] = key
    return image


@pytest.mark.parametrize(
    ("drawing", "expected"),
    [
        (draw_disc([0, 0, 0, 255], [0, 0, 0, 0]), draw_disc([0] * 3, [255] * 3)),
        (draw_disc([0, 255], [0, 0]), draw_disc([0] * 3, [255] * 3)),
        (draw_disc([255] * 4, [255, 255, 255, 0]), draw_disc([255] * 3, [0] * 3)),
        (set_color_key(make_palette_image(DISC, [0] * 6), 0), draw_disc([0] * 3, [255] * 3)),
        (set_color_key(draw_disc([0, 0, 0], [1, 1, 1]), (1, 1, 1)), draw_disc([0] * 3, [255] * 3)),
        (draw_disc([200, 0, 0, 0], [0, 0, 9, 0]), draw_disc([200, 0, 0], [0, 0, 9])),
    ],
)
def test_read_image_composites_transparency_on_a_contrasting_background(
    tmp_path, drawing, expected
):
    path = tmp_path / "drawing.png"
    drawing.save(path)
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize(
    "image",
    [
        WHITE_DISC.convert("RGB").quantize(),
        make_palette_image(~DISC, [255, 255, 255, 0, 0, 0]),
        make_palette_image(DISC, [0] * 6),
        set_color_key(make_palette_image(~DISC, [255, 0, 0, 0, 255, 0]), 1),
        set_color_key(make_palette_image(~DISC, [0, 0, 0, 255, 255, 255]), 1),
        set_color_key(draw_disc([255, 255, 255], [255, 0, 255]), (255, 0, 255)),
        set_color_key(draw_disc([0], [255]), 255),
        set_color_key(Image.fromarray(np.uint16(7) + DISC), 7),
        draw_disc([255, 0, 0, 90], [255, 0, 0, 0]),
        draw_disc([255, 255, 255, 128], [0, 0, 0, 128]),
        Image.fromarray(np.dstack([np.resize(COLORS, (64, 64, 3)), WHITE_DISC])),
    ],
)
def test_read_mask_follows_the_visible_appearance(tmp_path, image):
    path = tmp_path / "mask.png"
    image.save(path)
    np.testing.assert_array_equal(read_mask(path), DISC)


def test_read_mask_keeps_the_low_bits_of_16_bit_color(tmp_path):
    path = tmp_path / "mask.png"
    cv2.imwrite(path, DISC[..., None] * np.uint16([1, 1, 1]))
    np.testing.assert_array_equal(read_mask(path), DISC)


def round_trip_jpeg(image, quality=75):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def resample_image(image, method=Image.Resampling.LANCZOS):
    return image.resize((256, 256), Image.Resampling.NEAREST).resize(image.size, method)


@pytest.mark.parametrize(
    "image",
    [
        *(round_trip_jpeg(WHITE_DISC, quality) for quality in (20, 50, 75, 95, 100)),
        round_trip_jpeg(WHITE_DISC.convert("RGB")),
        resample_image(WHITE_DISC),
        resample_image(WHITE_DISC, Image.Resampling.BILINEAR),
        resample_image(draw_disc([128, 0, 0], [0, 0, 0])),
        resample_image(draw_disc([0, 0, 0, 255], [0, 0, 0, 0])),
        resample_image(draw_disc([0, 200, 90, 255], [0, 0, 0, 0])),
        resample_image(Image.fromarray(np.float32(DISC))),
        resample_image(WHITE_DISC).convert("RGB").quantize(),
        WHITE_DISC.filter(ImageFilter.GaussianBlur(2)),
    ],
)
def test_read_mask_thresholds_soft_edges_at_half_level(tmp_path, image):
    path = tmp_path / ("mask.tif" if image.mode == "F" else "mask.png")
    image.save(path)
    mask = read_mask(path)
    assert (mask & DISC).sum() / (mask | DISC).sum() > 0.98


@pytest.mark.parametrize(
    ("image", "listed_values", "value"),
    [
        (draw_disc([1], [0], 255), "0, 1, 255", 1),
        (draw_disc([255], [0], 1), "0, 1, 255", 255),
        (draw_disc([2], [0], 1), "0, 1, 2", 2),
        (draw_disc([2], [1]), "1, 2", 2),
        (draw_disc([128], [0], 255).convert("RGB"), "0, 128, 255", 128),
        (
            make_palette_image(DISC + 2 * SMALL_SQUARE, [0, 0, 0, 128, 0, 0, 0, 128, 0]),
            "0, 1, 2",
            1,
        ),
        (draw_disc([255, 0, 0], [0] * 3, [0, 255, 0]), "0, [0, 255, 0], [255, 0, 0]", (255, 0, 0)),
        (draw_disc([255, 0, 0], [255] * 3), "[255, 0, 0], 255", (255, 0, 0)),
        (draw_disc([1, 255], [0, 0], [2, 255]), "0, 1, 2", 1),
    ],
)
def test_read_mask_requires_a_value_for_a_label_image(tmp_path, image, listed_values, value):
    path = tmp_path / "labels.png"
    image.save(path)
    with pytest.raises(
        InputError, match=re.escape(f"labels.png: it has the values {listed_values},")
    ):
        read_mask(path)
    np.testing.assert_array_equal(read_mask(path, value), DISC)
    with pytest.raises(InputError, match="no pixel has the value 77"):
        read_mask(path, 77)


@pytest.mark.parametrize(
    "image",
    [
        round_trip_jpeg(draw_disc([128], [0], 255)),
        resample_image(draw_disc([255], [0], 100)),
        resample_image(draw_disc([255, 0, 0], [0, 0, 0], [0, 255, 0])),
        Image.fromarray(np.uint8(np.arange(64).repeat(64).reshape(64, 64) // 4 * 16)),
        Image.fromarray(np.uint8(DISC + 2 * SMALL_SQUARE + 255 * np.roll(SMALL_SQUARE, 56, 0))),
        Image.fromarray(np.resize(GRAY, (64, 64)) * DISC),
        Image.fromarray(COLORS),
    ],
)
def test_read_mask_rejects_blurred_labels_and_photographs(tmp_path, image):
    path = tmp_path / "mask.png"
    image.save(path)
    with pytest.raises(InputError, match="ambiguous"):
        read_mask(path)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_read_image_reads_heic_upright(tmp_path, orientation):
    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[:32, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "IMG_0001.HEIC"
    Image.fromarray(pixels).save(path, exif=exif.tobytes(), thumbnails=[32])
    expected = np.rot90(pixels, {1: 0, 3: 2, 6: -1}[orientation])
    assert np.abs(np.asarray(read_image(path), int) - expected).mean() < 2
    assert read_size(path, verify=True) == expected.shape[:2]
    assert find_images(tmp_path) == ([path], [])
