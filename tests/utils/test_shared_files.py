"""Several processes that write to one directory."""

import errno
import fcntl
import os

import filelock
import pytest

from hdc_venice.utils.files import open_atomic
from hdc_venice.utils.locking import create_file_lock, lock_directory


@pytest.fixture
def unsupported_flock(monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_enolck)


def test_open_atomic_keeps_interleaved_writes_complete(tmp_path):
    path = tmp_path / "model.pth"
    with open_atomic(path) as first_file:
        first_file.write(b"first " * 10_000)
        with open_atomic(path) as second_file:
            second_file.write(b"second")
        assert path.read_bytes() == b"second"
    assert path.read_bytes() == b"first " * 10_000
    assert list(tmp_path.iterdir()) == [path]


def test_file_lock_is_exclusive_without_flock(unsupported_flock, tmp_path):
    with create_file_lock(tmp_path / ".lock") as lock, pytest.raises(filelock.Timeout):
        filelock.SoftFileLock(lock.lock_file).acquire(timeout=0)


def test_train_and_predict_work_without_flock(
    unsupported_flock, cli, tiny_overrides, synthetic_directory, tmp_path
):
    run_directory = tmp_path / "run"
    train_result = cli(
        "train", "--config-file", "base.yaml", *tiny_overrides, "OUTPUT_DIR", run_directory
    )
    assert train_result.status == 0, train_result.err
    arguments = ["--weights", run_directory / "model_final.pth", "--output", tmp_path / "masks"]
    predict_result = cli("predict", *arguments, synthetic_directory / "test/0.png", "red")
    assert predict_result.json()["expression"] == "red"


def test_lock_directory_removes_only_stale_partial_files(tmp_path):
    stale_path = tmp_path / f".{'0' * 16}.partial"
    recent_path = tmp_path / f".{'1' * 16}.partial"
    stale_path.touch()
    recent_path.touch()
    os.utime(stale_path, (0, 0))
    with lock_directory(tmp_path / ".lock"):
        assert list(tmp_path.glob("*.partial")) == [recent_path]
