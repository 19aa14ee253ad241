"""How `main` reports operating system errors."""

import os
import subprocess
import sys

from hdc_venice.cli import score
from hdc_venice.utils.logging import log_to_file
from tests.support import ROOT


def test_main_prints_an_os_error_briefly_and_logs_its_traceback(cli, tmp_path, monkeypatch):
    def raise_worker_error(args):
        """A command whose worker process has exited."""
        with log_to_file(tmp_path / "log.txt"):
            raise BrokenPipeError("the worker has exited")

    monkeypatch.setattr(score, "run_score", raise_worker_error)
    result = cli("score", "--dataset", "any.jsonl", "--predictions", "any.jsonl")
    assert result.is_input_error("the worker has exited")
    assert "in raise_worker_error" in (tmp_path / "log.txt").read_text()


def test_main_exits_silently_if_stdout_is_closed(synthetic_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    dataset_path = synthetic_directory / "test.jsonl"
    command = [sys.executable, "-m", "hdc_venice", "data", "check", dataset_path]
    process = subprocess.run(
        command, cwd=ROOT, stdout=write_descriptor, stderr=subprocess.PIPE, text=True
    )
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, "")
