"""No package imports from a higher layer or in a cycle. Only d2/ and engine/ need detectron2."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

# From the bottom up. A package may import from its own layer and the earlier ones.
LAYERS = [
    {"utils", "devices", "weights", "hub", "upgrade"},
    {"data", "ops", "acceleration", "config"},
    {"hdc", "venice", "metrics", "postprocessing", "visualization"},
    {"d2", "modeling", "predictor", "prediction", "report"},
    {"inference", "deploy", "engine"},
    {"cli"},
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in sorted(names)}
PACKAGE_DIRECTORY = ROOT / "hdc_venice"
MAX_MODULES_PER_DIRECTORY = 14
MODULE_TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def list_imports(module_name):
    """Return the dotted names that a module imports anywhere, including inside functions."""
    names = set()
    for node in ast.walk(MODULE_TREES[module_name]):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return names


def get_top_level_name(dotted_name):
    return dotted_name.removeprefix("hdc_venice.").split(".")[0]


def list_top_level_imports(top_level_name):
    return {
        get_top_level_name(imported_name)
        for module_name in MODULE_TREES
        if get_top_level_name(module_name) == top_level_name
        for imported_name in list_imports(module_name)
    } - {top_level_name}


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_every_package_has_a_layer():
    top_level_names = set(map(get_top_level_name, MODULE_TREES))
    assert top_level_names - {"__init__", "__main__"} == LAYER_INDICES.keys()


@pytest.mark.parametrize("name", LAYER_INDICES)
def test_package_imports_no_higher_layer(name):
    forbidden_names = set().union(*LAYERS[LAYER_INDICES[name] + 1 :])
    if name not in ("d2", "engine"):
        forbidden_names.add("detectron2")
    if name == "venice":
        forbidden_names.add("hdc")
    assert not forbidden_names & list_top_level_imports(name)


def test_packages_form_no_import_cycle():
    graph = {name: list_top_level_imports(name) & LAYER_INDICES.keys() for name in LAYER_INDICES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_modules_form_no_import_cycle():
    graph = {name: list_imports(name) & MODULE_TREES.keys() for name in MODULE_TREES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_directories_have_few_modules():
    module_names = (name for name in MODULE_TREES if not name.endswith("__init__"))
    module_counts = Counter(name.rpartition(".")[0] for name in module_names)
    assert max(module_counts.values()) <= MAX_MODULES_PER_DIRECTORY, module_counts


def test_public_class_names_are_unique():
    name_counts = Counter(
        node.name
        for tree in MODULE_TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in name_counts.items() if count > 1] == []


def test_help_imports_neither_torch_nor_numpy():
    process = run_python(
        "import sys; sys.modules.update(torch=None, numpy=None); import hdc_venice.cli as c; "
        "c.main(['--help'])"
    )
    assert (process.returncode, process.stderr) == (0, "")


def test_only_the_plugin_needs_detectron2(trained_run_directory):
    process = run_python(
        "import sys; sys.modules.update(detectron2=None, matplotlib=None, tensorboard=None)\n"
        "import numpy, hdc_venice.deploy.export, hdc_venice.venice.analysis.summary\n"
        "from hdc_venice import Predictor\n"
        f"directory = {str(trained_run_directory)!r}\n"
        "predictor = Predictor(directory + '/model_final.pth', directory + '/venice_final.pth')\n"
        "print(predictor(numpy.zeros((5, 7), 'uint8'), 'red').mask.shape)\n"
        "from hdc_venice import add_hdc_venice_config"
    )
    assert process.stdout == "(5, 7)\n"
    assert "conda-forge detectron2" in process.stderr


def test_engine_imports_without_jit_script_and_leaves_it_missing():
    process = run_python(
        "import torch, torchvision; del torch.jit.script; import hdc_venice.engine; "
        "print(hasattr(torch.jit, 'script'))"
    )
    assert process.stdout == "False\n", process.stderr
