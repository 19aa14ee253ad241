"""The `sweep` command: planning its runs, executing them, and writing the table of results.

Each row of the table is one config, which is run once per seed. A run either trains HDC or, with
`cache_directories`, fits only the Venice re-ranker on cached candidate masks.
"""

import gc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from hdc_venice.devices import choose_device
from hdc_venice.engine.sweep.reranking import plan_venice_runs
from hdc_venice.engine.sweep.runs import Run
from hdc_venice.engine.sweep.specification import Settings, read_sweep
from hdc_venice.engine.sweep.table import require_replaceable_files, write_sweep_table
from hdc_venice.engine.sweep.training import plan_training_runs
from hdc_venice.engine.trainer import Trainer
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.signals import StopRequested

logger = logging.getLogger(__name__)

RUNS_DIRECTORY = "runs"


def run_sweep(
    paths: Sequence[Path],
    output_directory: Path,
    *,
    seeds: Sequence[int] = (),
    settings: Settings,
    base_file: str | None = None,
    cache_directories: Sequence[Path] = (),
    test_directories: Sequence[Path] = (),
    device_name: str | None = None,
    num_processes: int = 1,
    modules: Sequence[str] = (),
    trainer_class: type[Trainer] | None = None,
) -> str:
    """Finish every run, and write the table's files. Return the table as Markdown.

    Args:
        paths: one TOML sweep file, or a config file for each row.
        seeds: used instead of the sweep file's seeds, unless empty.
        settings: config values for all rows, by dotted key.
        base_file: a config that replaces the sweep's. The rows keep their differences.
        cache_directories: the caches of candidate masks to fit Venice on.
        test_directories: the caches to test Venice on. Without any, the runs cross-validate.
        modules: the user's modules, to import in each process.

    Raises:
        InputError: before any run for an invalid config, and after all runs if any has failed.
    """
    sweep = read_sweep(paths, settings, seeds)
    table_stem = output_directory / sweep.name
    require_replaceable_files(table_stem)
    root = output_directory / RUNS_DIRECTORY
    if cache_directories:
        if num_processes != 1:
            raise InputError("with --cache, Venice is fitted in one process. Omit --num-gpus")
        device = choose_device(device_name)
        runs_by_row = plan_venice_runs(sweep, root, cache_directories, test_directories, device)
    elif test_directories:
        raise InputError("--test-cache needs --cache, with the samples to fit Venice on")
    else:
        if device_name:
            sweep.settings["MODEL.DEVICE"] = device_name
        runs_by_row = plan_training_runs(
            sweep,
            root,
            base_file=base_file,
            num_processes=num_processes,
            modules=modules,
            trainer_class=trainer_class,
        )
    _warn_about_identical_rows(runs_by_row)
    _execute_runs(runs_by_row, sweep.seeds)
    results = {name: [run.read_result() for run in runs] for name, runs in runs_by_row.items()}
    return write_sweep_table(sweep, results, table_stem)


def _execute_runs(runs_by_row: Mapping[str, Sequence[Run]], seeds: Sequence[int]) -> None:
    # Order the runs by seed and then by row, so that every row has a first result early.
    runs_by_label = {
        f"{name}, seed {seed}": runs[seed_index]
        for seed_index, seed in enumerate(seeds)
        for name, runs in runs_by_row.items()
    }
    failures = []
    for position, (label, run) in enumerate(runs_by_label.items(), 1):
        status = "is finished" if run.is_finished else "starts"
        logger.info(f"Run {position} of {len(runs_by_label)} ({label}) {status}: {run.directory}")
        if run.is_finished:
            continue
        try:
            run.execute()
        except InputError as error:
            logger.error(f"The run failed: {error}")
            failures.append(f"{label}: {error}")
        except StopRequested as stop:
            stop.args = (f"Stopped in the run {label}. Repeat the command to resume.",)
            raise
        gc.collect()  # Free this run's model before the next one is built.
    if failures:
        raise InputError(
            f"{len(failures)} of {len(runs_by_label)} runs failed, so there is no table. The "
            f"finished runs are kept. The first failure is {failures[0]}"
        )


def _warn_about_identical_rows(runs_by_row: Mapping[str, Sequence[Run]]) -> None:
    names_by_directory: dict[Path, str] = {}
    for name, runs in runs_by_row.items():
        first_name = names_by_directory.setdefault(runs[0].directory, name)
        if first_name != name:
            logger.warning(
                f"{first_name} and {name} have equal settings, so they share their runs."
            )
