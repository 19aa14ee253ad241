"""The frozen SigLIP 2 towers, with memory-mapped weights.

Shapes: I images, T texts, and C channels of the joint embedding space.
"""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn
from transformers import SiglipTextConfig, SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.acceleration.linear import pack_linears
from hdc_venice.devices import precision
from hdc_venice.hdc.open_vocabulary.text_cache import TextCache
from hdc_venice.utils.errors import InputError
from hdc_venice.weights import read_tensors

CONFIG_FILENAME = "config.json"
# The equivalent tokenizer.json takes 20 times as long to load, and 10 times the memory.
TOKENIZER_FILENAME = "tokenizer.model"
WEIGHTS_FILENAME = "model.safetensors"
PATCH_GRID_SIZE = 16
PIXEL_HALF_RANGE = 127.5  # SigLIP 2's inputs are from -1 to 1.
TEXT_BATCH_SIZE = 16
MAX_CACHED_TEXTS = 16384  # 3 kB each


class _Transformer(nn.Module):
    def __init__(self, config: SiglipTextConfig | SiglipVisionConfig) -> None:
        super().__init__()
        config._attn_implementation = "sdpa"
        layers = [SiglipEncoderLayer(config) for _ in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, None)
        return tokens


class _ImageTower(nn.Module):
    """Maps each patch into the text embedding space.

    As in TextRegion (arXiv 2505.23769), each token passes through the value and output projections
    of the pooling head, without its attention and its MLP.
    """

    def __init__(self, config: SiglipVisionConfig) -> None:
        super().__init__()
        channels = config.hidden_size
        patch_size = config.patch_size
        self.input_size = PATCH_GRID_SIZE * patch_size
        self.patch_embedding = nn.Conv2d(3, channels, patch_size, patch_size)
        self.position_embedding = nn.Embedding((config.image_size // patch_size) ** 2, channels)
        self.encoder = _Transformer(config)
        self.post_layernorm = nn.LayerNorm(channels, config.layer_norm_eps)
        self.in_proj_weight = nn.Parameter(torch.empty(3 * channels, channels))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * channels))
        self.out_proj = nn.Linear(channels, channels)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = F.interpolate(pixels.float(), self.input_size, mode="bilinear", antialias=True)
        grid_size = math.isqrt(self.position_embedding.num_embeddings)
        positions = self.position_embedding.weight.T.unflatten(1, (grid_size, grid_size))
        positions = F.interpolate(positions[None], PATCH_GRID_SIZE, mode="bicubic")
        patches = self.patch_embedding(pixels / PIXEL_HALF_RANGE - 1) + positions
        tokens = self.post_layernorm(self.encoder(patches.flatten(2).mT.contiguous()))
        *_, value_weight = self.in_proj_weight.chunk(3)
        *_, value_bias = self.in_proj_bias.chunk(3)
        return self.out_proj(F.linear(tokens, value_weight, value_bias)).float()


class _TextTower(nn.Module):
    def __init__(self, config: SiglipTextConfig) -> None:
        super().__init__()
        self.position_embedding = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.encoder = _Transformer(config)
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.projection_size)

    def forward(self, token_embeddings: Tensor) -> Tensor:
        tokens = self.encoder(token_embeddings + self.position_embedding.weight)
        return F.normalize(self.head(self.final_layer_norm(tokens[:, -1])).float(), dim=1)


class VisionLanguageEncoder(nn.Module):
    """Embeds patches and texts in one space. Build it with `load_siglip`.

    Args:
        token_embeddings: (V, C). It is half of the checkpoint, so it is not a parameter: it stays
            memory-mapped on the CPU, and only the rows in use are read.
        locate_directory: returns the checkpoint's directory. A pickle holds only this function.
    """

    def __init__(
        self,
        vision_config: SiglipVisionConfig,
        text_config: SiglipTextConfig,
        tokenizer: SentencePieceProcessor,
        token_embeddings: Tensor,
        locate_directory: Callable[[], Path],
    ) -> None:
        super().__init__()
        self.vision_model = _ImageTower(vision_config)
        self.text_model = _TextTower(text_config)
        self.embedding_dim: int = text_config.projection_size
        self.max_tokens: int = text_config.max_position_embeddings
        self.text_cache: TextCache[Tensor] = TextCache(MAX_CACHED_TEXTS)
        self._tokenizer = tokenizer
        self._token_embeddings = token_embeddings
        self._locate_directory = locate_directory
        self._text_dtype = torch.float32

    def __reduce__(self) -> tuple[Any, ...]:
        return load_siglip, (self._locate_directory, self.device)

    @property
    def device(self) -> torch.device:
        return self.text_model.head.weight.device

    def prepare_for_inference(self, dtype: torch.dtype) -> None:
        """Pack a copy of the weights for `dtype`. In float32, it takes 340 MB for each tower."""
        self._text_dtype = dtype
        self.text_cache.clear()
        pack_linears(self, dtype, has_outliers=True)

    def tokenize_text(self, text: str) -> list[int]:
        """Return the token ids. SigLIP 2 was trained on lower case, which its tokenizer omits."""
        return self._tokenizer.encode(text.lower(), add_eos=True)

    def embed_patches(self, pixels: Tensor) -> Tensor:
        """(I, 3, H, W) RGB from 0 to 255 -> (I, PATCH_GRID_SIZE ** 2, C), not normalized."""
        return self.vision_model(pixels)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return (T, C) unit vectors. A cached text is not encoded again."""
        return torch.stack(self.text_cache.get_values(texts, self._encode_texts)).to(self.device)

    @torch.no_grad()
    def _encode_texts(self, texts: list[str]) -> list[Tensor]:
        # The tower pools its last position and has no attention mask, so the length is fixed.
        token_ids = torch.zeros(len(texts), self.max_tokens, dtype=torch.long)
        for row, text in zip(token_ids, texts, strict=True):
            ids = self.tokenize_text(text)[: self.max_tokens]
            row[: len(ids)] = torch.tensor(ids)
        with precision(self.device, self._text_dtype):
            batches = [
                self.text_model(self._token_embeddings[batch].to(self.device)).cpu()
                for batch in token_ids.split(TEXT_BATCH_SIZE)
            ]
        return [embedding.clone() for embedding in torch.cat(batches)]


def load_siglip(
    locate_directory: Callable[[], Path], device: torch.device | str = "cpu"
) -> VisionLanguageEncoder:
    """Memory-map the transformers checkpoint in the directory that `locate_directory` returns."""
    directory = locate_directory()
    state = {
        key.replace(".embeddings.", ".").replace(".head.attention.", "."): value
        for key, value in read_tensors(directory / WEIGHTS_FILENAME).items()
    }
    try:
        # Not `SiglipConfig`, whose validation warns about its own default token ids.
        config = json.loads((directory / CONFIG_FILENAME).read_bytes())
        vision_config = SiglipVisionConfig(**config["vision_config"])
        text_config = SiglipTextConfig(**config["text_config"])
        tokenizer = SentencePieceProcessor(model_file=str(directory / TOKENIZER_FILENAME))
    except Exception as error:  # transformers and sentencepiece share no narrower type.
        raise InputError(f"{directory}: the config or the tokenizer is damaged: {error}") from error
    token_embeddings = state["text_model.token_embedding.weight"]
    with torch.device("meta"):
        encoder = VisionLanguageEncoder(
            vision_config, text_config, tokenizer, token_embeddings, locate_directory
        )
    encoder.load_state_dict({key: state[key] for key in encoder.state_dict()}, assign=True)
    install_fast_layers(encoder)
    return encoder.requires_grad_(False).to(device).eval()
