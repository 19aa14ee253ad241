"""Managing `OUTPUT_DIR`: its lock, the checkpoint to resume from, and earlier test results."""

import itertools
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
from detectron2.utils import comm

from hdc_venice.engine.checkpointer import Checkpoint, read_latest_checkpoint
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import ORIGIN_FILE, read_json, read_text
from hdc_venice.utils.locking import lock_directory
from hdc_venice.utils.logging import log_to_file

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"
MODEL_FILE = "model_final.pth"
BEST_FILE = "model_best.pth"
VENICE_FILE = "venice_final.pth"  # The weights of Venice, the mask re-ranker.
LOCK_TIMEOUT = 6  # In seconds. The loader's workers can outlive a killed run by five seconds.


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs, log to it, and check that all processes can see it."""
    with ExitStack() as stack:
        if comm.is_main_process():
            try:
                is_outermost = stack.enter_context(
                    lock_directory(directory / ".lock", LOCK_TIMEOUT)
                )
            except filelock.Timeout as error:
                raise InputError(
                    f"another run is using {directory}. Wait for it, or set another OUTPUT_DIR"
                ) from error
            if is_outermost:
                stack.enter_context(log_to_file(directory / "log.txt"))
        if comm.get_world_size() > 1:
            _require_shared_storage(directory)
        yield


def _require_shared_storage(directory: Path) -> None:
    marker_path = directory / comm.all_gather(f".shared-{secrets.token_hex(8)}")[0]
    if comm.is_main_process():
        marker_path.touch()
    comm.synchronize()
    is_shared = all(comm.all_gather(marker_path.exists()))
    if comm.is_main_process():
        marker_path.unlink()
    if not is_shared:
        raise InputError(f"OUTPUT_DIR {directory} must be on storage that all machines share")


def require_no_run(directory: Path) -> None:
    if any(directory.glob("model_*.pth")):
        raise InputError(
            f"{directory} already holds a run. Go on with --resume, or set another OUTPUT_DIR"
        )


def require_no_user_config(path: Path) -> None:
    """Refuse to replace a handwritten config.

    A config that a run has saved lists every key, so it is recognized by `CUDNN_BENCHMARK`, which a
    user is unlikely to set.
    """
    if path.exists() and "\nCUDNN_BENCHMARK:" not in f"\n{read_text(path)}":
        raise InputError(
            f"{path} would be replaced by the run's full config. Rename it, or set another "
            "OUTPUT_DIR"
        )


def read_shared_checkpoint(directory: Path) -> Checkpoint | None:
    """Read the checkpoint to resume from, if any. All processes must see the same one."""
    checkpoint = read_latest_checkpoint(directory)
    file_name = checkpoint.path.name if checkpoint else None
    if len(set(comm.all_gather(file_name))) > 1:
        raise InputError(
            f"the processes see different checkpoints in {directory}. Put OUTPUT_DIR on storage "
            "that all machines share"
        )
    return checkpoint


def archive_previous_results(directory: Path, origin: Mapping[str, str], protocol: str) -> None:
    """Move `directory` into `inference_earlier` if its results have another origin or protocol.

    `origin` identifies the dataset and the weights of the new test, and `protocol` is the way in
    which it compares masks.
    """
    metrics_path = directory / "metrics.json"
    origin_path = directory / ORIGIN_FILE
    if not (metrics_path.exists() or (directory / "predictions.jsonl").exists()):
        return
    if (
        metrics_path.exists()
        and origin_path.exists()
        and read_json(origin_path) == origin
        and read_json(metrics_path)["protocol"] == protocol
    ):
        return
    archive_root = directory.parent.with_name("inference_earlier")
    archive_root.mkdir(exist_ok=True)
    candidate_paths = (archive_root / f"{directory.name}_{index}" for index in itertools.count(1))
    archive_path = next(path for path in candidate_paths if not path.exists())
    directory.rename(archive_path)
    logger.info(f"The results of an earlier, different test are now in {archive_path}")


def require_unique_result_directory(directory: Path, source: str) -> None:
    """Reject the dataset `source` if `directory` has the results of another with the same name."""
    if not (directory / ORIGIN_FILE).exists():
        return
    previous_source = Path(read_json(directory / ORIGIN_FILE)["dataset"])
    if (
        previous_source.is_file()
        and Path(source).is_file()
        and previous_source.read_bytes() != Path(source).read_bytes()
    ):
        raise InputError(
            f"{directory} holds the results on {previous_source}, which has the same name as "
            f"{source}. Rename one of them, or set another OUTPUT_DIR"
        )
