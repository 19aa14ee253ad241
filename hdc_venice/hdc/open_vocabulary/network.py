"""`OpenVocabularyNetwork`: the neural networks of `hdc-open`, and their outputs for one image.

The base model proposes objects, which it and the referring head score. The dense head segments any
name from its evidence, which is a stack of SigLIP 2 similarity maps. The selector chooses between
the two results.

Shapes: Q object proposals, K classes, P = G x G cells at stride 16, H x W pixels at stride 4.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from hdc_venice.devices import precision
from hdc_venice.hdc.encoders.text import TextFeatures
from hdc_venice.hdc.encoders.vision import EncoderBackbone
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.network import to_log_odds
from hdc_venice.hdc.object_network import ObjectImageFeatures
from hdc_venice.hdc.open_vocabulary.dense_head import DenseMaskHead, Guidance
from hdc_venice.hdc.open_vocabulary.evidence import (
    SMOOTHED_CHANNEL,
    CellFeatures,
    EvidenceExtractor,
)
from hdc_venice.hdc.open_vocabulary.referring.features import (
    ObjectFeatures,
    ObjectRegions,
    measure_objects,
    measure_words,
    pool_regions,
)
from hdc_venice.hdc.open_vocabulary.referring.head import ReferringHead, Words
from hdc_venice.hdc.open_vocabulary.selector import SourceSelector
from hdc_venice.hdc.open_vocabulary.siglip import VisionLanguageEncoder
from hdc_venice.hdc.open_vocabulary.text_cache import TextCache

# The weight of the referring head's logits, against the base model's log probabilities.
REFERRING_WEIGHT = 1.5

# Texts for SigLIP 2, each with its weight in the sum of their embeddings.
Prompt = tuple[tuple[str, float], ...]


class EncoderOutputs(NamedTuple):
    """The outputs of the two frozen image encoders for one image."""

    pixels: Tensor  # (3, 16 G, 16 G) uint8 RGB
    encoder_map: Tensor  # (G, G, D) from the backbone's encoder
    patches: Tensor  # (n * n, C) from SigLIP 2


class OpenImageFeatures(NamedTuple):
    objects: ObjectImageFeatures  # For a batch of one image.
    cells: CellFeatures
    guidance: Guidance
    referring_objects: ObjectFeatures
    regions: ObjectRegions


class ObjectScores(NamedTuple):
    """The outputs of the object network and of the referring head for one text."""

    scores: Tensor  # (Q) the log odds that each proposal is referred to
    is_selected: Tensor  # (Q) bool
    presence: Tensor  # () the log odds that a target exists
    category_logits: Tensor  # (K) the log odds that the text names each class
    referring_logits: Tensor  # (Q) from the `ReferringHead`

    @property
    def joint_logits(self) -> Tensor:
        """(Q) the logits, by both heads, that each proposal is the single target."""
        return F.logsigmoid(self.scores) + REFERRING_WEIGHT * self.referring_logits


class NameMask(NamedTuple):
    """The dense head's output for one prompt."""

    logits: Tensor  # (H, W)
    presence: Tensor  # () log odds
    quality: Tensor  # () the logit of the estimated IoU
    similarity: Tensor  # (P) the smoothed similarity map


class OpenVocabularyHeads(nn.Module):
    """The trained weights that `hdc-open` adds to its base model."""

    def __init__(
        self,
        evidence: EvidenceExtractor,
        dense: DenseMaskHead,
        referring: ReferringHead,
        selector: SourceSelector,
    ) -> None:
        super().__init__()
        self.evidence = evidence
        self.dense = dense
        self.referring = referring
        self.selector = selector


