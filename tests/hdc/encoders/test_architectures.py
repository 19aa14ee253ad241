"""An encoder of any architecture either works from training to prediction, or is rejected.

A tower is the text or the vision encoder of a parent model that has both, such as CLIP.
"""

import shutil

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

from hdc_venice import InputError, Predictor
from hdc_venice.d2 import HDC, build_optimizer, load_config
from tests.golden.golden_inputs import make_image
from tests.support import TRANSFORMERS, read_weights, train_model

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SETTINGS = SIZES | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
VISION_SETTINGS = SIZES | {"image_size": 32, "patch_size": 16}
# The paths of the text tower and the vision tower, by the class that holds both.
TOWER_PATHS = {
    "CLIPModel": ("text_model", "vision_model"),
    "SiglipModel": ("text_model", "vision_model"),
    "Siglip2Model": ("text_model", "vision_model"),
    "BlipForConditionalGeneration": ("text_decoder.bert", "vision_model"),
    "BlipForImageTextRetrieval": ("text_encoder", "vision_model"),
    "Owlv2ForObjectDetection": ("owlv2.text_model", "owlv2.vision_model"),
}


@pytest.fixture
def save_encoder(tiny_bert, tmp_path):
    """Save a model with a tokenizer, and return its directory."""

    def save_with_tokenizer(model):
        directory = tmp_path / "encoder"
        backend = AutoTokenizer.from_pretrained(tiny_bert).backend_tokenizer
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
        model.save_pretrained(directory)
        return str(directory)

    return save_with_tokenizer


