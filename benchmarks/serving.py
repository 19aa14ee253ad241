"""The HTTP API under concurrent clients, serving the pretrained `starter` model.

A response that differs from the same request's response without load raises an error.
"""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Measurement, read_proc_bytes
from hdc_venice.deploy.examples import read_examples
from tests.support import start_server

NUM_CLIENTS = 16
# Time and memory are reported for each of several consecutive periods, so that a drift is visible.
PERIOD_SECONDS = 20
NUM_PERIODS = 3


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    import httpx

    requests = [
        (example["image"], expression)
        for example in read_examples(None)
        for expression in example["sentences"]
    ]
    command = [sys.executable, "-m", "hdc_venice", "serve", "--device", device]
    command += ["--weights", "starter"]
    with (
        start_server(*command) as (server, address),
        httpx.Client(timeout=60, trust_env=False) as client,
    ):

        def post_request(image_path: Path, expression: str) -> object:
            response = client.post(
                f"{address}/api/predict",
                files={"image": image_path.read_bytes()},
                data={"sentences": expression},
            )
            return response.raise_for_status().json()

        expected_responses = {request: post_request(*request) for request in requests}

        def run_client(client_index: int, deadline: float) -> int:
            """Post requests until `deadline`, and return their number."""
            request_count = 0
            while time.perf_counter() <= deadline:
                request = requests[(client_index + request_count) % len(requests)]
                if post_request(*request) != expected_responses[request]:
                    raise RuntimeError(f"the response to {request} changed under concurrent load")
                request_count += 1
            return request_count

        for period in range(1, NUM_PERIODS + 1):
            start = time.perf_counter()
            deadlines = [start + PERIOD_SECONDS] * NUM_CLIENTS
            with ThreadPoolExecutor(NUM_CLIENTS) as pool:
                num_requests = sum(pool.map(run_client, range(NUM_CLIENTS), deadlines))
            resident_bytes = read_proc_bytes("VmRSS", f"/proc/{server.pid}/status")
            yield Measurement(
                f"each of {num_requests} requests by {NUM_CLIENTS} clients, until second "
                f"{period * PERIOD_SECONDS}",
                [(time.perf_counter() - start) / num_requests],
                peak_bytes=resident_bytes,
            )
