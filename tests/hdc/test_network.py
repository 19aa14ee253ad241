"""HDC's network: its equations, gradients, numerical stability and optimizer groups."""

import pytest
import torch
from torch.testing import assert_close

from hdc_venice import InputError
from hdc_venice.config.loading import CONFIG_DIRECTORY
from hdc_venice.d2 import HDC, ReferringMapper, build_optimizer, load_config
from hdc_venice.data import load_dataset
from hdc_venice.hdc.decoders.aggregation import aggregate_masks
from hdc_venice.hdc.decoders.semantic_decoder import SemanticToMask
from hdc_venice.hdc.encoders.text import Queries
from tests.support import DEVICES, NO_DROPOUT

MODEL_CONFIGS = sorted(
    str(path.relative_to(CONFIG_DIRECTORY))
    for path in CONFIG_DIRECTORY.rglob("*.yaml")
    if path.parent.name != "venice"
    and path.stem not in ("swin_base", "starter", "finetune", "finetune_open")
)
RELEASED_CONFIG = "grefcoco/cohd_swin_tiny.yaml"  # The model that HDC's authors released as CoHD.


@pytest.fixture
def model_factory(tiny_overrides):
    def build_model(config="base.yaml", *overrides):
        torch.manual_seed(0)
        return HDC(load_config(config, [*tiny_overrides, "DATASETS.TRAIN", (), *overrides]))

    return build_model


@pytest.fixture
def mapped_samples(synthetic_directory):
    """Three samples on one image, and a fourth on another."""
    dataset = load_dataset(synthetic_directory / "test.jsonl")
    mapper = ReferringMapper(image_size=64)
    samples = mapper.map_image_records([dataset[index] for index in (0, 2, 4)])
    return samples + mapper.map_image_records([dataset[7]])


def find_invalid_gradients(model):
    """Return the names of the trainable parameters whose gradient is missing or not finite."""
    return [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
        and (parameter.grad is None or not parameter.grad.isfinite().all())
    ]


@pytest.mark.parametrize("config", MODEL_CONFIGS)
def test_training_step_uses_every_parameter(model_factory, mapped_samples, config):
    """`DistributedDataParallel` fails on an unused parameter."""
    model = model_factory(config)
    optimizer = build_optimizer(model.cfg, model)
    sum(model.train()(mapped_samples).values()).backward()
    assert find_invalid_gradients(model) == []
    parameter = model.get_parameter("network.queries.project.weight")
    initial_value = parameter.clone()
    optimizer.step()
    assert not torch.equal(parameter, initial_value)


def test_stm_computes_equations_1_to_4():
    """The semantic-to-mask module computes the HDC paper's bidirectional attention and its map."""
    torch.manual_seed(0)
    stm = SemanticToMask(8, 1, semantic=True, gathers=True)
    language = torch.randn(2, 3, 8)
    vision = torch.randn(2, 11, 8)
    expected_scores = stm.language_key(language) @ stm.vision_key(vision).mT / 8**0.5
    attended_vision = expected_scores.softmax(2) @ stm.vision_value(vision)
    attended_language = expected_scores.mT.softmax(2) @ stm.language_value(language)
    expected_map = attended_vision @ attended_language.mT
    queries = Queries(language, torch.zeros(2, 3), torch.ones(2, 3))
    scores = stm.compute_scores(queries, vision)
    assert_close(scores[:, 0], expected_scores)
    assert_close(stm.compute_attention_output(scores, vision)[:, 0], attended_vision)
    for dropout in (0.0, 0.5):
        assert_close(
            stm.compute_maps(queries, scores, attended_vision[:, None], dropout)[0], expected_map
        )


def test_aggregate_masks_weights_each_level():
    masks = [
        torch.full((1, 2, size, size), value) for size, value in ((2, 1.0), (4, 10.0), (8, 100.0))
    ]
    assert_close(aggregate_masks(masks, (0.1, 1.0, 0.2))[-1], torch.full((1, 2, 8, 8), 30.1))


@torch.no_grad()
def test_result_is_independent_of_the_rest_of_the_batch(model_factory, mapped_samples):
    model = model_factory().eval()
    samples = [
        mapped_samples[0] | {"expression": "the red circle"},
        mapped_samples[0] | {"expression": "red " * 60},
        mapped_samples[3],
        mapped_samples[0] | {"expression": "red " * 59 + "blue"},
    ]
    for sample, actual in zip(samples, model(samples, instances=False), strict=True):
        (expected,) = model([sample], instances=False)
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_result_depends_on_the_last_word_of_a_long_expression(model_factory, mapped_samples):
    samples = [mapped_samples[0] | {"expression": "red " * 59 + word} for word in ("red", "blue")]
    first, second = model_factory().eval()(samples, instances=False)
    assert not torch.allclose(first["logits"], second["logits"])


