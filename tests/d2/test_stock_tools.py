"""HDC with detectron2's own configs, loader, checkpointer and COCO evaluator.

A named model is a pretrained one that `MODEL.WEIGHTS` gives by name, such as `starter`. The open
model is `hdc-open`, which has an open vocabulary.
"""

import runpy

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.file_io import PathManager
from torch.testing import assert_close

from hdc_venice import InputError, Predictor, add_hdc_venice_config
from hdc_venice.d2 import (
    HDC,
    ReferringMapper,
    load_config,
    load_model,
    register_dataset,
    save_model,
)
from hdc_venice.hdc.checkpoint import model_zoo
from tests.support import ROOT, drop_swin_overrides, read_weights

pytestmark = pytest.mark.filterwarnings("ignore")

TINY_FPN = (
    *("MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone"),
    *("MODEL.RESNETS.NORM", "BN"),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", 2),
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", 8),
    *("MODEL.RESNETS.OUT_FEATURES", ["res2", "res3", "res4", "res5"]),
    *("MODEL.FPN.IN_FEATURES", ["res2", "res3", "res4", "res5"]),
    *("MODEL.FPN.OUT_CHANNELS", 16),
)


def build_stock_config(*files):
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    for file in files:
        cfg.merge_from_file(str(file))
    return cfg


@pytest.fixture
def dataset_name(synthetic_directory):
    register_dataset("stock_scenes", synthetic_directory / "test.jsonl")
    yield "stock_scenes"
    DatasetCatalog.remove("stock_scenes")
    MetadataCatalog.remove("stock_scenes")


def test_add_hdc_venice_config_changes_no_key_of_detectron2():
    cfg = build_stock_config()
    del cfg.MODEL["HDC"], cfg.MODEL["VENICE"]
    assert cfg == get_cfg()


def test_mapper_rejects_filtering_of_no_target_samples(dataset_name):
    cfg = build_stock_config()
    cfg.DATASETS.TRAIN = (dataset_name,)
    with pytest.raises(InputError, match=r"FILTER_EMPTY_ANNOTATIONS .* its 8 no-target samples"):
        ReferringMapper(cfg)


