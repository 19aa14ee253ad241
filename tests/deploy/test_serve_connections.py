"""How `serve` treats clients that stall or disconnect, and what it sends of the examples."""

import base64
import contextlib
import io
import re
import socket
import threading
import time

import numpy as np
import pytest
from PIL import ExifTags, Image

from hdc_venice import Predictor
from tests.support import write_lines

pytestmark = pytest.mark.slow
httpx = pytest.importorskip("httpx")
uvicorn = pytest.importorskip("uvicorn")
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
TIMEOUT = 0.5
UPLOAD_HEADERS = (
    b"POST /api/predict HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
)


@pytest.fixture
def server_factory(trained_run_directory, monkeypatch):
    """A function that runs `serve` in a thread with a short timeout, and returns (host, port)."""
    from hdc_venice.cli import deploy, main

    started = threading.Event()
    servers = []
    addresses = []
    threads = []
    run_server = uvicorn.Server.run

    def record_server(server, sockets):
        servers.append(server)
        addresses.append(sockets[0].getsockname())
        started.set()
        run_server(server, sockets)

    def start_server(*options):
        threads.append(threading.Thread(target=main, args=(["serve", "--port", "0", *options],)))
        threads[0].start()
        assert started.wait(60)
        return addresses[0]

    monkeypatch.setattr("hdc_venice.deploy.timeouts.RECEIVE_TIMEOUT", TIMEOUT)
    monkeypatch.setattr(uvicorn.Server, "run", record_server)
    monkeypatch.setattr(
        deploy, "load_predictor", lambda _: Predictor(trained_run_directory / "model_final.pth")
    )
    yield start_server
    for server, thread in zip(servers, threads, strict=True):
        server.should_exit = True
        thread.join()


def post_expressions(address, expressions, timeout):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, "PNG")
    form = {"files": {"image": buffer.getvalue()}, "data": {"sentences": expressions}}
    url = "http://{}:{}/api/predict".format(*address)
    return httpx.post(url, timeout=timeout, trust_env=False, **form)


@pytest.mark.parametrize(
    ("request_bytes", "expected"),
    [(b"", b""), (b"POST /api/predict HT", b""), (UPLOAD_HEADERS, b"HTTP/1.1 408")],
)
def test_serve_closes_a_stalled_request(server_factory, request_bytes, expected):
    with socket.create_connection(server_factory(), timeout=10) as connection:
        connection.sendall(request_bytes)
        assert connection.makefile("rb").read()[:12] == expected


def test_serve_closes_an_upload_below_the_minimum_rate(server_factory):
    with socket.create_connection(server_factory()) as connection, pytest.raises(ConnectionError):
        connection.sendall(UPLOAD_HEADERS)
        for _ in range(100):
            time.sleep(TIMEOUT / 10)
            connection.sendall(b"x")


def test_serve_computes_only_for_connected_clients(server_factory, monkeypatch):
    computed_expressions = []
    release = threading.Event()
    compute_batch = Predictor._predict_batch

    def record_batch(predictor, batch):
        computed_expressions.extend(sample.expression for sample in batch)
        release.wait(30)
        return compute_batch(predictor, batch)

    monkeypatch.setattr(Predictor, "_predict_batch", record_batch)
    address = server_factory()
    for expressions in (["red"] * 64, ["blue"]):  # One running and one queued request.
        with contextlib.suppress(httpx.ReadTimeout):
            post_expressions(address, expressions, timeout=1)
    threading.Timer(3 * TIMEOUT, release.set).start()  # Waiting in the queue is not a stall.
    assert post_expressions(address, ["green"], timeout=30).status_code == 200
    assert computed_expressions == ["red"] * 16 + ["green"]


def test_serve_sends_examples_upright_and_without_metadata(server_factory, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "PRIVATE artist"})
    path = tmp_path / "a.jpg"
    Image.fromarray(PIXELS).save(path, exif=exif, comment="PRIVATE comment", xmp=b"PRIVATE xmp")
    record = {"image": "a.jpg", "expression": "red", "targets": []}
    address = server_factory("--examples", str(write_lines(tmp_path / "dataset.jsonl", [record])))
    with httpx.Client(base_url="http://{}:{}".format(*address), trust_env=False) as client:
        example = client.get("/demo/examples/0").content
        (thumbnail,) = re.findall(r'src="data:image/jpeg;base64,([^"]+)', client.get("/").text)
    assert b"PRIVATE" not in example + base64.b64decode(thumbnail)
    np.testing.assert_array_equal(Image.open(io.BytesIO(example)), np.rot90(Image.open(path), -1))


def test_serve_prevents_stale_examples_after_a_restart(server_factory):
    with httpx.Client(base_url="http://{}:{}".format(*server_factory()), trust_env=False) as client:
        page = client.get("/")
        first_url, second_url, _ = re.findall(r'data-url="([^"]+)', page.text)
        assert page.headers["cache-control"] == "no-store"
        assert client.get(first_url).headers["cache-control"] == "no-store"
        # A page of an earlier server asks for another image at the same index.
        response = client.get(second_url.replace("examples/1", "examples/0"))
    assert response.status_code == 404
    assert "Reload this page" in response.json()["detail"]
