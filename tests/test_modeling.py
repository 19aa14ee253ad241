"""Users' parts, config keys, subclasses and datasets. docs/extending.md describes them.

A part is a registered module that replaces one of HDC's, through a slot in `MODEL.HDC.PARTS`.
"""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from hdc_venice import InputError, Predictor, modeling
from hdc_venice.d2 import HDC, load_config, load_model, save_model
from hdc_venice.data import load_dataset
from hdc_venice.engine import Trainer
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.modeling import LOSS_REGISTRY, register_config_key
from hdc_venice.utils.modules import import_modules
from tests.support import (
    GOLDEN_DIRECTORY,
    ROOT,
    WITH_VENICE,
    isolate_user_code,
    read_lines,
    read_weights,
    train_model,
)

# isort: split
from detectron2.config import configurable
from detectron2.modeling import META_ARCH_REGISTRY

EXAMPLE = ROOT / "examples/boundary_decoder.py"
EXAMPLE_PARTS = (
    *("MODEL.HDC.PARTS.SEMANTIC_DECODER", "BoundaryDecoder"),
    *("MODEL.HDC.PARTS.LOSSES", "BoundaryLoss"),
)
IMAGE = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
# Overrides that select `CoarsePixelDecoder` and `DetailHead`. `OBJECTS` adds the heads that propose
# objects and select among them.
COARSE = ("MODEL.HDC.FUSION", False, "MODEL.HDC.DETAIL_WIDTH", 8)
OBJECTS = (*COARSE, "MODEL.HDC.OBJECTS", 4)
CATALOG_MODULE = """
import json
import hdc_venice.d2
from detectron2.data import DatasetCatalog

def list_records():
    records = [json.loads(line) for line in open("{directory}/test.jsonl")]
    return [record | {{"image": "{directory}/" + record["image"]}} for record in records]

DatasetCatalog.register("my_scenes", list_records)
"""


@pytest.fixture(autouse=True)
def isolated_registries():
    with isolate_user_code():
        yield


@pytest.fixture
def build_config(tiny_overrides):
    def build(*overrides):
        categories = "MODEL.HDC.CATEGORIES", ("object",)
        return load_config("base.yaml", [*tiny_overrides, *categories, *overrides])

    return build


@pytest.fixture
def catalog_module(tmp_path, synthetic_directory):
    path = tmp_path / "my_datasets.py"
    path.write_text(CATALOG_MODULE.format(directory=synthetic_directory))
    return path


@pytest.fixture(scope="module")
def example_run(tmp_path_factory, tiny_overrides):
    directory = tmp_path_factory.mktemp("example")
    with isolate_user_code():
        import_modules([str(EXAMPLE)])
        train_model(directory, tiny_overrides, *EXAMPLE_PARTS, "MODEL.BOUNDARY.CHANNELS", 5)
    return directory


def compute_losses(model):
    """Run a training step's forward pass on two expressions that share an image."""
    image = torch.zeros(3, *model.input_size, dtype=torch.uint8)
    mask = torch.ones(model.input_size, dtype=torch.uint8).tril()
    sample = {"image": image, "mask": mask, "categories": ["object"]}
    return model.train()([sample | {"expression": text} for text in ("red", "blue")])


def predict_logits(weights):
    return np.stack([x.logits for x in Predictor(weights, device="cpu")(IMAGE, ["red", "blue"])])


def register_shifted_class():
    """Register and return a subclass of HDC that adds 3 to the target's mask logits."""

    @META_ARCH_REGISTRY.register()
    class ShiftedHDC(HDC):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.shift = nn.Parameter(torch.tensor([0.0, 3.0]))
            self.network.register_forward_hook(self.shift_output)

        def shift_output(self, network, inputs, output):
            *coarse_masks, mask = output.aggregated
            return output._replace(aggregated=[*coarse_masks, mask + self.shift[:, None, None]])

    return ShiftedHDC