@pytest.mark.parametrize("is_filtering", [False, True])
def test_model_warns_about_filtering(tiny_overrides, is_filtering, caplog):
    HDC(
        load_config(
            "base.yaml", [*tiny_overrides, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", is_filtering]
        )
    )
    assert ("FILTER_EMPTY_ANNOTATIONS" in caplog.text) == is_filtering


@pytest.mark.parametrize("base_name", ["finetune.yaml", "grefcoco/hdc_swin_base.yaml"])
@pytest.mark.parametrize("load", [build_stock_config, load_config])
def test_user_config_builds_on_a_packaged_one(tmp_path, base_name, load):
    path = tmp_path / "user.yaml"
    path.write_text(f"_BASE_: hdc-venice://{base_name}\nSOLVER:\n  BASE_LR: 0.5\n")
    expected = load_config(base_name, ["SOLVER.BASE_LR", 0.5])
    actual = load(path)
    assert (actual.MODEL, actual.SOLVER) == (expected.MODEL, expected.SOLVER)


def test_path_manager_leaves_other_paths_alone():
    assert PathManager.get_local_path("starter_run/model.pth") == "starter_run/model.pth"


def test_checkpointer_loads_a_named_model(trained_run_directory, tiny_overrides, monkeypatch):
    path = trained_run_directory / "model_final.pth"
    monkeypatch.setitem(model_zoo.PACKAGED_FILES, "starter", path)
    overrides = ["MODEL.WEIGHTS", "starter", "MODEL.HDC.TEXT.ENCODER", "unused"]
    model = build_model(load_config("base.yaml", [*tiny_overrides, *overrides]))
    DetectionCheckpointer(model).load("starter")
    assert_close(model.state_dict(), read_weights(path))


def test_named_model_rejects_the_config_of_another_architecture():
    with pytest.raises(InputError, match="do not fit the config"):
        HDC(load_config("base.yaml", ["MODEL.WEIGHTS", "starter"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config_name", "expected_names"),
    [("finetune.yaml", ["circle", "square", "triangle"]), ("finetune_open.yaml", ["zebra"])],
)
def test_default_trainer_fine_tunes_a_named_model(
    dataset_name, synthetic_directory, tmp_path, config_name, expected_names
):
    cfg = build_stock_config(f"hdc-venice://{config_name}")
    cfg.MODEL.DEVICE = "cpu"
    cfg.DATASETS.TRAIN = (dataset_name,)
    cfg.SOLVER.IMS_PER_BATCH = 2
    cfg.SOLVER.MAX_ITER = 2
    cfg.SOLVER.WARMUP_ITERS = 0
    cfg.OUTPUT_DIR = str(tmp_path)
    trainer = runpy.run_path(str(ROOT / "examples/own_trainer.py"))["Trainer"](cfg)
    trainer.resume_or_load(resume=False)
    initial = load_model("starter").state_dict()
    state = trainer.model.state_dict()
    loaded_keys = [key for key, value in state.items() if value.shape == initial[key].shape]
    # The shapes of the remaining weights depend on the number of categories.
    assert len(loaded_keys) > len(state) - 10
    assert all(state[key].equal(initial[key]) for key in loaded_keys)
    trainer.train()
    assert not state["network.queries.project.weight"].equal(
        initial["network.queries.project.weight"]
    )
    save_model(trainer.model, tmp_path / "hdc.pth")
    prediction = Predictor(tmp_path / "hdc.pth")(synthetic_directory / "test/0.png", "zebra")
    assert list(prediction.counts) == expected_names


def test_open_model_is_rejected_without_training_data():
    with pytest.raises(InputError, match="load_model"):
        HDC(load_config("finetune_open.yaml"))


@pytest.mark.parametrize("has_fusion", [False, True])
def test_fpn_backbone_trains_and_predicts(
    tiny_overrides, synthetic_directory, cli, tmp_path, has_fusion
):
    overrides = [*drop_swin_overrides(tiny_overrides), *TINY_FPN, "MODEL.HDC.FUSION", has_fusion]
    overrides += ["MODEL.HDC.IN_FEATURES", ("p2", "p3", "p4", "p5"), "SOLVER.MAX_ITER", 1]
    result = cli("train", "--config-file", "base.yaml", *overrides, "OUTPUT_DIR", tmp_path)
    assert result.status == 0, result.err
    predictor = Predictor(tmp_path / "model_final.pth")
    assert type(predictor.model.network.backbone).__name__ == "FPN"
    assert predictor(synthetic_directory / "test/0.png", "red").logits.shape == (16, 16)


@pytest.mark.parametrize(
    ("backbone_overrides", "feature_names", "message"),
    [
        (TINY_FPN, ("res2", "res3", "res4", "res5"), r"outputs p2 \(stride 4\)"),
        (TINY_FPN, ("p3", "p4", "p5", "p6"), "at strides 4, 8, 16 and 32"),
        (TINY_FPN, ("p2", "p3", "p4", "p5", "p9"), "at strides 4, 8, 16 and 32"),
        ((), ("p2", "p3", "p4", "p5"), "with build_hdc_swin_backbone"),
    ],
)
def test_wrong_feature_names_are_rejected(
    tiny_overrides, backbone_overrides, feature_names, message
):
    overrides = [*tiny_overrides, *backbone_overrides, "MODEL.HDC.IN_FEATURES", feature_names]
    with pytest.raises(InputError, match=f"MODEL.HDC.IN_FEATURES .*{message}"):
        HDC(load_config("base.yaml", overrides))


def run_coco_evaluator(model, cfg, dataset_name, directory, **options):
    loader = build_detection_test_loader(cfg, dataset_name, mapper=ReferringMapper(cfg, False))
    evaluator = COCOEvaluator(dataset_name, output_dir=str(directory), **options)
    return inference_on_dataset(model, loader, evaluator)


def test_coco_evaluator_scores_hdc(trained_run_directory, dataset_name, tmp_path, nonempty_masks):
    model = load_model(trained_run_directory / "model_final.pth")
    results = run_coco_evaluator(model, model.cfg, dataset_name, tmp_path)
    assert 0 <= results["segm"]["AP"] <= 100
    assert "category_id" in (tmp_path / "coco_instances_results.json").read_text()


@pytest.mark.parametrize(("index_offset", "is_correct"), [(0, True), (1, False)])
def test_coco_evaluator_matches_each_expression_with_its_own_targets(
    dataset_name, tmp_path, index_offset, is_correct
):
    entries = DatasetCatalog.get(dataset_name)

    def predict_targets(inputs):
        (index,) = (i for i, entry in enumerate(entries) if entry["id"] == inputs[0]["id"])
        annotations = entries[index - index_offset]["annotations"]
        boxes = torch.tensor([x["bbox"] for x in annotations]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        classes = torch.tensor([x["category_id"] for x in annotations])
        fields = {"pred_boxes": Boxes(boxes), "pred_classes": classes}
        return [{"instances": Instances((128, 128), scores=torch.ones(len(boxes)), **fields)}]

    results = run_coco_evaluator(predict_targets, load_config(), dataset_name, tmp_path)
    assert (results["bbox"]["AP"] > 90) == is_correct


@pytest.mark.parametrize(
    ("model_category", "expected_class"), [("triangle", 2), ("circle", 0), ("dog", -1)]
)
@torch.no_grad()
def test_pred_classes_index_the_classes_of_the_dataset(
    tiny_overrides, dataset_name, nonempty_masks, model_category, expected_class
):
    cfg = load_config("base.yaml", [*tiny_overrides, "MODEL.HDC.CATEGORIES", (model_category,)])
    sample = ReferringMapper(cfg, is_train=False)(DatasetCatalog.get(dataset_name)[0])
    bare_sample = {"image": sample["image"], "expression": sample["expression"]}
    result, bare_result = HDC(cfg).eval()([sample, bare_sample])
    assert result["thing_classes"] == ["circle", "square", "triangle"]
    assert result["instances"].pred_classes.unique().tolist() == [expected_class]
    assert bare_result["thing_classes"] == [model_category]
    assert bare_result["instances"].pred_classes.unique().tolist() == [0]
