"""Run everything that needs a GPU, offline and with generated weights, within a time limit.

The checks of values run first, and then the timings. A failure does not stop the other steps.
Each step writes its own file as it runs, and `summary.txt` gets a line when a step ends.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
DEFAULT_TIMEOUT_SECONDS = 460
# The fraction of `--timeout` that a check may take, so that one that hangs leaves time for timings.
CHECK_TIMEOUT_FRACTION = 0.5
# A test file has GPU tests if it uses one of these names from tests/support.py.
GPU_TEST_PATTERN = re.compile(r"\bDEVICES\b|@NEEDS_GPU|@ON_GPU")
# A check is one pytest process. These are the path prefixes of each check's test files. A file
# belongs to the first check that matches it.
CHECK_PREFIXES = {
    "kernels": "tests/ops/",
    "named_models": "tests/acceleration/test_named_models",
    "compiled_blocks": "tests/acceleration/test_compilation",
    "cuda_tests": "tests/",
}
# The groups of `python -m benchmarks` that are timed after the checks.
TIMING_GROUPS = ("end_to_end", "ops", "training", "objects", "inference", "compilation")
STEP_NAMES = (*CHECK_PREFIXES, *TIMING_GROUPS)
# Compiling the full-size model takes more than 200 s on a GPU, so it runs there only if named.
DEFAULT_STEP_NAMES = {
    "cuda": tuple(name for name in STEP_NAMES if name != "compilation"),
    "cpu": STEP_NAMES,
}


class Step(NamedTuple):
    name: str
    python_arguments: Sequence[str]
    environment: Mapping[str, str]


def find_gpu_test_files() -> dict[str, list[str]]:
    """Return the files with GPU tests, by check.

    pytest is given only these files, as the others may import libraries that are not installed.
    """
    files_by_check: dict[str, list[str]] = {}
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        if GPU_TEST_PATTERN.search(path.read_text()):
            name = path.relative_to(ROOT).as_posix()
            check = next(key for key, prefix in CHECK_PREFIXES.items() if name.startswith(prefix))
            files_by_check.setdefault(check, []).append(name)
    return files_by_check


def run_step(step: Step, output_directory: Path, timeout_seconds: float) -> bool:
    """Run `step`, append its outcome to the summary, and return whether it passed."""
    start_time = time.monotonic()
    with (output_directory / f"{step.name}.txt").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *step.python_arguments],
            cwd=ROOT,
            env=os.environ | step.environment,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            outcome = "FAILED" if process.wait(timeout_seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
        finally:
            if process.poll() is None:
                # Kill the whole process group, as the step's workers hold GPU memory.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    line = f"{step.name}: {outcome} after {time.monotonic() - start_time:.0f} s"
    with (output_directory / "summary.txt").open("a") as summary:
        print(line, file=summary)
    print(line, flush=True)
    return outcome == "passed"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", choices=STEP_NAMES)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu runs the same code with tiny models, as a smoke test",
    )
    parser.add_argument("--output", type=Path, default=Path("output/gpu"))
    parser.add_argument("--timeout", type=float, default=DEFAULT_TIMEOUT_SECONDS, help="in seconds")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    deadline = time.monotonic() + args.timeout
    gpu_probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if args.device == "cuda" and subprocess.run(gpu_probe).returncode:
        print("torch finds no GPU. For a smoke test, run `make gpu DEVICE=cpu`.", file=sys.stderr)
        return 2
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "summary.txt").write_text("")
    step_names = args.steps or DEFAULT_STEP_NAMES[args.device]
    environment = {
        "HF_HUB_OFFLINE": "1",
        # So that tools/train_net.py finds the package if it is not installed.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    if args.device == "cpu":
        environment |= {"HDC_VENICE_SMOKE_TEST": "1", "TORCH_COMPILE_DISABLE": "1"}
    benchmark_arguments = ["-m", "benchmarks", "--device", args.device]

    # The checks spend most of their time in imports and compilers, so they run concurrently.
    num_threads = max(1, (os.cpu_count() or 1) // len(CHECK_PREFIXES))
    check_environment = environment | {"OMP_NUM_THREADS": str(num_threads)}
    pytest_arguments = ["-m", "pytest", "-k", "cuda", "-v", "--tb=short", "--show-capture=no"]
    test_files = find_gpu_test_files()
    checks = [
        Step(name, [*pytest_arguments, *test_files[name]], check_environment)
        for name in step_names
        if name in test_files
    ]
    check_timeout = CHECK_TIMEOUT_FRACTION * args.timeout
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda step: run_step(step, args.output, check_timeout), checks))

    if groups := [name for name in step_names if name in TIMING_GROUPS]:
        step = Step("timings", [*benchmark_arguments, *groups], environment)
        results.append(run_step(step, args.output, deadline - time.monotonic()))
    print(f"The results are in {args.output}.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