def test_model_rejects_more_tokens_than_the_encoder_supports(model_factory, mapped_samples):
    with pytest.raises(InputError, match="602 tokens"):
        model_factory().eval()([mapped_samples[0] | {"expression": "red " * 600}])


def test_tokenizer_truncates_the_end_and_reports_it(model_factory):
    tokenizer = model_factory("paper.yaml").tokenizer
    token_ids, attention_mask = tokenizer(["red " * 600, "red"])
    assert attention_mask.sum(1).tolist() == [20, 3]
    cls_id = 2
    red_id = token_ids[1, 1]
    assert token_ids[0].tolist() == [cls_id] + [red_id] * 19
    assert [tokenizer.loses_words("red " * word_count) for word_count in (19, 20)] == [False, True]


def test_existence_loss_trains_only_the_existence_head(model_factory, mapped_samples):
    """The existence head predicts whether an expression has any target."""
    model = model_factory()
    model(mapped_samples)["loss_existence"].backward()
    trained_modules = {
        name.rsplit(".", 2)[0]
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    assert trained_modules == {"network.counting.existence"}


def test_activation_recomputation_gives_the_same_gradients(model_factory, mapped_samples):
    def compute_gradients(recompute):
        model = model_factory("base.yaml", "MODEL.HDC.TRAIN.RECOMPUTE", recompute)
        sum(model(mapped_samples).values()).backward()
        return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    assert_close(compute_gradients(recompute=True), compute_gradients(recompute=False))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", ["base.yaml", RELEASED_CONFIG])
def test_half_precision_is_finite_on_edge_cases(
    model_factory, mapped_samples, config, dtype, device
):
    model = model_factory(config, *NO_DROPOUT).to(device)
    first, second, *_ = mapped_samples
    empty_mask = torch.zeros(64, 64, dtype=torch.bool)
    one_pixel_mask = empty_mask.clone()
    one_pixel_mask[5, 5] = True
    no_target_samples = [x | {"mask": empty_mask, "categories": []} for x in (first, second)]
    extreme_samples = [
        first | {"mask": one_pixel_mask, "expression": ""},
        second | {"mask": ~empty_mask, "image": torch.zeros_like(second["image"])},
    ]
    for samples in (no_target_samples, extreme_samples):
        with torch.autocast(device, dtype):
            losses = model(samples)
        assert_close(losses, model(samples), atol=0.02, rtol=0.05)
        model.zero_grad()
        sum(losses.values()).backward()
        assert find_invalid_gradients(model) == []


def test_optimizer_has_the_parameter_groups_of_the_released_model(model_factory):
    model = model_factory(RELEASED_CONFIG, "SOLVER.BASE_LR", 5e-5)
    settings_by_parameter = {
        parameter: (round(group["lr"] * 1e5), group["weight_decay"])
        for group in build_optimizer(model.cfg, model).param_groups
        for parameter in group["params"]
    }
    # The learning rate in units of 1e-5 and the weight decay, or None for a frozen parameter.
    expected = {
        "fusion.stages.0.mix.bias": (5, 0.05),
        "pixel_decoder.level_embed": (5, 0.05),
        "pixel_decoder.smooth_norm.weight": (5, 0),
        "decoder.level_embed": (5, 0),
        "fusion.norms.0.weight": (2, 0),
        "backbone.stages.0.0.attention.qkv.bias": (2, 0.05),
        "backbone.stages.0.0.attention.position_bias": (2, 0),
        "text.bert.encoder.layer.0.output.LayerNorm.weight": (2, 0.05),
        "text.bert.embeddings.word_embeddings.weight": None,
        "text.bert.pooler.dense.weight": None,
    }
    actual = {
        name: settings_by_parameter.get(model.network.get_parameter(name)) for name in expected
    }
    assert actual == expected


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_network_compiles_as_one_graph(model_factory, mapped_samples, training):
    model = model_factory(RELEASED_CONFIG, "MODEL.HDC.LAYERS", 1, *NO_DROPOUT).train(training)
    images = model.normalize_images(mapped_samples[0]["image"][None])
    token_ids, attention_mask = model.tokenizer(["the red circle"])
    backend = "aot_eager" if training else "eager"
    compiled_network = torch.compile(model.network, fullgraph=True, backend=backend)
    actual = compiled_network(images, token_ids, attention_mask)
    assert_close(actual, model.network(images, token_ids, attention_mask), atol=1e-4, rtol=1e-4)
