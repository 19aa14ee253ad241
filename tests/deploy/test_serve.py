"""The API and the browser demo, on a real server."""

import io
import os
import re
import signal
import socket
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.data import masks
from hdc_venice.venice import Venice
from hdc_venice.venice.gate import Gate
from tests.support import open_browser_page, start_server, to_cli_flags

pytestmark = pytest.mark.slow
httpx = pytest.importorskip("httpx")
SERVE_COMMAND = (sys.executable, "-m", "hdc_venice", "serve")


@pytest.fixture(scope="module")
def switching_venice_path(trained_run_directory, tmp_path_factory):
    """The file of a Venice re-ranker that always replaces the model's mask by another one."""
    venice = Venice.load(trained_run_directory / "venice_final.pth")
    venice.gate = Gate(0, -99)
    path = tmp_path_factory.mktemp("venice") / "venice.pth"
    venice.save(path)
    return path


@pytest.fixture(scope="module")
def upload_path(synthetic_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("upload") / "upload.png"
    Image.open(synthetic_directory / "test/0.png").resize((333, 211)).save(path)
    return path


@pytest.fixture(scope="module")
def reference_predictor(trained_run_directory, switching_venice_path, nonempty_mask_thresholds):
    """A predictor with the same weights and thresholds as the server at `server_url`."""
    weights = trained_run_directory / "model_final.pth"
    return Predictor(weights, switching_venice_path, **nonempty_mask_thresholds)


@pytest.fixture(scope="module")
def server_url(trained_run_directory, switching_venice_path, nonempty_mask_thresholds):
    flags = ["--weights", trained_run_directory / "model_final.pth"]
    flags += ["--venice", switching_venice_path, *to_cli_flags(nonempty_mask_thresholds)]
    with start_server(*SERVE_COMMAND, *flags) as (_, url):
        yield url


def post_image(url, content, expressions, **fields):
    form = {"files": {"image": ("image.png", content)}, "data": {"sentences": expressions} | fields}
    return httpx.post(f"{url}/api/predict", timeout=60, trust_env=False, **form)


def make_oversized_png():
    """Return a PNG file whose header is valid and declares 20,000 x 20,000 pixels."""
    buffer = io.BytesIO()
    Image.new("L", (1, 1)).save(buffer, "PNG")
    content = bytearray(buffer.getvalue())
    content[16:24] = struct.pack(">II", 20_000, 20_000)  # The IHDR chunk's width and height.
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))  # Its checksum.
    return bytes(content)


def test_api_gives_concurrent_clients_their_own_predictions(
    server_url, reference_predictor, synthetic_directory
):
    paths = [synthetic_directory / f"train/{index}.png" for index in range(48)]
    expression_lists = [["red " * (1 + index % 3), "blue"] for index in range(48)]

    def request_predictions(path, expressions):
        return post_image(server_url, path.read_bytes(), expressions).json()["predictions"]

    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(request_predictions, paths, expression_lists))
    # A tiny model's masks can all be equal, but its probabilities distinguish the requests.
    assert len({predictions[0]["no_target_prob"] for predictions in responses}) > 24
    for path, expressions, predictions in zip(paths, expression_lists, responses, strict=True):
        expected_predictions = reference_predictor(path, expressions)
        for actual, expected in zip(predictions, expected_predictions, strict=True):
            np.testing.assert_array_equal(masks.decode(actual["mask"]), expected.mask)
            assert actual["no_target_prob"] == pytest.approx(expected.no_target_prob, abs=1e-6)
            assert actual["expression"] == expected.expression
            assert actual["boxes"] == expected.boxes.tolist()


def test_api_reports_its_health_and_schema(server_url):
    with httpx.Client(base_url=server_url, trust_env=False) as client:
        assert client.get("/api/health").json()["status"] == "ok"
        paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/api/health", "/api/predict", "/api/download"}


def test_api_schema_describes_fields_and_error_statuses(server_url):
    schema = httpx.get(f"{server_url}/openapi.json", trust_env=False).json()
    for path in ("/api/predict", "/api/download"):
        assert {"400", "413"} <= schema["paths"][path]["post"]["responses"].keys()
    for name, model in schema["components"]["schemas"].items():
        if "ValidationError" not in name:  # FastAPI defines these.
            assert all("description" in field for field in model["properties"].values()), name


