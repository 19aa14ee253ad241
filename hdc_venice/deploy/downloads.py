"""A prediction as a file that a client downloads."""

import json
import tempfile
from collections.abc import Iterator
from typing import IO, Literal

from fastapi.responses import StreamingResponse

from hdc_venice.data import masks
from hdc_venice.data.conversion.to_coco import convert_to_coco
from hdc_venice.prediction import Prediction
from hdc_venice.utils.errors import InputError

DownloadFormat = Literal["mask", "cutout", "coco"]

MAX_CUTOUT_PIXELS = 2**26  # A cut-out takes about 50 bytes of memory per pixel.
CHUNK_BYTES = 2**20


def build_download(
    prediction: Prediction, download_format: DownloadFormat, image_name: str
) -> StreamingResponse:
    """Return a response that streams `prediction` in `download_format`.

    Large content is spooled to an unnamed temporary file, so that slow clients take no memory.
    """
    if download_format == "cutout" and prediction.mask.size > MAX_CUTOUT_PIXELS:
        raise InputError(
            f"{image_name}: the server cuts out at most {MAX_CUTOUT_PIXELS:,} pixels, got "
            f"{prediction.mask.size:,}. Scale it down, or run `hdc-venice predict --render cutout`"
        )
    file = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115 (`_read_chunks` closes it)
    if download_format == "coco":
        coco = convert_to_coco([(image_name, prediction.as_json() | {"image": image_name})])
        file.write(json.dumps(coco).encode())
        return StreamingResponse(_read_chunks(file), media_type="application/json")
    is_cutout = download_format == "cutout"
    image = prediction.render_cutout() if is_cutout else masks.to_image(prediction.mask)
    image.save(file, "png", compress_level=1)
    return StreamingResponse(_read_chunks(file), media_type="image/png")


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
