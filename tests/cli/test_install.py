"""The installed package, run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image

from tests.support import ROOT, start_server, train_model

pytestmark = pytest.mark.slow
IGNORE_NON_SOURCE = shutil.ignore_patterns(".*", "output", "datasets", "build", "*.egg-info")
DETECTRON2_REQUIREMENTS = ("cloudpickle", "omegaconf", "torchvision")


def run_command(*command, **options):
    """Assert that `command` succeeds, and return its standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs from the git history")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_demo(source, tmp_path):
    pip = (sys.executable, "-m", "pip")
    pip_options = ("-q", "--no-deps", "--no-build-isolation")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command("git", "clone", "-q", ROOT, tmp_path / "clone")
        run_command(*pip, "wheel", *pip_options, "--wheel-dir", tmp_path, tmp_path / "clone")
        (package,) = tmp_path.glob("*.whl")
    site_directory = tmp_path / "site"
    run_command(*pip, "install", *pip_options, "--target", site_directory, package)
    working_directory = tmp_path / "empty"
    working_directory.mkdir()
    options = {"cwd": working_directory, "env": os.environ | {"PYTHONPATH": str(site_directory)}}
    script = "from hdc_venice.config import loading; print(loading.CONFIG_DIRECTORY)"
    assert str(site_directory) in run_command(sys.executable, "-c", script, **options)
    program = (sys.executable, site_directory / "bin/hdc-venice")
    stdout = run_command(*program, "demo", "--scenes", 10, "SOLVER.MAX_ITER", 2, **options)
    assert "with Venice" in stdout
    assert (working_directory / "output/demo/report.html").exists()
    assert any((working_directory / "output/demo/overlays").glob("*_overlay.png"))


def get_clean_environment():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("PYTHONPATH", None)
    environment.pop("LD_LIBRARY_PATH", None)  # `import cv2` sets it to this environment's path.
    return environment


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """A new virtual environment with the package, and the dependency versions that pip resolves."""
    directory = tmp_path_factory.mktemp("pip")
    python = shutil.which(os.environ.get("HDC_VENICE_PYTHON", "python3")) or sys.executable
    venv = directory / "venv"
    run_command(python, "-m", "venv", venv)
    shutil.copytree(ROOT, directory / "source", symlinks=True, ignore=IGNORE_NON_SOURCE)
    requirement = f"{directory / 'source'}[serve,export]"
    run_command(venv / "bin/pip", "install", "-q", requirement, env=get_clean_environment())
    yield venv
    shutil.rmtree(venv)  # Several GB, with the CUDA libraries of torch.


def test_pip_install_predicts_serves_and_exports_without_detectron2(
    venv, trained_run_directory, tiny_starter_overrides, synthetic_directory, tmp_path
):
    environment = get_clean_environment()
    assert "detectron2" not in run_command(venv / "bin/pip", "list", env=environment)

    program = venv / "bin/hdc-venice"
    options = {"cwd": tmp_path, "env": environment}
    image_path = synthetic_directory / "test/0.png"
    width, height = Image.open(image_path).size
    weights_flags = ("--weights", trained_run_directory / "model_final.pth")
    reranked_flags = (*weights_flags, "--venice", trained_run_directory / "venice_final.pth")
    # A frozen encoder's weights may have other names in the transformers version that pip resolves.
    train_model(tmp_path / "frozen", tiny_starter_overrides, config="starter.yaml")
    frozen_flags = ("--weights", tmp_path / "frozen/model_final.pth")
    for model_flags in ((), reranked_flags, frozen_flags):
        arguments = (*model_flags, "--output", "masks", image_path, "red")
        stdout = run_command(program, "predict", *arguments, **options)
        assert json.loads(stdout)["mask"]["size"] == [height, width]

    int8_command = (program, "predict", "--dtype=int8", "--output=int8", image_path, "red")
    process = subprocess.run(int8_command, capture_output=True, text=True, **options)
    assert (process.returncode, process.stderr) == (0, "")
    run_command(program, "export", *weights_flags, "--output", "hdc.onnx", **options)
    distributed_flags = ("--num-gpus", 2, "--device", "cpu", "--output", "distributed")
    arguments = (*reranked_flags, *distributed_flags, synthetic_directory / "test", "red")
    assert len(run_command(program, "predict", *arguments, **options).splitlines()) == 4
    with start_server(program, "serve", **options) as (_, url):
        assert b"the cat on the left" in urllib.request.urlopen(url).read()


def test_pip_install_trains_resumes_and_tests_with_the_newest_torch(venv, tiny_overrides, tmp_path):
    """Uses only detectron2's Python files, as the plugin calls none of its compiled operators."""
    environment = get_clean_environment()
    requirements = (f"{venv.parent / 'source'}[train]", *DETECTRON2_REQUIREMENTS)
    run_command(venv / "bin/pip", "install", "-q", *requirements, env=environment)
    site_directory = tmp_path / "site"
    shutil.copytree(
        Path(find_spec("detectron2").origin).parent,
        site_directory / "detectron2",
        ignore=shutil.ignore_patterns("_C.*", "__pycache__"),
    )
    (site_directory / "detectron2/_C.py").touch()

    options = {"cwd": tmp_path, "env": environment | {"PYTHONPATH": str(site_directory)}}
    command = (venv / "bin/hdc-venice", "train", "--config-file", "base.yaml", "--resume")
    settings = (*tiny_overrides, "DATALOADER.NUM_WORKERS", 1, "OUTPUT_DIR", "run")
    for num_steps in (2, 4):
        run_command(*command, *settings, "SOLVER.MAX_ITER", num_steps, **options)
    assert "Starting training from iteration 2" in (tmp_path / "run/log.txt").read_text()
    assert "gIoU" in (tmp_path / "run/inference/test/metrics.json").read_text()