def build_encoder(class_name, **settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    if class_name in TOWER_PATHS:
        vision_settings = VISION_SETTINGS | {"initializer_range": 0.02}
        settings = {"text_config": dict(TEXT_SETTINGS), "vision_config": vision_settings}
    return model_class(model_class.config_class(**settings)).eval()


def select_both_towers(directory):
    return *TRANSFORMERS, "MODEL.HDC.TEXT.ENCODER", directory, "MODEL.HDC.VISION.ENCODER", directory


def build_hdc(tiny_overrides, *overrides):
    return HDC(load_config("base.yaml", [*tiny_overrides, "DATASETS.TRAIN", (), *overrides])).eval()


def normalize_tokens(tokens):
    return torch.layer_norm(tokens, tokens.shape[2:])


@pytest.mark.parametrize("class_name", TOWER_PATHS)
@torch.no_grad()
def test_towers_give_the_features_of_their_parent(class_name, save_encoder, tiny_overrides):
    parent = build_encoder(class_name)
    model = build_hdc(tiny_overrides, *select_both_towers(save_encoder(parent)))
    text_tower, vision_tower = map(parent.get_submodule, TOWER_PATHS[class_name])

    token_ids, _ = model.tokenizer(["the red circle"])
    words = model.network.text(*model.tokenizer(["the red circle"], pad_to_multiple_of=8)).words
    expected_words = normalize_tokens(text_tower(input_ids=token_ids).last_hidden_state)
    assert_close(words[:, : token_ids.shape[1]], expected_words, atol=1e-4, rtol=1e-4)

    images = torch.randn(2, 3, 64, 64)
    if class_name == "Siglip2Model":
        patches = torch.stack([convert_image_to_patches(image, 16) for image in images])
        output = vision_tower(patches, torch.ones(2, 16), torch.tensor(2 * [[4, 4]]))
    else:
        output = vision_tower(images, interpolate_pos_encoding=True)
    (feature_map,) = model.network.backbone.encoder(images)
    # An untrained final norm, which only some towers apply, has no effect after another norm.
    expected_patches = normalize_tokens(output.last_hidden_state[:, -16:])
    assert_close(feature_map.flatten(1, 2), expected_patches, atol=1e-2, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("class_name", TOWER_PATHS)
def test_towers_train_and_predict_from_the_model_file(
    class_name, save_encoder, tiny_overrides, tmp_path
):
    directory = save_encoder(build_encoder(class_name))
    overrides = *select_both_towers(directory), "MODEL.HDC.TEXT.MAX_TOKENS", 16
    train_model(tmp_path, tiny_overrides, *overrides, "SOLVER.MAX_ITER", 2)
    initial_weights = build_hdc(tiny_overrides, *overrides).state_dict()
    trained_weights = read_weights(tmp_path / "model_final.pth")
    for prefix in ("network.backbone.encoder.", "network.text."):
        keys = [key for key in trained_weights if key.startswith(prefix)]
        assert not all(torch.equal(initial_weights[key], trained_weights[key]) for key in keys)
    shutil.rmtree(directory)
    predictor = Predictor(tmp_path / "model_final.pth", device="cpu")
    assert_close(predictor.model.state_dict(), trained_weights)
    assert np.isfinite(predictor(make_image(0, 50, 70), "red").logits).all()


@pytest.mark.parametrize(
    "class_name", ["SiglipTextModel", "Owlv2TextModel", "GPT2Model", "LayoutLMModel"]
)
@torch.no_grad()
def test_text_encoder_gives_the_features_of_transformers(class_name, save_encoder, tiny_overrides):
    reference = build_encoder(class_name, **TEXT_SETTINGS)
    model = build_hdc(tiny_overrides, "MODEL.HDC.TEXT.ENCODER", save_encoder(reference))
    tokens = model.tokenizer(["the red circle"])
    expected = normalize_tokens(reference(tokens[0]).last_hidden_state)
    assert_close(model.network.text(*tokens).words, expected, atol=1e-4, rtol=1e-4)


def test_word_rate_applies_to_embeddings_of_any_name(save_encoder, tiny_overrides):
    directory = save_encoder(build_encoder("GPT2Model", **TEXT_SETTINGS))
    overrides = "MODEL.HDC.TEXT.ENCODER", directory, "MODEL.HDC.TRAIN.WORD_RATE", 7
    model = build_hdc(tiny_overrides, *overrides)
    groups = build_optimizer(model.cfg, model).param_groups
    lr_by_parameter = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert lr_by_parameter[model.network.text.bert.wte.weight] == 7 * model.cfg.SOLVER.BASE_LR


@torch.no_grad()
def test_bert_without_pooler_works_with_hidden_states(save_encoder, tiny_overrides):
    reference = build_encoder("BertForMaskedLM", **TEXT_SETTINGS)
    overrides = "MODEL.HDC.TEXT.ENCODER", save_encoder(reference)
    model = build_hdc(tiny_overrides, *overrides, "MODEL.HDC.TEXT.HIDDEN_STATES", "[-1]")
    token_ids, attention_mask = model.tokenizer(["red"])
    expected = normalize_tokens(reference.bert(token_ids).last_hidden_state).mean(1)
    assert_close(model.network.text(token_ids, attention_mask).sentence, expected)


def test_bert_without_pooler_is_rejected_if_the_pooler_is_read(save_encoder, tiny_overrides):
    directory = save_encoder(build_encoder("BertForMaskedLM", **TEXT_SETTINGS))
    with pytest.raises(InputError, match=rf"{directory}.*pooler.*TEXT\.HIDDEN_STATES"):
        build_hdc(tiny_overrides, "MODEL.HDC.TEXT.ENCODER", directory)


def test_text_encoder_that_reads_padding_is_reported(save_encoder, tiny_overrides, caplog):
    directory = save_encoder(build_encoder("FNetModel", **TEXT_SETTINGS))
    build_hdc(tiny_overrides, "MODEL.HDC.TEXT.ENCODER", directory)
    assert "reads padding" in caplog.text


@pytest.mark.parametrize(
    ("modality", "model_type", "settings"),
    [
        ("TEXT", "vit", VISION_SETTINGS),
        ("TEXT", "opt", TEXT_SETTINGS | {"word_embed_proj_dim": 8}),
        ("VISION", "vit_mae", VISION_SETTINGS),
        ("VISION", "vitdet", VISION_SETTINGS),
        ("VISION", "videomae", VISION_SETTINGS),
        ("VISION", "resnet", {"hidden_sizes": [8] * 3, "depths": [1] * 3, "embedding_size": 8}),
    ],
)
def test_unsupported_encoder_is_rejected_with_examples(
    modality, model_type, settings, save_encoder, tiny_overrides
):
    directory = save_encoder(AutoModel.from_config(AutoConfig.for_model(model_type, **settings)))
    backbone = TRANSFORMERS if modality == "VISION" else ()
    with pytest.raises(InputError, match=rf"{directory}: .*{modality}\.ENCODER must .* CLIP"):
        build_hdc(tiny_overrides, *backbone, f"MODEL.HDC.{modality}.ENCODER", directory)
