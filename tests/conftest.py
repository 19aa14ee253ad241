import os
import sysconfig

import numpy as np
import pytest

from tests import support

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Prefer the environment's ffmpeg. That of the system may lack options that the tests use.
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["HDC_VENICE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    return support.write_vision(tmp_path_factory.mktemp("vit"), "dinov2")


@pytest.fixture(scope="session")
def tiny_starter_overrides(tiny_overrides, tiny_vit):
    """Overrides that make starter.yaml, the pretrained `starter`'s config, tiny and offline."""
    return [
        *support.drop_swin_overrides(tiny_overrides),
        *support.build_tiny_starter_overrides(tiny_vit),
    ]


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return support.write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def synthetic_directory(tmp_path_factory):
    """A directory with train.jsonl and test.jsonl."""
    from hdc_venice.data.conversion.synthetic import write_scenes

    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory / "train.jsonl", num_scenes=90, seed=0)
    write_scenes(directory / "test.jsonl", num_scenes=4, seed=1)
    return directory


@pytest.fixture(scope="session")
def tiny_overrides(tiny_bert, synthetic_directory):
    """Overrides that make any config tiny and offline."""
    return support.build_tiny_overrides(tiny_bert, synthetic_directory)


@pytest.fixture(scope="session")
def trained_run_directory(tmp_path_factory, tiny_overrides):
    """The output directory of a finished run of a tiny HDC, with a fitted Venice re-ranker."""
    directory = tmp_path_factory.mktemp("run")
    support.train_model(directory, tiny_overrides, *support.WITH_VENICE)
    return directory


@pytest.fixture(scope="session")
def nonempty_mask_thresholds(trained_run_directory, synthetic_directory):
    """Thresholds at which the mask of `trained_run_directory`'s model covers most of an image."""
    from hdc_venice import Predictor

    logits = Predictor(trained_run_directory / "model_final.pth")(
        synthetic_directory / "test/0.png", "red"
    ).logits
    return {
        "mask_threshold": float(np.quantile(1 / (1 + np.exp(-logits)), 0.2)),
        "no_target_threshold": 1,
    }


@pytest.fixture
def nonempty_masks():
    """Makes every model in this process predict a target, with a mask that is not empty."""
    with support.patch_network_to_mark_targets():
        yield


@pytest.fixture
def refer_sample(monkeypatch):
    """The directory of a sample of the real RefCOCO benchmarks, set as `DETECTRON2_DATASETS`."""
    monkeypatch.setenv(
        "DETECTRON2_DATASETS", str(directory := support.get_sample_directory("refer_sample"))
    )
    return directory


@pytest.fixture
def cli(capsys):
    """Run `hdc-venice` in this process."""
    from hdc_venice.cli import main

    def run_cli(*arguments):
        capsys.readouterr()
        return support.CliResult(
            main([str(argument) for argument in arguments]), *capsys.readouterr()
        )

    return run_cli
