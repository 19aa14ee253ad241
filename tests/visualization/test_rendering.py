"""Cut-outs and blurs, on a composite whose true alpha and colors are known."""

import numpy as np
import pytest
from PIL import Image, ImageCms

from hdc_venice.visualization.rendering import render_blur, render_cutout

FOREGROUND = np.array([170, 30, 30])
BACKGROUND = np.array([230, 240, 250])
RADIUS = 100
# Each pixel's distance from the center of the image, where a disc of `RADIUS` is drawn.
DISTANCES = np.hypot(*np.mgrid[-150:150, -200:200])
TRUE_ALPHA = ((RADIUS - DISTANCES) / 2 + 0.5).clip(0, 1)[..., None]
NOISE = np.random.default_rng(0).integers(-5, 6, (300, 400, 3))
PIXELS = (TRUE_ALPHA * FOREGROUND + (1 - TRUE_ALPHA) * BACKGROUND + NOISE).astype(np.uint8)
IMAGE = Image.fromarray(PIXELS)
MASK = DISTANCES < RADIUS


@pytest.mark.parametrize("mask_error", [-2, 0, 2])
def test_cutout_edge_follows_the_image(mask_error):
    alpha = np.asarray(render_cutout(IMAGE, RADIUS + mask_error > DISTANCES))[..., 3]
    assert (alpha[DISTANCES < RADIUS - 1.5] > 240).all()
    assert (alpha[DISTANCES > RADIUS + 1.5] < 15).all()
    assert ((alpha > 50) & (alpha < 200)).sum() > RADIUS


@pytest.mark.parametrize(("invert", "color"), [(False, FOREGROUND), (True, BACKGROUND)])
def test_cutout_has_no_halo(invert, color):
    """Over the object's own color, a halo is the only visible difference."""
    cutout = np.asarray(render_cutout(IMAGE, DISTANCES < RADIUS + 2, invert=invert))
    differences = np.abs(cutout[..., :3] - color).max(2) * (cutout[..., 3] / 255)
    is_edge = np.abs(DISTANCES - RADIUS) < 2
    assert differences[is_edge].mean() < 0.05 * np.abs(FOREGROUND - BACKGROUND).max()


def test_cutout_keeps_opaque_pixels_and_erases_transparent_ones():
    cutout = np.asarray(render_cutout(IMAGE, MASK))
    is_inside = DISTANCES < RADIUS - 5
    np.testing.assert_array_equal(cutout[is_inside, :3], PIXELS[is_inside])
    assert (cutout[is_inside, 3] == 255).all()
    assert not cutout[DISTANCES > RADIUS + 5].any()


def test_cutout_keeps_a_small_object_without_contrast():
    alpha = np.asarray(render_cutout(IMAGE, DISTANCES < 3))[..., 3]
    assert alpha[150, 200] == 255


@pytest.mark.parametrize("invert", [False, True])
def test_blur_changes_only_one_side_of_the_mask(invert):
    pixels = np.random.default_rng(0).integers(0, 256, PIXELS.shape, np.uint8)
    blurred = np.asarray(render_blur(Image.fromarray(pixels), MASK, invert=invert))
    is_blurred = DISTANCES > RADIUS + 10 if invert else MASK
    is_unchanged = DISTANCES < RADIUS - 10 if invert else DISTANCES > RADIUS + 15
    assert blurred[is_blurred].std() < 5
    np.testing.assert_array_equal(blurred[is_unchanged], pixels[is_unchanged])


def test_background_blur_does_not_spread_the_targets_color():
    blurred = np.asarray(render_blur(IMAGE, MASK, invert=True))
    assert np.abs(blurred[DISTANCES > RADIUS + 2] - BACKGROUND).max() < 10


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (1001, 3), (33, 47)])
@pytest.mark.parametrize("invert", [False, True])
def test_empty_and_full_masks_render_at_any_size(size, invert):
    image = IMAGE.resize(size)
    unselected_mask = np.full(size[::-1], invert)
    assert not np.asarray(render_cutout(image, unselected_mask, invert=invert)).any()
    assert render_cutout(image, ~unselected_mask, invert=invert) == image.convert("RGBA")
    assert render_blur(image, unselected_mask, invert=invert) == image


@pytest.mark.parametrize("render", [render_cutout, render_blur])
def test_rendering_keeps_the_color_profile_and_drops_exif(render):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image = IMAGE.copy()
    image.info = {"icc_profile": profile, "exif": b"location"}
    assert render(image, MASK).info == {"icc_profile": profile}
