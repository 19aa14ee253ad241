import json

import pytest
import torch

from hdc_venice import InputError
from hdc_venice.venice import Cache, build_cache, fit
from hdc_venice.venice.analysis.summary import analyze_cache
from tests.venice.samples import TINY_RECIPE, make_labeled_samples


def test_analyze_cache_metrics_match_their_definitions():
    venice = fit(Cache([make_labeled_samples(300)]), TINY_RECIPE)
    cache = Cache([make_labeled_samples(240, seed=1, first_image_key=90)])
    metrics, results = analyze_cache(cache, venice)
    assert (metrics["samples"], metrics["images"], metrics["left_out"]) == (210, 70, 30)

    default_ious = cache.ious[results.sample_indices, cache.default[results.sample_indices]]
    changes = cache.ious[results.sample_indices, results.choice] - default_ious
    oracle_gains = cache.ious[results.sample_indices].amax(1) - default_ious
    is_failure = oracle_gains > 0.05
    expected_fractions = {
        "host": {
            "mIoU": default_ious.mean(),
            "gap": oracle_gains.mean(),
            "error_in_failures": (1 - default_ious[is_failure]).sum() / (1 - default_ious).sum(),
        },
        "venice": {
            "change": changes.mean(),
            "change_on_failures": changes[is_failure].mean(),
            "harmful_switches": (changes < -0.01).float().mean(),
            "gap_closed": changes.sum() / oracle_gains.sum(),
        },
    }
    for section, fractions in expected_fractions.items():
        actual = {key: metrics[section][key] for key in fractions}
        expected = {key: 100 * fraction.item() for key, fraction in fractions.items()}
        assert actual == pytest.approx(expected, abs=1e-3)

    # The AUC is the probability that a failure gets a higher prediction than a success.
    differences = results.failure[is_failure][:, None] - results.failure[~is_failure]
    expected_auc = (torch.sign(differences).mean().item() + 1) / 2
    assert metrics["gate"]["AUC"] == pytest.approx(expected_auc, abs=1e-6)
    assert sum(severity_bin["samples"] for severity_bin in metrics["severity"]) == 210
    assert metrics["sweep"][-1]["interventions"] == 0
    top_2, top_3 = metrics["top_k"]
    assert (top_2["k"], top_3["k"]) == (2, 3)
    assert top_2["change"] != top_3["change"] == metrics["venice"]["change"]


def test_analyze_cache_rejects_a_cache_without_unseen_images(fitted_venice):
    with pytest.raises(InputError, match="fitted on every image"):
        analyze_cache(Cache([make_labeled_samples(30)]), fitted_venice)


def test_venice_analyze_writes_metrics_plots_and_a_recommendation(tmp_path, cli):
    cache_directories = [tmp_path / "first", tmp_path / "second"]
    for seed, directory in enumerate(cache_directories):
        samples = make_labeled_samples(300, seed, first_image_key=90 * seed)
        build_cache(directory, 300, lambda _, samples=samples: [samples])
    output_directory = tmp_path / "analysis"
    command = ["venice", "analyze", *cache_directories, "--folds", 2, "--output", output_directory]
    for key, value in TINY_RECIPE.to_node().items():
        command += ["--set", f"MODEL.VENICE.{key}", value]
    assert "Switch Venice on" in cli(*command).out
    metrics = json.loads((output_directory / "analysis.json").read_text())
    assert list(metrics["baselines"]) == [
        "max confidence",
        "score x area",
        "score x mean",
        "logistic gate",
        "tuned rule",
    ]
    assert [entry["change"] > 10 for entry in metrics["leave_one_out"].values()] == [True, True]
    file_names = {path.name for path in output_directory.iterdir()}
    assert {"overview.png", "best_repairs.png", "roc.png", "roc.pdf"} <= file_names
