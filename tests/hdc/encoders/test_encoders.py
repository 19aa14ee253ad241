"""Encoders from transformers, loaded from a directory, trained and saved to one model file."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoTokenizer

from hdc_venice import InputError, Predictor
from hdc_venice.d2 import HDC, load_config, load_model, save_model
from tests.golden.golden_inputs import make_image
from tests.support import TRANSFORMERS, read_weights, train_model, write_text_encoder, write_vision


@pytest.mark.parametrize(
    ("vision", "text"),
    [("dinov2", "roberta"), ("vit", "distilbert"), ("convnext", "t5"), ("resnet", "mpnet")],
)
def test_encoder_pair_trains_and_predicts_from_model_file(
    vision, text, tiny_overrides, tiny_bert, tmp_path, monkeypatch
):
    encoders_directory = tmp_path / "encoders"
    vision_directory = write_vision(encoders_directory / "vision", vision)
    text_directory = write_text_encoder(encoders_directory / "text", text, tiny_bert)
    encoder_overrides = ["MODEL.HDC.VISION.ENCODER", str(vision_directory)]
    encoder_overrides += ["MODEL.HDC.TEXT.ENCODER", str(text_directory)]
    original_step = torch.optim.AdamW.step
    unused_parameters = []

    def record_unused_parameters(optimizer):
        for group in optimizer.param_groups:
            unused_parameters.extend(
                parameter for parameter in group["params"] if parameter.grad is None
            )
        original_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", record_unused_parameters)
    train_model(tmp_path, tiny_overrides, *TRANSFORMERS, *encoder_overrides, "SOLVER.MAX_ITER", 2)
    assert not unused_parameters  # Distributed training would wait for their gradients.
    initial_weights = HDC(
        load_config("base.yaml", [*tiny_overrides, *TRANSFORMERS, *encoder_overrides])
    ).state_dict()
    trained_weights = read_weights(tmp_path / "model_final.pth")
    changed_keys = [
        key
        for key in trained_weights
        if not torch.equal(initial_weights[key], trained_weights[key])
    ]
    for prefix in ("network.backbone.encoder.", "network.text."):
        assert any(key.startswith(prefix) for key in changed_keys)
    assert not any("running_" in key for key in changed_keys)
    shutil.rmtree(encoders_directory)
    predictor = Predictor(tmp_path / "model_final.pth", device="cpu")
    image = make_image(0, 50, 70)
    unpadded = predictor(image, "red")
    batched, _ = predictor(image, ["red", "the blue circle " * 5])
    np.testing.assert_allclose(unpadded.logits, batched.logits, atol=1e-4)


@torch.no_grad()
def test_vision_encoder_applies_its_own_normalization(tiny_overrides, tmp_path):
    encoder_directory = write_vision(tmp_path, "convnext")
    processor = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.2, 0.1]}
    (encoder_directory / "preprocessor_config.json").write_text(json.dumps(processor))
    cfg = load_config(
        "base.yaml",
        [*tiny_overrides, *TRANSFORMERS, "MODEL.HDC.VISION.ENCODER", str(encoder_directory)],
    )
    model = HDC(cfg).eval()
    pixels = torch.randint(256, (1, 3, 64, 64))
    mean, std = (torch.tensor(values)[:, None, None] for values in processor.values())
    expected = AutoModel.from_pretrained(encoder_directory)(
        (pixels / 255 - mean) / std
    ).last_hidden_state
    actual = model.network.backbone.encoder(model.normalize_images(pixels))[-1]
    assert_close(
        actual, torch.layer_norm(expected.movedim(1, 3), [16], eps=1e-6), atol=1e-3, rtol=1e-3
    )


def load_encoder_config(tiny_overrides, directory, *overrides):
    encoder = "MODEL.HDC.VISION.ENCODER", str(directory)
    return load_config("base.yaml", [*tiny_overrides, *TRANSFORMERS, *encoder, *overrides])


def capture_encoder_input(model, pixels):
    """Return the tensor that the transformers model receives for RGB `pixels`."""
    encoder = model.network.backbone.encoder
    inputs = []
    with encoder.model.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        encoder(model.normalize_images(pixels))
    return inputs[0]


@pytest.mark.parametrize("input_format", ["RGB", "BGR"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1.0, -1.0, -0.6]),
        ({"image_mean": [0.5, 0.4, 0.3], "image_std": 0.1}, [5.0, -4.0, -1.0]),
        ({"do_normalize": False}, [1.0, 0.0, 0.2]),
        ({"do_normalize": False, "do_rescale": False}, [255.0, 0.0, 51.0]),
    ],
)
def test_encoder_input_follows_processor_config(
    settings, expected, input_format, tiny_overrides, tmp_path
):
    processor = {"image_processor": {"image_processor_type": "SiglipImageProcessor"} | settings}
    (write_vision(tmp_path, "vit") / "processor_config.json").write_text(json.dumps(processor))
    model = HDC(load_encoder_config(tiny_overrides, tmp_path, "INPUT.FORMAT", input_format))
    pixels = torch.tensor([255, 0, 51]).view(1, 3, 1, 1).expand(1, 3, 64, 64)
    actual = capture_encoder_input(model, pixels)[0, :, 0, 0]
    assert_close(actual, torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("has_option", "expected_channel"), [(True, 0), (False, 2)])
def test_model_file_keeps_its_channel_order(has_option, expected_channel, tiny_overrides, tmp_path):
    cfg = load_encoder_config(tiny_overrides, write_vision(tmp_path, "vit"), "INPUT.FORMAT", "BGR")
    path = tmp_path / "model.pth"
    save_model(HDC(cfg), path)
    # Simulate a file without `reverses_channels`, whose encoder was trained on BGR pixels.
    if not has_option:
        checkpoint = torch.load(path)
        description = json.loads(checkpoint["vision_config"])
        del description["reverses_channels"]
        torch.save(checkpoint | {"vision_config": json.dumps(description)}, path)
    red = torch.tensor([255, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64)
    assert capture_encoder_input(load_model(path), red)[0, :, 0, 0].argmax() == expected_channel


@torch.no_grad()
def test_encoder_grid_excludes_yolos_detection_tokens(tiny_overrides, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("yolos", image_size=[64, 64], num_detection_tokens=3, **sizes)
    AutoModel.from_config(config).save_pretrained(tmp_path)
    encoder = HDC(load_encoder_config(tiny_overrides, tmp_path)).eval().network.backbone.encoder
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    tokens = encoder.model(images, output_hidden_states=True).hidden_states[-1]
    assert_close(encoder(images)[0].flatten(1, 2), torch.layer_norm(tokens[:, 1:17], [16]))


@torch.no_grad()
def test_text_encoder_ignores_padding_with_eager_attention(tiny_overrides):
    model = HDC(load_config("base.yaml", tiny_overrides)).eval()
    model.network.text.bert.set_attn_implementation("eager")
    unpadded = model.network.text(*model.tokenizer(["red"])).sentence
    padded = model.network.text(*model.tokenizer(["red"], pad_to_multiple_of=16)).sentence
    assert_close(unpadded, padded)


def rename_to_old_keys(state_dict):
    return {key.replace("LayerNorm.weight", "LayerNorm.gamma"): x for key, x in state_dict.items()}


def test_model_file_with_old_transformers_keys_loads(trained_run_directory, tmp_path):
    checkpoint = torch.load(trained_run_directory / "model_final.pth")
    expected = checkpoint["model"]
    checkpoint["model"] = rename_to_old_keys(expected)
    torch.save(checkpoint, tmp_path / "old.pth")
    assert_close(Predictor(tmp_path / "old.pth", device="cpu").model.state_dict(), expected)


def test_model_file_with_old_keys_and_missing_weight_is_rejected(trained_run_directory, tmp_path):
    checkpoint = torch.load(trained_run_directory / "model_final.pth")
    checkpoint["model"] = rename_to_old_keys(checkpoint["model"])
    del checkpoint["model"]["network.text.bert.pooler.dense.bias"]
    torch.save(checkpoint, tmp_path / "damaged.pth")
    with pytest.raises(InputError, match=r"missing: network\.text\.bert\.pooler"):
        Predictor(tmp_path / "damaged.pth")


def test_roberta_token_limit_excludes_position_offset(tiny_overrides, tiny_bert, tmp_path):
    encoder_directory = write_text_encoder(tmp_path, "roberta", tiny_bert)
    model = HDC(
        load_config(
            "base.yaml", [*tiny_overrides, "MODEL.HDC.TEXT.ENCODER", str(encoder_directory)]
        )
    )
    max_tokens = AutoConfig.from_pretrained(encoder_directory).max_position_embeddings - 2
    assert (
        model.network.text(*model.tokenizer(["red " * (max_tokens - 2)])).words.shape[1]
        == max_tokens
    )
    with pytest.raises(InputError, match=f"reads {max_tokens}"):
        model.tokenizer(["red " * (max_tokens - 1)])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["MODEL.HDC.VISION.ENCODER", "bert"], "is a bert model, but"),
        (["MODEL.HDC.VISION.HIDDEN_STATES", (3,)], "has 2 layers"),
        (["MODEL.HDC.TEXT.HIDDEN_STATES", (-3,)], "has 1 layers"),
        (["MODEL.BACKBONE.NAME", "build_hdc_swin_backbone"], "if, and only if"),
    ],
)
def test_build_rejects_unsuitable_encoder(overrides, cause, tiny_starter_overrides, tiny_bert):
    overrides = [str(tiny_bert) if item == "bert" else item for item in overrides]
    with pytest.raises(InputError, match=cause):
        HDC(load_config("starter.yaml", [*tiny_starter_overrides, *overrides]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vision", "text"),
    [
        ("microsoft/resnet-50", "FacebookAI/roberta-base"),
        (
            "google/vit-base-patch16-224",
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        ),
    ],
)
@torch.no_grad()
def test_hub_encoders_match_transformers_features(vision, text, tiny_overrides):
    encoder_overrides = "MODEL.HDC.VISION.ENCODER", vision, "MODEL.HDC.TEXT.ENCODER", text
    model = HDC(
        load_config("base.yaml", [*tiny_overrides, *TRANSFORMERS, *encoder_overrides])
    ).eval()
    expressions = ["der Hund", "the dog on the left of the cat"]
    tokens = AutoTokenizer.from_pretrained(text)(expressions[0], return_tensors="pt")
    expected = AutoModel.from_pretrained(text)(**tokens).last_hidden_state[0]
    actual = model.network.text(*model.tokenizer(expressions)).words[0, : len(expected)]
    assert torch.cosine_similarity(actual, expected - expected.mean(1, keepdim=True)).min() > 0.99
    image = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    assert model([{"image": image, "expression": expressions[0]}])[0]["logits"].isfinite().all()