@pytest.mark.parametrize(
    ("slot", "registry_name", "class_name", "overrides"),
    [
        ("FUSION", "FUSION", "LanguageFusion", ()),
        ("PIXEL_DECODER", "PIXEL_DECODER", "PixelDecoder", ()),
        ("PIXEL_DECODER", "PIXEL_DECODER", "CoarsePixelDecoder", COARSE),
        ("SEMANTIC_DECODER", "SEMANTIC_DECODER", "SemanticDecoder", OBJECTS),
        ("MASK_HEAD", "HEAD", "LevelKernels", ()),
        ("COUNT_HEAD", "HEAD", "CountHead", ()),
        ("INSTANCE_HEAD", "HEAD", "InstanceHead", ("MODEL.HDC.INSTANCES", 2)),
        ("DETAIL_HEAD", "HEAD", "DetailHead", COARSE),
        ("PROPOSAL_HEAD", "HEAD", "ObjectProposalHead", OBJECTS),
        ("SELECTION_HEAD", "HEAD", "ObjectSelectionHead", OBJECTS),
        ("CRITERION", "CRITERION", "DenseCriterion", ()),
    ],
)
def test_part_that_wraps_the_builtin_one_predicts_the_same(
    build_config, tmp_path, slot, registry_name, class_name, overrides
):
    @getattr(modeling, f"{registry_name}_REGISTRY").register()
    class Wrapper(nn.Module):
        def __init__(self, **arguments):
            super().__init__()
            self.wrapped = getattr(modeling, class_name)(**arguments)

        def forward(self, *inputs):
            return self.wrapped(*inputs)

    for name, part in (("builtin", ""), ("custom", "Wrapper")):
        torch.manual_seed(0)
        model = HDC(build_config(*overrides, f"MODEL.HDC.PARTS.{slot}", part))
        save_model(model, tmp_path / name)
    assert any(isinstance(x, Wrapper) for x in load_model(tmp_path / "custom").modules())
    expected = predict_logits(tmp_path / "builtin")
    np.testing.assert_allclose(predict_logits(tmp_path / "custom"), expected, atol=1e-4)


def test_custom_decoder_gets_a_map_for_each_expression(build_config):
    runpy.run_path(str(EXAMPLE))
    model = HDC(build_config(*EXAMPLE_PARTS, "MODEL.HDC.FUSION", False))
    assert compute_losses(model)["loss_boundary"] > 0


def test_example_trains_its_block_and_logs_its_loss(example_run):
    weights = read_weights(example_run / "model_final.pth")
    assert weights["network.decoder.block.0.weight"].shape[0] == 5
    assert weights["network.decoder.to_residual.weight"].any()
    assert "loss_boundary" in (example_run / "metrics.json").read_text()


def test_predict_without_import_names_the_missing_parts(example_run, cli, tmp_path):
    weights = example_run / "model_final.pth"
    image = ROOT / "hdc_venice/deploy/examples/cats.jpg"
    result = cli("predict", "--weights", weights, "--output", tmp_path, image, "red")
    assert result.is_input_error(weights, "BoundaryDecoder", "BoundaryLoss", "--import")


def test_saved_config_without_import_says_to_import(example_run, cli):
    result = cli("test", "--config-file", example_run / "config.yaml")
    assert result.is_input_error("MODEL.BOUNDARY.CHANNELS", "--import")


@pytest.mark.parametrize(
    ("command", "key"),
    [("test", "MODEL.BOUNDARY.CHANNELS"), ("train", "MODEL.BOUNDARY.LOSS_WEIGHT")],
)
def test_changed_custom_key_is_refused_by_its_role(example_run, cli, command, key):
    flags = "--import", EXAMPLE, "--resume", "--config-file", example_run / "config.yaml"
    assert cli(command, *flags, key, 7).is_input_error(key, "7")


def test_stored_value_takes_precedence_over_a_changed_default(build_config, tmp_path):
    with isolate_user_code():
        register_config_key("MY.SIZES", ((1, 2), 3))
        LOSS_REGISTRY.register(nn.Identity)
        save_model(HDC(build_config("MODEL.HDC.PARTS.LOSSES", "Identity")), tmp_path / "model.pth")
    register_config_key("MY.SIZES", ())
    LOSS_REGISTRY.register(nn.Identity)
    assert load_model(tmp_path / "model.pth").cfg.MY.SIZES == ([1, 2], 3)


def test_builtin_model_with_a_custom_key_opens_without_it(build_config, tmp_path):
    with isolate_user_code():
        register_config_key("MODEL.HDC.LOSS.SMOOTH", 0.0)
        save_model(HDC(build_config("MODEL.HDC.LOSS.SMOOTH", 2)), tmp_path / "first.pth")
    save_model(load_model(tmp_path / "first.pth"), tmp_path / "second.pth")
    assert ModelFile.read(tmp_path / "second.pth").cfg.MODEL.HDC.LOSS.SMOOTH == 2


def test_registries_add_nothing_to_a_builtin_model_file(tmp_path):
    runpy.run_path(str(EXAMPLE))
    save_model(load_model(GOLDEN_DIRECTORY / "format_1/model_final.pth"), tmp_path / "model.pth")
    content = torch.load(tmp_path / "model.pth")
    assert not content.keys() & {"meta_architecture", "custom_keys"}
    assert "PARTS" not in content["config"]
    assert "BOUNDARY" not in content["config"]


