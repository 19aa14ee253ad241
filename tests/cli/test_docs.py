"""Every code block of the docs runs as written, or is listed in `NOT_RUN` with the reason."""

import ast
import contextlib
import functools
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from hdc_venice import Predictor, __version__
from hdc_venice.cli import build_parser, main
from hdc_venice.config.loading import flatten_config
from hdc_venice.d2 import load_config
from hdc_venice.utils.modules import import_modules
from tests.cli.page_inputs import EXAMPLE_DIRECTORY, prepare_page
from tests.cli.pages import Snippet, iterate_commands, list_blocks, parse_snippets, split_command
from tests.support import ROOT, isolate_user_code, start_server
from tools.write_api_reference import PUBLIC_NAMES, build_api_reference

PAGES = [ROOT / "README.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL_PAGE = ROOT / "docs/tutorial.md"
PREDICTING_PAGE = ROOT / "docs/predicting.md"
DOCUMENTED_ADDRESS = "http://127.0.0.1:7860"

# The reasons that several entries of `NOT_RUN` share.
NEEDS_GPU = "needs a GPU"
NEEDS_BENCHMARK = "needs a full benchmark dataset"
NEEDS_DERIS = "needs DeRIS's code and weights, and RefCOCO. test_hosts.py runs it on a stand-in"
PIP_INSTALL = "test_install.py installs the package with pip"
RUN_BY_CI = ".ci/run does this before or around the tests"
NOT_CODE = "a diagram or a directory listing"
# For each page, a substring of exactly one command or block, and why that one does not run here.
NOT_RUN = {
    "README.md": {
        "pip install .": PIP_INSTALL,
        "make demo": "trains for 5 minutes. test_install.py runs a short `hdc-venice demo`",
        "make test": RUN_BY_CI,
        "make env": RUN_BY_CI,
        "export PATH": RUN_BY_CI,
        "hdc_swin_tiny.yaml --num-gpus 8": NEEDS_GPU,
        "pip install torch torchvision": NEEDS_GPU,
        "detectron2.git": NEEDS_GPU,
        'pip install ".[train]"': NEEDS_GPU,
    },
    "datasets/README.md": {
        "images/train2014/": NOT_CODE,
        "data check hdc_grefcoco_val": NEEDS_BENCHMARK,
    },
    "docs/architecture.md": {"files ─reader→": NOT_CODE},
    "docs/experiments.md": {
        "hdc_table4.toml --num-gpus 8": NEEDS_GPU,
        "--cache deris/train": "needs DeRIS's caches. test_sweep.py runs it on generated ones",
    },
    "docs/results.md": {"make benchmarks": "takes over an hour and 12 GB", "make gpu": NEEDS_GPU},
    "docs/predicting.md": {
        "import-weights CoHD": "the authors' file is unavailable. test_golden.py generates one",
        'pip install ".[serve]"': PIP_INSTALL,
        'pip install ".[export]"': PIP_INSTALL,
        "--output open.onnx": "takes over a minute. test_open_export.py exports a tiny model",
        'InferenceSession("open.onnx")': "test_open_export.py runs it on a tiny model",
    },
    "docs/plugging-in.md": {
        "examples/mask_rcnn.py": "takes minutes. test_instances_adapter.py runs a shorter version"
    },
    "docs/recommended.md": {"recommended_swin_tiny.yaml --num-gpus 8": NEEDS_GPU},
    "docs/hdc-open.md": {"make hdc-open": "needs the training images of hdc-open"},
    "docs/starter.md": {"make starter": "needs the starter's 3,589 training photos"},
    "docs/training.md": {
        "hdc_swin_tiny.yaml --num-gpus 8": NEEDS_GPU,
        "MODEL.HDC.TRAIN.ACCUMULATION 8": NEEDS_BENCHMARK,
    },
    "docs/tutorial.md": {"make env": RUN_BY_CI, "export PATH": RUN_BY_CI, "pip install": RUN_BY_CI},
    "docs/venice.md": {
        "--dataset hdc_refcoco_train": NEEDS_DERIS,
        "--dataset hdc_refcoco_val": NEEDS_DERIS,
        "venice fit deris/train": NEEDS_DERIS,
        "venice analyze deris/val": NEEDS_DERIS,
    },
}
# These configs start from a named model, so its architecture must be kept.
FINETUNING_OVERRIDES = {"finetune.yaml": (), "finetune_open.yaml": ("MODEL.HDC.IMAGE_SIZE", 192)}
# A key that identifies the format of a JSON block, and the command that reads it from block.jsonl.
JSON_COMMANDS = {
    "targets": ["data", "check", "block.jsonl"],
    "no_target": ["score", "--dataset", "a1.jsonl", "--predictions", "block.jsonl"],
}
# By example image, the expressions on which the docs' ONNX code must match the `starter` model.
ONNX_EXPRESSIONS = {
    "cats.jpg": [
        *("the cat on the left", "the cat on the right", "both cats", "cat", "every person"),
        *("The LEFT cat!", "a tiger", "the airplane", "the cat " + "that is on the left " * 30),
    ],
    "bathroom.jpg": [
        *("the toilet", "the plant", "the sink", "the toilet and the plant", "all bottles"),
        *("the dog", "a guitar", "the white thing at the bottom"),
    ],
    "pizza.jpg": [
        *("the pizza", "pizza in the middle", "the table", "every cup", "the fork", "the dog"),
        *("the rabbit", "café au lait"),
    ],
}


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def select_unlisted_snippets(page):
    """Return the snippets of `page` that `NOT_RUN` does not list."""
    substrings = NOT_RUN.get(get_page_name(page), {})
    return [x for x in parse_snippets(page) if not any(text in x.code for text in substrings)]


class PageRunner:
    """Runs one page's snippets in the working directory. Its servers stop with `exit_stack`."""

    def __init__(self, variables, tiny_overrides, exit_stack):
        self.variables = variables
        self.tiny_overrides = tiny_overrides
        self.exit_stack = exit_stack
        self.server_address = None

    def run_python(self, code):
        exec(code, self.variables)

    def run_json(self, code):
        Path("block.jsonl").write_text(code)
        (format_key,) = JSON_COMMANDS.keys() & json.loads(code.splitlines()[0])
        assert main(JSON_COMMANDS[format_key]) == 0

    def run_toml(self, code):
        Path("losses.toml").write_text(code)

    def run_subcommand(self, code):
        arguments = split_command(code)[1:]
        if arguments[0] in ("train", "test"):
            args = build_parser().parse_args(arguments)
            tiny_overrides = FINETUNING_OVERRIDES.get(args.config_file, self.tiny_overrides)
            arguments += map(str, [*tiny_overrides, *args.overrides, "SOLVER.MAX_ITER", 2])
        if arguments[0] == "sweep":
            settings = dict(zip(self.tiny_overrides[::2], self.tiny_overrides[1::2], strict=True))
            for key, value in (settings | {"SOLVER.MAX_ITER": 2}).items():
                if not key.startswith("DATASETS."):
                    arguments += ["--set", key, str(value)]
            arguments += ["--seeds", "0"]
        if " data from-" in code:  # A page's converters are alternatives with one output name.
            next(Path(x) for x in arguments if x.endswith(".jsonl")).unlink(missing_ok=True)
        if arguments[0] == "serve":
            server = start_server(sys.executable, "-m", "hdc_venice", *arguments)
            _, self.server_address = self.exit_stack.enter_context(server)
        else:
            assert main(arguments) == 0, code

    def run_curl(self, code):
        assert self.server_address and DOCUMENTED_ADDRESS in code, code
        command = split_command(code.replace(DOCUMENTED_ADDRESS, self.server_address.rstrip("/")))
        response = json.loads(subprocess.check_output([*command, "--fail", "--silent"]))
        expected = [x.removeprefix("sentences=") for x in command if x.startswith("sentences=")]
        assert [x["expression"] for x in response.get("predictions", [])] == expected

    def run_example(self, code):
        _, script, *arguments = split_command(code)
        with mock.patch("sys.argv", [script, *arguments]):
            runpy.run_path(str(ROOT / script), run_name="__main__")


def find_run_method(snippet):
    """Return the method of `PageRunner` that runs `snippet`, or None if there is none."""
    if snippet.language == "python":
        return PageRunner.run_python
    if snippet.language == "json":
        return PageRunner.run_json
    if snippet.language == "toml":
        return PageRunner.run_toml
    if snippet.language == "bash":
        methods = {
            "hdc-venice ": PageRunner.run_subcommand,
            "curl ": PageRunner.run_curl,
            "python examples/": PageRunner.run_example,
        }
        command = shlex.join(split_command(snippet.code))
        return next((x for prefix, x in methods.items() if command.startswith(prefix)), None)
    return None


@pytest.fixture(scope="module")
def run_page(trained_run_directory, synthetic_directory, tiny_overrides, tmp_path_factory):
    """Run a page once for all tests, and return the directory with its outputs."""

    @functools.cache
    def run_page_once(page):
        directory = tmp_path_factory.mktemp(page.stem)
        with contextlib.chdir(directory), isolate_user_code(), contextlib.ExitStack() as exit_stack:
            variables = prepare_page(
                get_page_name(page), trained_run_directory, synthetic_directory
            )
            runner = PageRunner(variables, tiny_overrides, exit_stack)
            for snippet in select_unlisted_snippets(page):
                find_run_method(snippet)(runner, snippet.code)
        return directory

    return run_page_once


def test_parser_finds_blocks_of_any_language_fence_and_depth(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "- item\n\n  ```bash\n  a \\\n  b\n  # comment\n  c\n  ```\n\n"
        "> ~~~sh\n> d\n> ~~~\n\n```\ne\n```\n\n    f\n"
    )
    expected = [("bash", "a  b"), ("bash", "c"), ("sh", "d\n"), ("", "e\n"), ("", "f\n")]
    assert parse_snippets(page) == [Snippet(*x) for x in expected]


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_each_block_is_run_or_listed(page):
    snippets = select_unlisted_snippets(page)
    if page == TUTORIAL_PAGE:
        # test_tutorial.py runs the `hdc-venice` and `curl` commands. Text blocks are their output.
        methods = (PageRunner.run_subcommand, PageRunner.run_curl)
        snippets = [x for x in snippets if x.language != "text"]
        assert [x for x in snippets if find_run_method(x) not in methods] == []
    else:
        assert [x for x in snippets if not find_run_method(x)] == []


@pytest.mark.parametrize("page_name", NOT_RUN)
def test_each_not_run_entry_matches_one_snippet(page_name):
    snippets = parse_snippets(ROOT / page_name)
    match_counts = {text: sum(text in x.code for x in snippets) for text in NOT_RUN[page_name]}
    assert match_counts == dict.fromkeys(NOT_RUN[page_name], 1)


def load_command_config(args):
    with isolate_user_code():
        import_modules(args.modules)
        return load_config(args.config_file, args.overrides)


def test_all_commands_parse_and_their_configs_load(monkeypatch):
    monkeypatch.chdir(ROOT)
    parser = build_parser()
    all_args = [
        parser.parse_args(arguments) for page in PAGES for arguments in iterate_commands(page)
    ]
    configs = [
        load_command_config(args)
        for args in all_args
        if getattr(args, "overrides", None) is not None and hasattr(args, "config_file")
    ]
    assert {cfg.MODEL.META_ARCHITECTURE for cfg in configs} == {"HDC"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL_PAGE and select_unlisted_snippets(page)],
    ids=get_page_name,
)
def test_page_runs_as_written(page, run_page):
    run_page(page)


