"""`hdc-venice sweep`, on the generated scenes and on generated caches.

A row is one config variant. A cache holds the candidate masks of a host model, on which the Venice
re-ranker is fitted.
"""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hdc_venice.config.loading import CONFIG_DIRECTORY
from hdc_venice.d2 import load_config
from hdc_venice.engine.sweep.runs import SplitResult
from hdc_venice.engine.sweep.specification import Row, Sweep, read_sweep
from hdc_venice.engine.sweep.table import write_sweep_table
from hdc_venice.engine.sweep.training import plan_training_runs
from hdc_venice.engine.training.step import HDCStep
from hdc_venice.venice import Cache, Recipe, Venice, build_cache
from hdc_venice.venice.analysis.summary import analyze_cache
from tests.support import WITH_VENICE, read_weights, train_model
from tests.venice.samples import make_labeled_samples

SWEEP_FILES = sorted(path.name for path in CONFIG_DIRECTORY.glob("sweeps/*.toml"))
VENICE_SWEEP = """
set.MODEL.VENICE = { ENABLED = true, MEMBERS = 1, BATCH = 64, WIDTH = 16, RATE = 5e-3 }
rows = [{ name = "default" }, { name = "no embedding", set.MODEL.VENICE.FEATURES = ["boundary"] }]
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def training_steps(monkeypatch):
    """The index of each step that HDC takes."""
    steps = []
    original_run_step = HDCStep.run_step

    def record_step(step):
        steps.append(step.iter)
        original_run_step(step)

    monkeypatch.setattr(HDCStep, "run_step", record_step)
    return steps


def to_settings(overrides):
    return dict(zip(overrides[::2], overrides[1::2], strict=True))


def to_set_flags(overrides):
    return [item for pair in to_settings(overrides).items() for item in ("--set", *pair)]


def read_csv_rows(path):
    return {row["run"]: row for row in csv.DictReader(Path(path).read_text().splitlines())}


def find_run(name, seed=0):
    (directory,) = Path("out/runs").glob(f"{name}-*/seed_{seed}")
    return directory


def plan_runs(files, overrides=(), base_file=None):
    sweep = read_sweep([Path(file) for file in files], to_settings(overrides), [0])
    runs_by_row = plan_training_runs(sweep, Path("out/runs"), base_file=base_file)
    return {name: run for name, (run,) in runs_by_row.items()}


def write_cache(directory, num_samples, **options):
    samples = make_labeled_samples(num_samples, **options)
    build_cache(directory, num_samples, lambda _: [samples])


@pytest.mark.slow
@pytest.mark.usefixtures("nonempty_masks")
def test_sweep_resumes_and_equals_separate_runs(cli, tiny_overrides, training_steps, monkeypatch):
    # MAC is HDC's count head.
    files = "grefcoco/hdc_swin_tiny.yaml", "ablations/no_mac.yaml"
    command = "sweep", *files, "--seeds", 3, 4, "--output", "out", *to_set_flags(tiny_overrides)
    recording_run_step = HDCStep.run_step

    def stop_in_second_run(step):
        recording_run_step(step)
        if len(training_steps) == 6:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(HDCStep, "run_step", stop_in_second_run)
    stopped = cli(*command)
    assert stopped.status == 128 + signal.SIGTERM
    assert "no_mac, seed 3. Repeat the command" in stopped.err
    finished = cli(*command)
    assert finished.out == Path("out/table.md").read_text()
    assert cli(*command).out == finished.out
    assert training_steps == 4 * [0, 1, 2, 3]

    scores = []
    for seed in (3, 4):
        directory = Path(f"separate_{seed}")
        results = train_model(directory, tiny_overrides, "SEED", seed, config=files[1])
        scores.append(results["test"]["gIoU"])
        actual = read_weights(find_run("no_mac", seed) / "model_final.pth")
        assert_close(actual, read_weights(directory / "model_final.pth"), rtol=0, atol=0)
    assert np.std(scores) > 0
    assert f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}" in finished.out


@pytest.mark.slow
def test_venice_rows_share_their_host(cli, tiny_overrides, training_steps):
    Path("rows.toml").write_text(VENICE_SWEEP)
    overrides = [*tiny_overrides, *WITH_VENICE]
    flags = "--config-file", "base.yaml", "--seeds", 1, "--output", "out", *to_set_flags(overrides)
    assert "Venice gain" in cli("sweep", "rows.toml", *flags).out
    assert training_steps == [0, 1, 2, 3]
    directory = find_run("no_embedding", 1)
    recipe = Venice.load(directory / "venice_final.pth").recipe
    assert recipe.seed == 1
    assert list(recipe.features) == ["boundary"]
    assert "embedding" in Venice.load(find_run("default", 1) / "venice_final.pth").recipe.features
    cache_paths = [next(x.glob("venice/*/shard*")) for x in (directory, find_run("default", 1))]
    assert Path.samefile(*cache_paths)
    assert cli("report", directory, "--venice-samples", 0).status == 0


@pytest.mark.slow
def test_failed_run_does_not_stop_the_others(cli, tiny_overrides, synthetic_directory):
    Path("sweep_datasets.py").write_text(
        "from hdc_venice.d2 import register_dataset\n"
        f"register_dataset('sweep_scenes', {str(synthetic_directory / 'test.jsonl')!r})\n"
    )
    Path("rows.toml").write_text(
        'config = "base.yaml"\nseeds = [0]\nrows = ['
        '{ name = "bad", set.DATASETS.TEST = ["missing.jsonl"] }, '
        '{ name = "good", set.DATASETS.TEST = ["sweep_scenes"] }]'
    )
    flags = "--import", "sweep_datasets.py", "--output", "out", *to_set_flags(tiny_overrides)
    assert cli("sweep", "rows.toml", *flags).is_input_error("1 of 2", "bad, seed 0", "missing")
    assert list(json.loads((find_run("good") / "sweep_result.json").read_text())) == [
        "sweep_scenes"
    ]
    assert not Path("out/rows.md").exists()


@pytest.mark.slow
def test_cache_sweep_equals_venice_analyze(cli):
    write_cache("cache", 240)
    Path("rows.toml").write_text(VENICE_SWEEP)
    assert (
        cli("sweep", "rows.toml", "--cache", "cache", "--seeds", 2, "--output", "out").status == 0
    )
    recipe = Recipe(members=1, batch=64, width=16, rate=5e-3, seed=2)
    expected = analyze_cache(Cache.open("cache"), recipe=recipe).metrics["venice"]["change"]
    rows = read_csv_rows("out/rows.csv")
    gains = {name: float(row["cross-validation Venice gain mean"]) for name, row in rows.items()}
    assert gains["default"] == pytest.approx(expected, abs=1e-4)
    change = float(rows["no embedding"]["cross-validation IoU change mean"])
    assert change == pytest.approx(gains["no embedding"] - gains["default"], abs=1e-3)
    assert change < -1


def test_cache_sweep_has_a_column_group_for_each_test_cache(cli):
    write_cache("train", 60)
    write_cache("a", 30, seed=1, first_image_key=100)
    write_cache("b", 30, seed=2, first_image_key=200)
    Path("rows.toml").write_text(VENICE_SWEEP)
    flags = "--cache", "train", "--test-cache", "a", "b", "--seeds", 0, "--output", "out"
    assert cli("sweep", "rows.toml", *flags).status == 0
    for name in "ab":
        cache = Cache.open(name)
        host_iou = 100 * cache.ious[torch.arange(30), cache.default].mean().item()
        row = read_csv_rows("out/rows.csv")["default"]
        actual = float(row[f"{name} mIoU mean"]) - float(row[f"{name} Venice gain mean"])
        assert actual == pytest.approx(host_iou, abs=1e-3)


@pytest.mark.parametrize("name", SWEEP_FILES)
def test_packaged_sweep_has_distinct_valid_rows(name):
    base_file = "demo.yaml" if name.startswith("venice") else None
    runs = plan_runs([f"sweeps/{name}"], ["DATASETS.TRAIN", "a", "DATASETS.TEST", "b"], base_file)
    assert len({run.directory for run in runs.values()}) == len(runs)


def test_packaged_sweeps_cover_all_ablation_configs():
    rows = [row for name in SWEEP_FILES for row in read_sweep([Path("sweeps", name)], {}).rows]
    names = {Path(row.config_file).name for row in rows if row.config_file}
    assert names == {path.name for path in CONFIG_DIRECTORY.glob("ablations/*.yaml")}


def test_config_file_flag_keeps_only_the_changes_of_each_row(tiny_overrides):
    Path("expected.yaml").write_text(
        "_BASE_: demo.yaml\nMODEL: {HDC: {MAC: false, EXISTENCE: query}}"
    )
    # The row "HSD" has HDC's hierarchical semantic decoder without its count head.
    run = plan_runs(["sweeps/hdc_table4.toml"], tiny_overrides, "demo.yaml")["HSD"]
    run.directory.mkdir(parents=True)
    assert plan_runs(["expected.yaml"], tiny_overrides)["expected"].directory == run.directory


def test_run_directory_follows_the_content_of_a_dataset_file():
    overrides = "DATASETS.TRAIN", "data.jsonl", "DATASETS.TEST", "data.jsonl"
    directories = []
    for content, num_workers in (("a", 0), ("a", 1), ("b", 0)):
        Path("data.jsonl").write_text(content)
        runs = plan_runs(["demo.yaml"], [*overrides, "DATALOADER.NUM_WORKERS", num_workers])
        directories.append(runs["demo"].directory)
    assert directories[0] == directories[1] != directories[2]


def test_shared_key_may_be_inactive_in_some_rows(tiny_overrides):
    overrides = [*tiny_overrides, "MODEL.HDC.LOSS.COUNT", 0.3]
    assert not load_config("ablations/no_mac.yaml").MODEL.HDC.MAC
    assert len(plan_runs(["base.yaml", "ablations/no_mac.yaml"], overrides)) == 2


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("rows = [", (), "not valid TOML"),
        ("rows = []", (), "`rows` is empty"),
        ("rows = [1]", (), "row 1"),
        ('seed = [1]\nrows = [{name = "a"}]', (), "Did you mean seeds?"),
        ('metrics = ["giou"]\nrows = [{name = "a"}]', (), "not a metric"),
        ('rows = [{name = "a"}, {name = "a"}]', (), "2 rows have the name"),
        ('rows = [{name = "a\\nb"}]', (), "one line"),
        ('rows = [{name = "a", control = "b"}]', (), "'b' is not the name of a row"),
        ('rows = [{name = "a", set.SEED = 1}]', (), "--seeds"),
        ('rows = [{name = "a"}]', ("--seeds", 1, 1), "distinct"),
        ('rows = [{name = "a"}]', ("--test-cache", "x"), "needs --cache"),
        ('rows = [{name = "a"}]', ("--set", "MODEL.VENICE.EPOCHS", 2), "has no effect"),
        ('rows = [{name = "a"}, {name = "b", set.MODEL.HDC.WIDHT = 8}]', (), "b: MODEL.HDC.WIDHT"),
        ('rows = [{name = "a"}, {name = "b", set.DATASETS.TEST = []}]', (), "b: DATASETS.TEST"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_run(text, flags, cause, cli, tiny_overrides):
    Path("rows.toml").write_text(f'config = "base.yaml"\n{text}')
    result = cli("sweep", "rows.toml", "--output", "out", *to_set_flags(tiny_overrides), *flags)
    assert result.is_input_error(cause)
    assert not Path("out").exists()


def test_sweep_does_not_overwrite_an_unrelated_table_file(cli):
    Path("table.md").write_text("my notes")
    assert cli("sweep", "base.yaml", "--output", ".").is_input_error("table.md", "already exists")


def write_table(ious_by_row, **extra_metrics):
    """Write the table of (seeds, samples) IoUs for each row, and return its Markdown."""
    control = next(iter(ious_by_row))
    rows = [Row(name, None, {}, control) for name in ious_by_row]
    sweep = Sweep("table", rows, None, {}, range(len(ious_by_row[control])), ["gIoU"])
    results = {}
    for name, seed_ious in ious_by_row.items():
        results[name] = []
        for ious in seed_ious:
            metrics = {"gIoU": 100 * np.mean(ious)} | extra_metrics
            split = SplitResult(metrics, list(ious), list(range(len(ious))), str(len(ious)))
            results[name].append({"val": split})
    return write_sweep_table(sweep, results, Path("table"))


@pytest.mark.parametrize("seed", range(3))
def test_table_statistics_match_numpy(seed):
    control_ious, ious = np.random.default_rng(seed).random((2, 2 + seed, 20))
    write_table({"control": control_ious, "variant": ious / 2})
    row = read_csv_rows("table.csv")["variant"]
    scores = 50 * ious.mean(1)
    expected = [scores.mean(), scores.std(ddof=1), scores.mean() - 100 * control_ious.mean()]
    actual = [float(row[f"val {name}"]) for name in ("gIoU mean", "gIoU std", "IoU change mean")]
    assert actual == pytest.approx(expected, abs=1e-4)
    assert float(row["val IoU change low"]) < expected[-1] < float(row["val IoU change high"])
    assert rf"{expected[0]:.2f} $\pm$ {expected[1]:.2f}" in Path("table.tex").read_text()


def test_table_pairs_only_equal_samples():
    write_table({"control": [[0.5] * 6], "variant": [[0.5] * 7]})
    assert "IoU change" not in Path("table.csv").read_text()


def test_table_keeps_row_names_as_text():
    name = r"=1|<b> & \input{x}"
    assert r"=1\|\<b\> \& \\input{x}" in write_table({name: [[0.5]]})
    assert list(read_csv_rows("table.csv")) == [f"'{name}"]
    assert r"\input" not in Path("table.tex").read_text()


def test_table_says_if_test_images_leaked():
    assert "trained on 2 of these images" in write_table({"a": [[0.5]]}, seen_images=2)