@pytest.mark.parametrize(
    ("name", "default", "message"),
    [
        ("model.width", 1, "name must be like"),
        ("MODEL.VENICE.MINE", 1, "name must be like"),
        ("MODEL.HDC.WIDTH", 1, "conflicts"),
        ("MODEL.HDC.WIDTH.MINE", 1, "conflicts"),
        ("MODEL.HDC.LOSS", 1, "conflicts"),
        ("MODEL.MINE", [np.float64(1)], "default of MODEL.MINE"),
    ],
)
def test_register_config_key_rejects_invalid_key(name, default, message):
    with pytest.raises(InputError, match=message):
        register_config_key(name, default)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("MODEL.HDC.PARTS.SEMANTIC_DECODER", "BoundaryDecodr"), "Did you mean BoundaryDecoder"),
        (("MODEL.HDC.PARTS.INSTANCE_HEAD", "Mine"), "empty without MODEL.HDC.INSTANCES"),
        (("MODEL.META_ARCHITECTURE", "MyHDC"), "MyHDC.*--import"),
        (("MODEL.META_ARCHITECTURE", "RetinaNet"), "HDC or a registered subclass"),
    ],
)
def test_training_rejects_unusable_class(tiny_overrides, tmp_path, overrides, message):
    runpy.run_path(str(EXAMPLE))
    with pytest.raises(InputError, match=message):
        train_model(tmp_path, tiny_overrides, *overrides)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (torch.tensor(1.0), "a dictionary"),
        ({"area": torch.tensor(1.0)}, "must start with"),
        ({"loss_mask": torch.tensor(1.0)}, "differ from"),
        ({"loss_area": torch.ones(2)}, "scalar tensor"),
    ],
)
def test_invalid_custom_loss_is_named(build_config, losses, message):
    @LOSS_REGISTRY.register()
    class Constant(nn.Module):
        def forward(self, output, batch, features):
            return losses

    with pytest.raises(InputError, match=f"Constant.*{message}"):
        compute_losses(HDC(build_config("MODEL.HDC.PARTS.LOSSES", "Constant")))


def test_fine_tuning_with_an_identity_block_keeps_the_predictions(build_config, tmp_path):
    save_model(HDC(build_config()), tmp_path / "model.pth")
    runpy.run_path(str(EXAMPLE))
    cfg = build_config(*EXAMPLE_PARTS, "MODEL.WEIGHTS", str(tmp_path / "model.pth"))
    expected = predict_logits(tmp_path / "model.pth")
    np.testing.assert_allclose(predict_logits(Trainer.build_model(cfg)), expected, atol=1e-4)


def test_subclass_is_fine_tuned_saved_and_loaded(build_config, tmp_path):
    save_model(HDC(build_config()), tmp_path / "plain.pth")
    with isolate_user_code():
        register_shifted_class()
        overrides = "MODEL.META_ARCHITECTURE", "ShiftedHDC"
        cfg = build_config(*overrides, "MODEL.WEIGHTS", str(tmp_path / "plain.pth"))
        save_model(Trainer.build_model(cfg), tmp_path / "shifted.pth")
        expected = predict_logits(tmp_path / "plain.pth") + 3
        np.testing.assert_allclose(predict_logits(tmp_path / "shifted.pth"), expected, atol=1e-4)
    with pytest.raises(InputError, match=r"shifted\.pth.*ShiftedHDC.*--import"):
        Predictor(tmp_path / "shifted.pth")


def test_configurable_subclass_is_loaded_with_its_key(build_config, tmp_path):
    register_config_key("MODEL.HDC.SCALE", 1)

    @META_ARCH_REGISTRY.register()
    class ScaledHDC(HDC):
        @configurable
        def __init__(self, *, scale, **arguments):
            super().__init__(**arguments)
            self.scale = scale

        @classmethod
        def from_config(cls, cfg):
            return super().from_config(cfg) | {"scale": cfg.MODEL.HDC.SCALE}

    save_model(ScaledHDC(build_config("MODEL.HDC.SCALE", 4)), tmp_path / "model.pth")
    assert Predictor(tmp_path / "model.pth").model.scale == 4


def test_venice_is_refused_if_it_would_miss_an_override(tiny_overrides, tmp_path):
    """The Venice re-ranker hooks `network`, so it would not see what `run_network` changes."""

    @META_ARCH_REGISTRY.register()
    class OverridingHDC(HDC):
        def run_network(self, batch):
            return super().run_network(batch)

    overrides = *WITH_VENICE, "MODEL.META_ARCHITECTURE", "OverridingHDC"
    with pytest.raises(InputError, match="register_forward_hook"):
        train_model(tmp_path, tiny_overrides, *overrides)


def test_fine_tuning_hdc_open_rejects_custom_parts(tiny_overrides, tmp_path):
    runpy.run_path(str(EXAMPLE))
    with pytest.raises(InputError, match=r"hdc-open does not support MODEL\.HDC\.PARTS"):
        train_model(tmp_path, tiny_overrides, *EXAMPLE_PARTS, "MODEL.WEIGHTS", "hdc-open")