@pytest.mark.slow
def test_onnx_recipe_gives_the_masks_of_the_starter(run_page, monkeypatch):
    import onnxruntime

    monkeypatch.chdir(run_page(PREDICTING_PAGE))
    cached_session = functools.cache(onnxruntime.InferenceSession)
    monkeypatch.setattr(onnxruntime, "InferenceSession", cached_session)
    (recipe,) = (code for code in list_blocks(PREDICTING_PAGE, "python") if "hdc.onnx" in code)
    predictor = Predictor("starter", device="cpu")
    outcomes = set()
    for image_name, expressions in ONNX_EXPRESSIONS.items():
        image_path = EXAMPLE_DIRECTORY / image_name
        for expression in expressions:
            code = recipe.replace('"photo.jpg"', repr(str(image_path)))
            variables = {}
            exec(code.replace('"both dogs"', repr(expression)), variables)
            expected = predictor(image_path, expression)
            # Code that passes an all-ones `attention_mask` gets the same result.
            assert variables["feed"]["attention_mask"].all(), expression
            assert variables["no_target"][0] == expected.no_target, expression
            np.testing.assert_allclose(variables["logits"][0], expected.logits, atol=0.01)
            assert np.mean(variables["mask"] != expected.mask) < 1e-4, expression
            outcomes.add((expected.no_target, bool(expected.logits.max() > 0)))
    assert outcomes >= {(False, True), (True, True)}


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_and_config_keys_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", text):
        assert anchor in list_anchors(page.parent / link if link else page), (link, anchor)
    keys = dict(flatten_config(load_config()))
    for key in re.findall(r"MODEL\.(?:HDC|VENICE)(?:\.[A-Z_]+)+", text):
        assert any(f"{config_key}.".startswith(f"{key}.") for config_key in keys), key


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "models",
        "predict",
        "train",
        "test",
        "sweep",
        "score",
        "data check",
        "data from-coco",
        "data from-labels",
        "data split",
        "data show",
        "data to-coco",
        "venice cache",
        "venice fit",
        "venice analyze",
        "import-weights",
        "report",
        "serve",
        "export",
    ],
)
def test_each_help_has_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([*command.split(), "--help"])
    example = capsys.readouterr().out.rsplit("example:\n  hdc-venice ", 1)[1]
    assert example.startswith(command)
    build_parser().parse_args(shlex.split(example))


def test_cli_prints_its_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"hdc-venice {__version__}\n"


def test_api_reference_matches_the_docstrings():
    assert (ROOT / "docs/api.md").read_text() == build_api_reference()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_imports_only_public_names(path):
    imported_names = {
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hdc_venice")
        for alias in node.names
    }
    public_names = {f"{module}.{name}" for module, names in PUBLIC_NAMES.items() for name in names}
    assert imported_names
    assert imported_names <= public_names | PUBLIC_NAMES.keys()
