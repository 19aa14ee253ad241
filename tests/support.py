"""Helpers that tests share."""

import contextlib
import io
import json
import os
import shutil
import socket
import string
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).parents[1]
GOLDEN_DIRECTORY = ROOT / "tests" / "golden"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
# For tests that matter only on a GPU. `make gpu DEVICE=cpu` runs their code on the CPU.
ON_GPU = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", id="cuda_smoke_test")
        if os.environ.get("HDC_VENICE_SMOKE_TEST")
        else pytest.param("cuda", marks=NEEDS_GPU)
    ],
)
# Overrides that fit a small Venice, the mask re-ranker, after training.
WITH_VENICE = (
    "MODEL.VENICE.ENABLED",
    True,
    "MODEL.VENICE.HOLDOUT",
    0.7,
    "MODEL.VENICE.MEMBERS",
    2,
    "MODEL.VENICE.BATCH",
    16,
)
# Overrides that use a vision encoder from transformers as the backbone.
TRANSFORMERS = "MODEL.BACKBONE.NAME", "build_hdc_transformers_backbone"
# Overrides that allow training on the images of the test set.
ALLOW_TRAINING_ON_TEST_IMAGES = "MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES", False
NO_DROPOUT = (
    *("MODEL.HDC.TRAIN.DROPOUT", (0, 0, 0)),
    *("MODEL.HDC.TRAIN.DROP_PATH", 0),
    *("MODEL.HDC.TRAIN.TEXT_DROPOUT", 0),
)
# The whole words in the vocabulary of the tiny text encoders.
WORDS = (
    "the all on at left right top bottom "
    "small large red green blue yellow purple white circle square triangle object"
)


class CliResult(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def is_input_error(self, first_word, *other_words):
        """Assert an input error without a traceback. Return whether stderr has all the words."""
        assert self.status == 2, self
        assert "Traceback" not in self.err
        return all(str(word) in self.err for word in (first_word, *other_words))


def get_sample_directory(name):
    directory = Path(os.environ.get("HDC_VENICE_SAMPLES", ROOT.parent / "shared" / "data"), name)
    if not directory.is_dir():
        pytest.skip(f"needs the real images of {name}, in the directory HDC_VENICE_SAMPLES")
    return directory


def write_vocabulary(directory, words):
    (directory / "vocab.txt").write_text("\n".join(words))


def write_bert(directory):
    """Save a tiny BERT with random weights and its vocabulary in `directory`, and return that."""
    from transformers import BertConfig, BertModel

    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split(), *letters]
    write_vocabulary(directory, words)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.3,
    )
    BertModel(config).save_pretrained(directory)
    return directory


def write_vision(directory, model_type):
    """Save a tiny vision encoder with random weights in `directory`, and return that."""
    from transformers import AutoConfig, AutoModel

    vit_settings = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    stage_settings = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    settings = {
        "dinov2": vit_settings | {"patch_size": 14},
        "vit": vit_settings | {"patch_size": 8, "intermediate_size": 16},
        "convnext": stage_settings,
        "resnet": stage_settings | {"embedding_size": 8},
    }
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(model_type, **settings[model_type])).save_pretrained(
        directory
    )
    return directory


def write_text_encoder(directory, model_type, bert):
    """A tiny encoder of any `model_type`, with the tokenizer of the directory `bert`."""
    from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedTokenizerFast

    backend = AutoTokenizer.from_pretrained(bert).backend_tokenizer
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=backend.get_vocab_size(), **sizes)
    AutoModel.from_config(config).save_pretrained(directory)
    return directory


def drop_swin_overrides(overrides):
    pairs = zip(overrides[::2], overrides[1::2], strict=True)
    return [item for pair in pairs if ".SWIN." not in pair[0] for item in pair]


def build_tiny_starter_overrides(vit):
    """Return overrides that shrink starter.yaml, with the vision encoder in the directory `vit`."""
    hdc = {
        "VISION.ENCODER": str(vit),
        "VISION.HIDDEN_STATES": (1, 2),
        "TEXT.HIDDEN_STATES": (0, 1),
        "DETAIL_WIDTH": 8,
        "OBJECTS": 6,
        "TRAIN.SENTENCES_PER_IMAGE": 2,
    }
    return [item for key, value in hdc.items() for item in (f"MODEL.HDC.{key}", value)]


def write_generated_vocabulary(directory):
    """BERT-base's config, with a vocabulary in which the word "w7" has the id 7."""
    from transformers import BertConfig

    words = [f"w{token_id}" for token_id in range(30522)]
    words[0] = "[PAD]"
    words[100:104] = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    write_vocabulary(directory, words)
    BertConfig().save_pretrained(directory)
    return directory


def convert_generated_checkpoint(directory, size, *, zero_gates=False, prefix=""):
    """Convert a generated checkpoint of HDC's authors with `import-weights`. Return the new file.

    `size` is the Swin variant, "tiny" or "base". `zero_gates` zeroes the gates that feed language
    back into the backbone. With a `prefix` for its keys, the checkpoint is a bare state dict.
    """
    from hdc_venice.cli import main
    from tests.golden.golden_inputs import make_weights

    write_generated_vocabulary(directory)
    state = make_weights(GOLDEN_DIRECTORY / f"cohd_swin_{size}_keys.json", 0, zero_gates)
    state["text_encoder.embeddings.position_ids"] = torch.arange(512)[None]
    state = {prefix + key: value for key, value in state.items()}
    source = directory / "cohd.pth"
    target = directory / "imported.pth"
    torch.save(state if prefix else {"model": state, "iteration": 7}, source)
    with contextlib.redirect_stdout(io.StringIO()):
        assert (
            main(["import-weights", str(source), str(target), "--text-encoder", str(directory)])
            == 0
        )
    source.unlink()
    return target


