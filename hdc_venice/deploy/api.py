"""The JSON API.

`sentences` is the form field of the referring expressions. `rivals` are the candidate masks that
the optional Venice re-ranker selects from.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, Form, HTTPException, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from PIL import Image

from hdc_venice import __version__
from hdc_venice.data.images import MAX_PIXELS, read_upload
from hdc_venice.deploy.downloads import MAX_CUTOUT_PIXELS, DownloadFormat, build_download
from hdc_venice.deploy.schemas import ErrorResponse, PredictResponse, RivalJson
from hdc_venice.deploy.selection import UserSelection
from hdc_venice.deploy.timeouts import MIN_UPLOAD_RATE, RECEIVE_TIMEOUT
from hdc_venice.prediction import Prediction
from hdc_venice.predictor import Predictor
from hdc_venice.utils.errors import InputError

MAX_UPLOAD_MEGABYTES = 100
MAX_UPLOAD_BYTES = MAX_UPLOAD_MEGABYTES * 2**20
MAX_EXPRESSIONS = 64
MAX_CONNECTIONS = 128
API_DESCRIPTION = (
    f"A request may have {MAX_UPLOAD_MEGABYTES} MB, an image of {MAX_PIXELS:,} pixels, and "
    f"{MAX_EXPRESSIONS} expressions. Requests are processed one at a time, and above "
    f"{MAX_CONNECTIONS} connections the status is 503. An upload that stalls for "
    f"{RECEIVE_TIMEOUT} s, or stays below {MIN_UPLOAD_RATE} bytes/s, gets 408. An error response "
    "gives its cause in `detail`."
)
CLIENT_CLOSED_REQUEST = 499  # nginx's status code. No client receives it.
# Without `explode`, the OpenAPI page joins the items of `sentences` with commas.
REPEATED_FIELD_ENCODING = {"encoding": {"sentences": {"style": "form", "explode": True}}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {
        "model": ErrorResponse,
        "description": "Invalid input, such as an unreadable or oversized image, an expression "
        f"without words, more than {MAX_EXPRESSIONS} expressions, or a point with no object",
    },
    413: {"model": ErrorResponse, "description": f"The request is over {MAX_UPLOAD_MEGABYTES} MB"},
}

ImageField = Annotated[
    UploadFile, File(description="An image file, such as a JPEG. Its EXIF orientation is applied.")
]
ExpressionField = Annotated[
    str, Form(description="One referring expression", examples=["the cat on the left"])
]
SelectionFields = Annotated[UserSelection, Depends()]


class InferenceWorker:
    """Decodes and predicts on one thread, so that more clients do not take more memory."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)

    async def run_job[Result](
        self, request: Request, upload: UploadFile, job: Callable[[Image.Image], Iterable[Result]]
    ) -> list[Result]:
        """Decode `upload`, and collect the results of `job` for it.

        If the client disconnects, a queued job never starts, and a running job stops after its
        current result.
        """
        disconnected = threading.Event()

        def collect_results() -> list[Result]:
            results: list[Result] = []
            image = read_upload(upload.file, get_upload_name(upload))
            if disconnected.is_set():
                return results
            for result in job(image):
                results.append(result)
                if disconnected.is_set():
                    break
            return results

        job_future = asyncio.wrap_future(self._executor.submit(collect_results))
        # The body has been read, so the next ASGI message is `http.disconnect`.
        disconnect_future = asyncio.ensure_future(request.receive())
        pending: list[asyncio.Future[Any]] = [job_future, disconnect_future]
        try:
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if not job_future.done():
                raise HTTPException(CLIENT_CLOSED_REQUEST)
            return job_future.result()
        finally:
            disconnected.set()
            job_future.cancel()
            disconnect_future.cancel()


def get_upload_name(upload: UploadFile) -> str:
    return PurePath(upload.filename or "").name or "image"


def build_api(predictor: Predictor, model_name: str, worker: InferenceWorker) -> FastAPI:
    app = FastAPIOffline(
        title="hdc_venice", version=__version__, description=API_DESCRIPTION, redoc_url=None
    )

    @app.exception_handler(InputError)
    async def handle_input_error(request: Request, error: InputError) -> Response:
        message = str(error).encode(errors="replace").decode()  # Replace lone surrogates.
        return JSONResponse({"detail": message}, 400)

    @app.middleware("http")
    async def limit_request_size(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if "transfer-encoding" in request.headers:
            return JSONResponse({"detail": "State the request's Content-Length"}, 411)
        if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
            return JSONResponse({"detail": f"The upload is over {MAX_UPLOAD_MEGABYTES} MB"}, 413)
        return await call_next(request)

    # `name` sets the operation ids in the OpenAPI schema, which generated clients use.
    @app.get("/api/health", name="health")
    async def get_health() -> dict[str, str]:
        """Responds immediately, even while the model is busy."""
        return {"status": "ok", "model": model_name, "version": __version__}

    @app.post(
        "/api/predict",
        name="predict",
        response_model=PredictResponse,
        responses=ERROR_RESPONSES,
        openapi_extra={
            "requestBody": {"content": {"multipart/form-data": REPEATED_FIELD_ENCODING}}
        },
    )
    async def predict_masks(
        request: Request,
        image: ImageField,
        sentences: Annotated[
            list[str],
            Form(
                description="The referring expressions. Repeat the field for each one, as a comma "
                "does not separate them.",
                examples=[["the cat on the left"]],
            ),
        ],
        selection: SelectionFields,
    ) -> dict[str, list[dict[str, Any]]]:
        """Segment what each expression in `sentences` refers to in the image.

        To correct a prediction, repeat the request with `x` and `y`, `rival` or `before_venice`.
        The selection applies to every expression.
        """
        if len(sentences) > MAX_EXPRESSIONS:
            raise InputError(f"send at most {MAX_EXPRESSIONS} `sentences`, got {len(sentences)}")

        def stream_predictions(decoded_image: Image.Image) -> Iterable[dict[str, Any]]:
            predictions = predictor.stream([(decoded_image, sentences)])
            return (_serialize_prediction(selection.apply_to(x)) for x in predictions)

        return {"predictions": await worker.run_job(request, image, stream_predictions)}

    download_response = {
        "description": "The file",
        "content": {"image/png": {}, "application/json": {}},
    }

    @app.post(
        "/api/download",
        name="download",
        response_class=Response,
        responses={200: download_response, **ERROR_RESPONSES},
    )
    async def download_prediction(
        request: Request,
        image: ImageField,
        sentence: ExpressionField,
        output: Annotated[
            DownloadFormat,
            Form(
                description="`mask` is a white-on-black PNG, and `cutout` a transparent PNG of at "
                f"most {MAX_CUTOUT_PIXELS:,} pixels. `coco` is a COCO instance file."
            ),
        ],
        selection: SelectionFields,
    ) -> Response:
        """Return the prediction for one expression as a file, at the image's size."""

        def build_response(decoded_image: Image.Image) -> list[Response]:
            prediction = selection.apply_to(predictor(decoded_image, sentence))
            return [build_download(prediction, output, get_upload_name(image))]

        (response,) = await worker.run_job(request, image, build_response)
        return response

    return app


def _serialize_prediction(prediction: Prediction) -> dict[str, Any]:
    rivals = [RivalJson.model_validate(rival, from_attributes=True) for rival in prediction.rivals]
    return prediction.as_json() | {"rivals": rivals}
