"""The image files that `predict` writes for a prediction, and the names of its output files."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from hdc_venice.data.images import write_image
from hdc_venice.prediction import Prediction
from hdc_venice.utils.files import StrPath
from hdc_venice.utils.hashing import hash_to_hex

_MAX_SLUG_LENGTH = 40
_CONTENT_HASH_LENGTH = 8


class Rendering(NamedTuple):
    """The values of `--render` and `--invert`."""

    style: Literal["cutout", "blur", "overlay"] = "overlay"
    invert: bool = False

    def render_prediction(self, prediction: Prediction) -> Image.Image:
        if self.style == "cutout":
            return prediction.render_cutout(invert=self.invert)
        if self.style == "blur":
            return prediction.render_blur(invert=self.invert)
        return prediction.plot()


def save_visualizations(
    output_directory: Path,
    index: int,
    image_path: StrPath,
    prediction: Prediction,
    rendering: Rendering | None = None,
    *,
    saves_mask: bool = True,
) -> dict[str, str]:
    """Save the mask and the `rendering`, by default an overlay, as PNG files.

    Returns:
        Their paths, under `mask_file` and one of `overlay_file`, `cutout_file` and `blur_file`.
    """
    rendering = rendering or Rendering()
    image = rendering.render_prediction(prediction)
    contents = (image.tobytes(), np.packbits(prediction.mask).tobytes())
    stem = output_directory / build_file_stem(index, image_path, prediction.expression, *contents)
    paths = {}
    if saves_mask:
        paths["mask_file"] = f"{stem}_mask.png"
        prediction.save_mask(paths["mask_file"])
    rendering_path = f"{stem}_{rendering.style}.png"
    write_image(rendering_path, image)
    return paths | {f"{rendering.style}_file": rendering_path}


def build_file_stem(index: int, source: StrPath, expression: str, *contents: str | bytes) -> str:
    """Return a file stem with a hash of `contents`, so that different results never collide."""
    content_hash = hash_to_hex(*contents, length=_CONTENT_HASH_LENGTH)
    return f"{index:04}_{_make_slug(Path(source).stem)}_{_make_slug(expression)}_{content_hash}"


def _make_slug(text: str) -> str:
    """Keep only letters and digits, so that `text` cannot form a path outside the directory."""
    return re.sub("[^a-z0-9]+", "-", text.lower())[:_MAX_SLUG_LENGTH].strip("-")