def test_api_rejects_invalid_input_with_its_cause(server_url, synthetic_directory):
    valid_png = (synthetic_directory / "test/0.png").read_bytes()
    for content, expressions, message in (
        (b"text", ["red"], "image.png: not an image"),
        (make_oversized_png(), ["red"], "limit of 178,956,970 pixels"),
        (valid_png, ["?"], "empty of words"),
        (valid_png, ["red"] * 65, "at most 64"),
    ):
        response = post_image(server_url, content, expressions)
        assert response.status_code == 400
        assert message in response.json()["detail"]


def test_api_rejects_a_missing_or_excessive_content_length(server_url):
    with httpx.Client(base_url=server_url, trust_env=False) as client:
        assert client.post("/api/predict", content=iter([b"no length"])).status_code == 411
    url_parts = urlsplit(server_url)
    headers = b"POST /api/predict HTTP/1.1\r\nHost: a\r\nContent-Length: 200000000\r\n\r\n"
    with socket.create_connection((url_parts.hostname, url_parts.port)) as connection:
        connection.sendall(headers)
        assert b" 413 " in connection.recv(100)


def test_serve_listens_on_loopback_by_default(server_url):
    assert urlsplit(server_url).hostname == "127.0.0.1"


def test_serve_rejects_a_port_in_use(server_url, trained_run_directory, cli):
    weights = trained_run_directory / "model_final.pth"
    result = cli("serve", "--weights", weights, "--port", urlsplit(server_url).port)
    assert result.is_input_error("cannot listen")


def test_serve_exits_on_sigterm_without_leaving_uploads(trained_run_directory, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(noise).save(buffer, "PNG")  # Large enough to be spooled to a temporary file.
    weights = trained_run_directory / "model_final.pth"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with start_server(*SERVE_COMMAND, "--weights", weights, env=environment) as (server, url):
        assert post_image(url, buffer.getvalue(), ["red"]).status_code == 200
        server.send_signal(signal.SIGTERM)
        assert server.wait(20) == 128 + signal.SIGTERM
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_demo_page_lists_the_categories_of_a_closed_vocabulary(server_url):
    page = httpx.get(server_url, trust_env=False).text
    assert "circle, square, triangle" in page
    assert "the mirror" not in page


def test_api_returns_the_selected_candidate(server_url, reference_predictor, upload_path):
    prediction = reference_predictor(upload_path, "red")
    cases = [({"rival": x}, prediction.select_rival(x)) for x in range(len(prediction.rivals))]
    for fields, expected in [*cases, ({"before_venice": True}, prediction.select_default())]:
        response = post_image(server_url, upload_path.read_bytes(), ["red"], **fields)
        (actual,) = response.json()["predictions"]
        np.testing.assert_array_equal(masks.decode(actual["mask"]), expected.mask)
        assert [x["name"] for x in actual["rivals"]] == [x.name for x in prediction.rivals]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": 3}, "both `x` and `y`"),
        ({"x": 333, "y": 0}, "outside the image"),
        ({"x": "nan", "y": 0}, "outside the image"),
        ({"rival": -1}, "number of rivals"),
        ({"rival": 0, "before_venice": True}, "only one of"),
    ],
)
def test_api_rejects_an_invalid_selection(server_url, upload_path, fields, message):
    response = post_image(server_url, upload_path.read_bytes(), ["red"], **fields)
    assert response.status_code == 400
    assert message in response.json()["detail"]


def test_demo_page_shows_the_error_for_an_unreadable_file(server_url, synthetic_directory):
    valid_png = (synthetic_directory / "test/0.png").read_bytes()
    uploads = [
        ("<img src=x onerror=alert(1)>.jpg", b"words", "not an image"),
        ("camera.cr3", b"\0\0\0\x18ftypcrx \0\0\0\0crx isom", "RAW, as JPEG"),
        ("huge.png", make_oversized_png(), "pixels. Scale it down"),
        ("partial.png", valid_png[:200], "truncated"),
    ]
    with open_browser_page(server_url) as (page, expect):
        page.goto(server_url)
        status = page.get_by_role("alert")
        page.get_by_role("button", name="Segment").click()
        expect(status).to_contain_text("Choose an image")
        for file_name, content, message in uploads:
            upload = {"name": file_name, "mimeType": "", "buffer": content}
            page.locator("#image-file").set_input_files(upload)
            expect(status).to_have_text(re.compile(f"^{re.escape(file_name)}: .*{message}"))