@dataclass(frozen=True)
class OpenVocabularyNetwork:
    """Runs the object network, SigLIP 2 and the dense head. It does not own these modules."""

    base: Model  # Has an `ObjectNetwork` on a plain ViT and a square input, as `starter` does.
    encoder: VisionLanguageEncoder
    heads: OpenVocabularyHeads
    text_cache: TextCache[TextFeatures]  # Caches the outputs of the base model's text encoder.

    def encode_image(self, outputs: EncoderOutputs) -> OpenImageFeatures:
        """Compute the float32 features that do not depend on the expression."""
        images = self.base.normalize_images(outputs.pixels[None])
        objects = self.base.network.encode_image(images, [outputs.encoder_map[None]])
        assert isinstance(objects, ObjectImageFeatures)
        with precision(images.device, torch.float32):
            objects = tree_map_only(Tensor, _upcast_tensor, objects)
            cells = self.heads.evidence.encode_image(outputs.patches, outputs.encoder_map)
            return OpenImageFeatures(
                objects=objects,
                cells=cells,
                guidance=self.heads.dense.encode_image(outputs.encoder_map, outputs.pixels),
                referring_objects=measure_objects(objects.proposals, cells),
                regions=pool_regions(objects.proposals, cells),
            )

    def score_objects(
        self, features: OpenImageFeatures, texts: Sequence[str]
    ) -> list[ObjectScores]:
        """Run the semantic decoder, and the selection, count and referring heads on `texts`."""
        rows = self.text_cache.get_values(texts, self._encode_texts)
        columns = [pad_sequence(list(x), batch_first=True) for x in zip(*rows, strict=True)]
        text = TextFeatures(*(column.to(self.base.device) for column in columns))
        output = self.base.network.decode(features.objects, text, None)
        assert output.objects
        selection = output.objects.selection
        presence = -to_log_odds(output.no_target_logits)
        image_indices = torch.zeros(len(texts), dtype=torch.int64, device=self.base.device)
        referring_logits = self.heads.referring(
            features.referring_objects, self.measure_texts(features, texts), image_indices
        )
        fields = (selection.scores, selection.is_selected, presence, selection.category_logits)
        return [ObjectScores(*row) for row in zip(*fields, referring_logits, strict=True)]

    def measure_texts(self, features: OpenImageFeatures, texts: Sequence[str]) -> list[Words]:
        """Return the referring head's input for each text, without its first and last token."""
        rows = self.text_cache.get_values(texts, self._encode_texts)
        words = [row.words[1:-1].to(self.base.device) for row in rows]
        padded_ids, _ = self.base.tokenizer(texts)
        token_ids = [ids[1 : len(x) + 1] for ids, x in zip(padded_ids, words, strict=True)]
        embeddings = self.heads.referring.embed_tokens(torch.cat(token_ids).to(self.base.device))
        evidence = measure_words(features.regions, embeddings).split([len(x) for x in words])
        return [Words(*row) for row in zip(words, evidence, strict=True)]

    def segment_prompts(
        self, features: OpenImageFeatures, prompts: Sequence[Prompt]
    ) -> list[NameMask]:
        # One batch is faster than a call for each prompt.
        self.encoder.embed_texts([text for prompt in prompts for text, _ in prompt])
        names = torch.stack([self._embed_prompt(prompt) for prompt in prompts])
        evidence = self.heads.evidence(features.cells, names)
        masks = self.heads.dense(features.guidance, evidence)
        fields = (masks.logits, masks.presence, masks.quality, evidence[:, SMOOTHED_CHANNEL])
        return [NameMask(*row) for row in zip(*fields, strict=True)]

    def _embed_prompt(self, prompt: Prompt) -> Tensor:
        embeddings = self.encoder.embed_texts([text for text, _ in prompt])
        weights = embeddings.new_tensor([weight for _, weight in prompt])
        return F.normalize(weights @ embeddings, dim=0)

    def _encode_texts(self, texts: list[str]) -> list[TextFeatures]:
        """Return each text's features, without the batch dimension and the padding."""
        token_ids, attention_mask = self.base.tokenizer(texts)
        device = self.base.device
        batch = self.base.network.text(token_ids.to(device), attention_mask.to(device), ())
        return [
            TextFeatures(words[is_token], sentence.clone(), is_token[is_token])
            for words, sentence, is_token in zip(*batch, strict=True)
        ]


def run_encoders(base: Model, encoder: VisionLanguageEncoder, pixels: Tensor) -> EncoderOutputs:
    """Run the frozen image encoders on a (3, H, W) uint8 RGB image."""
    backbone = base.network.backbone
    assert isinstance(backbone, EncoderBackbone)
    (encoder_map,) = backbone.encoder(base.normalize_images(pixels[None]))
    patches = encoder.embed_patches(pixels[None])
    return EncoderOutputs(pixels, encoder_map.squeeze(0).float(), patches.squeeze(0))


def _upcast_tensor(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