def build_tiny_overrides(bert, synthetic_directory):
    hdc = {
        "IMAGE_SIZE": 64,
        "WIDTH": 16,
        "HEADS": 2,
        "MAP_HEADS": 2,
        "PIXEL_LAYERS": 1,
        "TEXT.ENCODER": str(bert),
        "SWIN.WEIGHTS": "",
        "SWIN.WIDTH": 8,
        "SWIN.DEPTHS": (2, 1, 1, 1),
        "SWIN.HEADS": (1, 1, 2, 2),
        "SWIN.WINDOW": 3,
        "LOSS.COUNT_CLASSES": (),
    }
    settings = {f"MODEL.HDC.{key}": value for key, value in hdc.items()} | {
        "MODEL.DEVICE": "cpu",
        "DATASETS.TRAIN": (str(synthetic_directory / "train.jsonl"),),
        "DATASETS.TEST": (str(synthetic_directory / "test.jsonl"),),
        "DATALOADER.NUM_WORKERS": 0,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 4,
        "SOLVER.BASE_LR": 1e-3,
        "TEST.EVAL_PERIOD": 0,
    }
    return [item for pair in settings.items() for item in pair]


def train_model(directory, tiny_overrides, *overrides, config="base.yaml", resume=False):
    from hdc_venice.d2 import load_config
    from hdc_venice.engine import pipeline

    return pipeline.train(
        load_config(config, [*tiny_overrides, "OUTPUT_DIR", str(directory), *overrides]), resume
    )


@contextlib.contextmanager
def isolate_user_code():
    """On exit, undo the block's registrations, and unload the modules that it gave `--import`."""
    import hdc_venice.d2  # noqa: F401

    # isort: split
    from detectron2.data import DatasetCatalog
    from detectron2.modeling import META_ARCH_REGISTRY

    from hdc_venice.config.defaults import CUSTOM_KEYS
    from hdc_venice.config.parts import PART_SLOTS

    registries = {META_ARCH_REGISTRY, *(slot.registry for slot in PART_SLOTS.values())}
    original_directories = set(sys.path)
    with contextlib.ExitStack() as exit_stack:
        exit_stack.enter_context(mock.patch.object(sys, "path", [*sys.path]))
        for entries in (CUSTOM_KEYS, DatasetCatalog.data, *(x._obj_map for x in registries)):
            exit_stack.enter_context(mock.patch.dict(entries))
        try:
            yield
        finally:
            for directory in set(sys.path) - original_directories - {""}:
                for path in Path(directory).glob("*.py"):
                    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
                        del sys.modules[path.stem]


def patch_network_to_mark_targets():
    """Return a patch under which any network in evaluation mode predicts a non-empty mask.

    A barely trained model's masks are empty, and comparisons of empty masks cannot fail. The patch
    centers each mask's logits on 0, and orders `no_target_logits` so that "target" wins.
    """
    from hdc_venice.hdc.network import Network

    original_forward = Network.forward

    def center_logits(logits):
        return logits - logits.mean((-2, -1), keepdim=True)

    def forward(network, *args, **kwargs):
        output = original_forward(network, *args, **kwargs)
        if network.training:
            return output
        existence = output.no_target_logits
        return output._replace(
            aggregated=[*map(center_logits, output.aggregated)],
            instances=output.instances._replace(logits=center_logits(output.instances.logits)),
            no_target_logits=torch.stack([existence.amax(1), existence.amin(1)], 1),
        )

    return mock.patch.object(Network, "forward", forward)


def compute_giou(predictor, dataset_path):
    """Return the gIoU in percent from `predictor`'s masks, without the package's evaluator."""
    from hdc_venice.data import load_dataset, masks

    ious = []
    for record in load_dataset(dataset_path):
        mask = predictor(record.image, record.expression).mask
        true_mask = masks.decode(masks.draw(record.targets, mask.shape))
        union = (mask | true_mask).sum()
        ious.append((mask & true_mask).sum() / union if union else 1)
    return 100 * sum(ious) / len(ious)


def to_cli_flags(options):
    return [x for name, value in options.items() for x in (f"--{name.replace('_', '-')}", value)]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def start_server(*command, **options):
    """Run a `serve` command on a free port, and yield its process and its address."""
    command = [*map(str, command), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            address = server.stdout.readline().strip()
            assert address, "the server printed no address"
            yield server, address
        finally:
            server.kill()


@contextlib.contextmanager
def open_browser_page(allowed_prefix, width=1200):
    """Yield a Playwright page and Playwright's `expect`.

    The block fails if the page requests a URL that starts with neither `allowed_prefix` nor
    "data:", raises an error, or opens a dialog.
    """
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": width, "height": 900})
        errors = []
        page.route(
            lambda url: not url.startswith((allowed_prefix, "data:")),
            lambda route: (errors.append(route.request.url), route.abort()),
        )
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        api.expect.set_options(timeout=30_000)
        yield page, api.expect
        assert errors == []


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def read_weights(path):
    return torch.load(path, weights_only=True)["model"]


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]
