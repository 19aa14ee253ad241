"""Print a Markdown table of speed and memory. Run it on an idle machine."""

import argparse
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.harness import describe_machine

# The `module:function` of each group of benchmarks. A module is imported only when its group runs,
# so that a group does not need the libraries of the others.
GROUPS = {
    "limits": "limits:run_benchmarks",
    "ops": "ops:run_benchmarks",
    "inference": "model:benchmark_inference",
    "testing": "model:benchmark_testing",
    "start": "model:benchmark_startup",
    "starters": "starters:run_benchmarks",
    "peers": "peers:run_benchmarks",
    "training": "training:benchmark_steps",
    "recipes": "recipes:run_benchmarks",
    "interfaces": "interfaces:run_benchmarks",
    "workflow": "workflow:run_benchmarks",
    "rendering": "rendering:run_benchmarks",
    "serving": "serving:run_benchmarks",
    "data": "data:run_benchmarks",
    "venice": "venice:run_benchmarks",
    "memory": "memory:run_benchmarks",
}
# On a CPU, these groups run only if the command line names them.
GPU_GROUPS = {
    "end_to_end": "training:benchmark_end_to_end",
    "compilation": "training:benchmark_compilation",
    "objects": "objects:run_benchmarks",
}
ALL_GROUPS = GROUPS | GPU_GROUPS
COLUMN_NAMES = ("time", "reference", "ratio (range)", "peak memory")


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run_group(group: str, work_directory: Path, device: str) -> bool:
    """Print each row as soon as it is measured. Return whether the group ran without an error."""
    print()
    print_row([group, *COLUMN_NAMES])
    print_row(["---"] * (1 + len(COLUMN_NAMES)))
    try:
        run_benchmarks = pkgutil.resolve_name(f"benchmarks.{ALL_GROUPS[group]}")
        for measurement in run_benchmarks(work_directory, device):
            print_row(measurement.format_cells())
    except Exception:
        traceback.print_exc()
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", choices=list(ALL_GROUPS), help="default: all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(describe_machine(args.device), flush=True)
    groups = args.groups or (GROUPS if args.device == "cpu" else ALL_GROUPS)
    with tempfile.TemporaryDirectory() as work_directory:
        results = [run_group(group, Path(work_directory), args.device) for group in groups]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
