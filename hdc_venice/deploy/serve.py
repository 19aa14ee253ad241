"""The browser demo, on the same server as the API."""

import io
import ipaddress
import logging
import socket
from pathlib import Path
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response, UploadFile
from fastapi.responses import HTMLResponse
from PIL import Image

from hdc_venice.data.images import read_image
from hdc_venice.data.record import UNCATEGORIZED
from hdc_venice.deploy.api import (
    MAX_CONNECTIONS,
    MAX_UPLOAD_BYTES,
    ExpressionField,
    InferenceWorker,
    SelectionFields,
    build_api,
)
from hdc_venice.deploy.demo_response import DemoResponse, build_demo_response
from hdc_venice.deploy.examples import Example
from hdc_venice.deploy.timeouts import ReceiveTimeoutProtocol
from hdc_venice.hdc.open_vocabulary.finetuning.model import TunedOpenModel
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.predictor import Predictor
from hdc_venice.report.html import render_template
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.hashing import hash_to_hex
from hdc_venice.visualization.overlay import resize_to_fit, to_data_uri

logger = logging.getLogger(__name__)

THUMBNAIL_SIZE = 160
PREVIEW_SIZE = 800
SHUTDOWN_TIMEOUT = 5  # In seconds.
# A larger example is sent as JPEG, because the page uploads it again within `MAX_UPLOAD_BYTES`.
MAX_PNG_PIXELS = 2**24
CONTENT_HASH_LENGTH = 16
# Disable caching, because the next server on this port can have another model and other examples.
NO_STORE_HEADERS = {"Cache-Control": "no-store"}


class EncodedExample(NamedTuple):
    content: bytes
    content_hash: str
    media_type: str
    thumbnail_uri: str


def encode_example(path: Path) -> EncodedExample:
    """Encode an image's upright pixels without its metadata, which can hold a GPS position."""
    source = read_image(path)
    image = Image.frombytes(source.mode, source.size, source.tobytes())
    image_format = "png" if image.width * image.height <= MAX_PNG_PIXELS else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, compress_level=1, quality=90)
    thumbnail_uri = to_data_uri(resize_to_fit(image, THUMBNAIL_SIZE))
    content = buffer.getvalue()
    content_hash = hash_to_hex(content, length=CONTENT_HASH_LENGTH)
    return EncodedExample(content, content_hash, f"image/{image_format}", thumbnail_uri)


def build_app(predictor: Predictor, model_name: str, examples: list[Example]) -> FastAPI:
    """Build the API, and add the demo page with the routes that its script calls.

    No request leaves state behind: the page sends its image again for each selection and download.
    """
    worker = InferenceWorker()
    app = build_api(predictor, model_name, worker)
    is_open = isinstance(predictor.model, OpenVocabularyModel | TunedOpenModel)
    categories = () if is_open else predictor.model.metadata.categories
    encoded_examples = [encode_example(example["image"]) for example in examples]
    page = render_template(
        "demo.html",
        package="hdc_venice.deploy",
        model_name=model_name,
        is_open=is_open,
        has_venice=predictor.reranking is not None,
        categories=[name for name in categories if name != UNCATEGORIZED and not name.isdigit()],
        examples=examples,
        encoded_examples=encoded_examples,
        max_upload_bytes=MAX_UPLOAD_BYTES,
    )

    @app.get("/", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        return HTMLResponse(page, headers=NO_STORE_HEADERS)

    @app.get("/demo/examples/{index}", include_in_schema=False)
    async def get_example_image(index: int, content_hash: str = "") -> Response:
        """`content_hash` keeps a page of an earlier server from receiving another image."""
        example = encoded_examples[index] if index in range(len(examples)) else None
        if example is None or content_hash not in ("", example.content_hash):
            raise HTTPException(404, "The server now has other examples. Reload this page.")
        return Response(example.content, media_type=example.media_type, headers=NO_STORE_HEADERS)

    @app.post("/demo/preview", include_in_schema=False)
    async def render_preview(request: Request, image: UploadFile) -> str:
        """Return the image as the model receives it, as a data URI that every browser can show."""

        def encode_preview(decoded_image: Image.Image) -> list[str]:
            return [to_data_uri(resize_to_fit(decoded_image, PREVIEW_SIZE))]

        (uri,) = await worker.run_job(request, image, encode_preview)
        return uri

    @app.post("/demo/answer", include_in_schema=False, response_model=None)
    async def predict_for_demo(
        request: Request, image: UploadFile, sentence: ExpressionField, selection: SelectionFields
    ) -> DemoResponse:
        def build_response(decoded_image: Image.Image) -> list[DemoResponse]:
            prediction = predictor(decoded_image, sentence)
            return [build_demo_response(prediction, selection, predictor.no_target_threshold)]

        (response,) = await worker.run_job(request, image, build_response)
        return response

    return app


def run_server(app: FastAPI, host: str, port: int) -> None:
    """Print the server's URL, and serve until stopped. Port 0 selects a free port."""
    is_ipv6 = ":" in host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error}. Try another --port or --host"
        ) from error
    with listener:
        bound_address, bound_port, *_ = listener.getsockname()
        if not ipaddress.ip_address(bound_address).is_loopback:
            logger.warning("The server has no authentication: anyone who can reach it can use it.")
        url_host = f"[{host}]" if is_ipv6 else host
        print(f"http://{url_host}:{bound_port}", flush=True)
        config = uvicorn.Config(
            app,
            http=ReceiveTimeoutProtocol,
            log_level="warning",
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        )
        uvicorn.Server(config).run([listener])