def test_catalog_function_is_predicted_and_scored_like_its_file(
    catalog_module, example_run, synthetic_directory, cli, tmp_path
):
    imports = "--import", catalog_module, "--import", EXAMPLE
    flags = "--weights", example_run / "model_final.pth", "--no-pictures", "--output", tmp_path
    lines = read_lines(cli("predict", *imports, *flags, "my_scenes").out)
    file_path = synthetic_directory / "test.jsonl"
    assert [x["expression"] for x in lines] == [x.expression for x in load_dataset(file_path)]
    score = "score", *imports, "--predictions", tmp_path / "predictions.jsonl", "--dataset"
    assert cli(*score, "my_scenes").json() == cli(*score, file_path).json()


@pytest.mark.parametrize("file_name", ["json.py", "parts.v2.py"])
def test_import_rejects_a_file_that_python_would_not_run(tmp_path, file_name):
    (tmp_path / file_name).touch()
    with pytest.raises(InputError, match="Rename the file"):
        import_modules([str(tmp_path / file_name)])


@pytest.mark.slow
def test_custom_parts_predict_without_detectron2(example_run):
    code = (
        "import sys; sys.modules['detectron2'] = None; import numpy, examples.boundary_decoder\n"
        "from hdc_venice import Predictor\n"
        "Predictor(sys.argv[1])(numpy.zeros((5, 7), 'uint8'), 'red')"
    )
    subprocess.run(
        [sys.executable, "-c", code, example_run / "model_final.pth"], cwd=ROOT, check=True
    )


@pytest.mark.slow
def test_resumed_example_equals_the_uninterrupted_run(tiny_overrides, tmp_path):
    runpy.run_path(str(EXAMPLE))
    overrides = *EXAMPLE_PARTS, "SOLVER.CHECKPOINT_PERIOD", 2
    train_model(tmp_path, tiny_overrides, *overrides)
    expected = read_weights(tmp_path / "model_final.pth")
    for name in ("model_final.pth", "model_0000003.pth"):
        (tmp_path / name).unlink()
    train_model(tmp_path, tiny_overrides, *overrides, resume=True)
    torch.testing.assert_close(read_weights(tmp_path / "model_final.pth"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_train_custom_parts_and_report_on_a_catalog_function(
    catalog_module, tiny_overrides, cli, tmp_path
):
    imports = "--import", catalog_module, "--import", EXAMPLE
    overrides = *EXAMPLE_PARTS, "DATASETS.TEST", "my_scenes", "OUTPUT_DIR", tmp_path / "run"
    flags = "--num-gpus", 2, "--config-file", "base.yaml"
    assert cli("train", *imports, *flags, *tiny_overrides, *overrides).status == 0
    assert cli("report", *imports, tmp_path / "run").status == 0
    assert "not registered" not in (tmp_path / "run/report.html").read_text()
    assert json.loads((tmp_path / "run/inference/my_scenes/metrics.json").read_text())["samples"]


@pytest.mark.slow
def test_exported_example_matches_the_model(example_run, cli, tmp_path):
    import onnxruntime

    weights = example_run / "model_final.pth"
    output_path = tmp_path / "model.onnx"
    result = cli("export", "--import", EXAMPLE, "--weights", weights, "--output", output_path)
    assert result.status == 0
    predictor = Predictor(weights, device="cpu")
    image = np.resize(IMAGE, (*predictor.model.input_size, 3))
    token_ids, attention_mask = predictor.model.tokenizer(["red"])
    feed = {
        "images": image[None],
        "token_ids": token_ids.numpy(),
        "attention_mask": attention_mask.long().numpy(),
    }
    (logits,) = onnxruntime.InferenceSession(output_path).run(["logits"], feed)
    np.testing.assert_allclose(logits[0], predictor(image, "red").logits, atol=1e-3)


@pytest.mark.slow
def test_export_names_a_part_that_cannot_be_traced(build_config, cli, tmp_path):
    @modeling.FUSION_REGISTRY.register()
    class BranchingFusion(modeling.LanguageFusion):
        def forward(self, stage_maps, text, image_indices):
            return super().forward(stage_maps, text, image_indices) if text.words.any() else []

    save_model(HDC(build_config("MODEL.HDC.PARTS.FUSION", "BranchingFusion")), tmp_path / "m.pth")
    result = cli("export", "--weights", tmp_path / "m.pth", "--output", tmp_path / "model.onnx")
    assert result.is_input_error("network.fusion, a BranchingFusion", __file__)
    assert not (tmp_path / "model.onnx").exists()
