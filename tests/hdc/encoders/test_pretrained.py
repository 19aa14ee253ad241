import pytest
import torch
from detectron2.modeling import build_backbone
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import SwinConfig, SwinForImageClassification, SwinModel

from hdc_venice import InputError
from hdc_venice.d2 import load_config
from hdc_venice.hdc.encoders.pretrained import (
    build_text_model,
    load_swin,
    read_text_config_and_tokenizer,
)
from hdc_venice.hdc.encoders.swin import Swin

TINY_SWIN_ARGUMENTS = {
    "embed_dim": 8,
    "depths": (2, 2, 2, 2),
    "num_heads": (1, 2, 2, 4),
    "window_size": 3,
    "drop_path": 0,
}


@torch.no_grad()
def assert_same_features(swin, name, image_size):
    reference = SwinModel.from_pretrained(name)
    images = torch.randn(2, 3, image_size, image_size)
    last_features = swin.eval()(images)["res5"].flatten(2).mT
    assert_close(
        reference.layernorm(last_features),
        reference(images).last_hidden_state,
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.fixture(scope="module")
def swin_directory(tmp_path_factory):
    torch.manual_seed(0)
    model = SwinForImageClassification(
        SwinConfig(
            image_size=128, embed_dim=8, depths=[2] * 4, num_heads=[1, 2, 2, 4], window_size=3
        )
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    directory = tmp_path_factory.mktemp("swin")
    model.save_pretrained(directory)
    return str(directory)


def test_load_swin_from_directory_matches_transformers(swin_directory):
    swin = Swin(**TINY_SWIN_ARGUMENTS)
    load_swin(swin, swin_directory)
    assert_same_features(swin, swin_directory, 128)


@torch.no_grad()
def test_pretrained_swin_gives_equal_features_for_bgr(swin_directory, tiny_overrides):
    swin = (
        "MODEL.HDC.SWIN.WEIGHTS",
        swin_directory,
        "MODEL.HDC.SWIN.DEPTHS",
        TINY_SWIN_ARGUMENTS["depths"],
    )
    settings = [
        *tiny_overrides,
        *swin,
        "MODEL.HDC.SWIN.HEADS",
        TINY_SWIN_ARGUMENTS["num_heads"],
        "INPUT.FORMAT",
    ]
    rgb, bgr = (
        build_backbone(load_config("base.yaml", [*settings, name])).eval()
        for name in ("RGB", "BGR")
    )
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert_close(bgr(images.flip(1)), rgb(images), atol=1e-3, rtol=1e-3)


def test_load_swin_from_original_file_matches_transformers(swin_directory, tmp_path):
    hub_state = {
        key.removeprefix("swin."): x
        for key, x in load_file(f"{swin_directory}/model.safetensors").items()
    }
    state = {"head.weight": torch.zeros(21841, 64), "norm.weight": torch.zeros(64)}
    original_to_hub_names = {
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.output.dense",
    }
    original_to_hub_names |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    for suffix in ("weight", "bias"):
        state[f"patch_embed.proj.{suffix}"] = hub_state[
            f"embeddings.patch_embeddings.projection.{suffix}"
        ]
        state[f"patch_embed.norm.{suffix}"] = hub_state[f"embeddings.norm.{suffix}"]
        for block in (f"layers.{stage}.blocks.{index}" for stage in range(4) for index in range(2)):
            state |= {
                f"{block}.{original_name}.{suffix}": hub_state[
                    f"encoder.{block}.{hub_name}.{suffix}"
                ]
                for original_name, hub_name in original_to_hub_names.items()
            }
            hub_attention = f"encoder.{block}.attention.self"
            state[f"{block}.attn.qkv.{suffix}"] = torch.cat(
                [hub_state[f"{hub_attention}.{x}.{suffix}"] for x in ("query", "key", "value")]
            )
            state[f"{block}.attn.relative_position_bias_table"] = hub_state[
                f"{hub_attention}.relative_position_bias_table"
            ]
            state[f"{block}.attn.relative_position_index"] = state[f"{block}.attn_mask"] = (
                torch.zeros(9, 9)
            )
    state |= {
        key.removeprefix("encoder."): x for key, x in hub_state.items() if "downsample" in key
    }
    path = tmp_path / "swin_22k.pth"
    torch.save({"model": state}, path)
    swin = Swin(**TINY_SWIN_ARGUMENTS)
    load_swin(swin, str(path))
    assert_same_features(swin, swin_directory, 128)


def test_load_swin_rejects_other_window_size(swin_directory):
    with pytest.raises(
        InputError, match=r"of another shape: stages\.0\.0\.attention\.position_bias"
    ):
        load_swin(Swin(**TINY_SWIN_ARGUMENTS | {"window_size": 4}), swin_directory)


def test_read_text_config_rejects_vision_model(swin_directory):
    with pytest.raises(InputError, match=swin_directory):
        read_text_config_and_tokenizer(swin_directory)


def test_read_text_config_rejects_missing_directory(tmp_path):
    with pytest.raises(InputError, match="missing"):
        read_text_config_and_tokenizer(str(tmp_path / "missing"))


@pytest.mark.slow
def test_hub_swin_loads_by_name():
    name = "microsoft/swin-tiny-patch4-window7-224"
    swin = Swin(
        embed_dim=96, depths=(2, 2, 6, 2), num_heads=(3, 6, 12, 24), window_size=7, drop_path=0
    )
    load_swin(swin, name)
    assert_same_features(swin, name, 448)


@pytest.mark.slow
def test_hub_text_encoder_loads_by_name():
    name = "google/bert_uncased_L-2_H-128_A-2"
    config_json, _ = read_text_config_and_tokenizer(name)
    assert build_text_model(config_json, name).config.hidden_size == 128
