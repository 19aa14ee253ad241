"""The file of an open-vocabulary model: its heads, and references to its base and its encoder."""

import functools
import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdc_venice import hub
from hdc_venice.hdc.checkpoint.model_file import OPEN_MODEL_FORMAT, locate_model
from hdc_venice.hdc.checkpoint.model_zoo import SIGLIP_FILE, SIGLIP_SIZE, HubFile
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.open_vocabulary import siglip
from hdc_venice.hdc.open_vocabulary.dense_head import DenseMaskHead
from hdc_venice.hdc.open_vocabulary.evidence import EvidenceExtractor
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.open_vocabulary.network import OpenVocabularyHeads
from hdc_venice.hdc.open_vocabulary.referring.head import ReferringHead
from hdc_venice.hdc.open_vocabulary.selector import SourceSelector
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath
from hdc_venice.weights import load_strictly, read_stored, read_tensors, write_stored

logger = logging.getLogger(__name__)


class OpenVocabularyModelFile(NamedTuple):
    """The content of the file. The field names are its keys."""

    model: dict[str, Tensor]  # The state dict of `OpenVocabularyHeads`.
    base: str  # The name or the file of the frozen base model.
    encoder: list[str]  # The fields of SigLIP 2's `HubFile`.
    trained_images: Tensor  # The file hashes of the heads' training images.

    @classmethod
    def read_if_open_vocabulary(cls, source: StrPath) -> "OpenVocabularyModelFile | None":
        """Read a named model or a file. Return None if it is another kind of model."""
        path = locate_model(source)
        if read_tensors(path).get("format") != OPEN_MODEL_FORMAT:
            return None
        content = read_stored(path, OPEN_MODEL_FORMAT, cls._fields)
        return cls(*(content[field] for field in cls._fields))

    def write(self, path: StrPath) -> None:
        write_stored(path, OPEN_MODEL_FORMAT, self._asdict())

    def build_model[AnyModel: OpenVocabularyModel](
        self, model_class: type[AnyModel], base: Model
    ) -> AnyModel:
        """Extend `base`, which is the loaded model `self.base`. SigLIP 2 may be downloaded."""
        encoder = load_encoder(HubFile(*self.encoder))
        model = model_class(base=base, encoder=encoder, heads=self._load_heads())
        image_keys = np.union1d(base.metadata.trained_images, self.trained_images)
        model.metadata = base.metadata._replace(trained_images=torch.from_numpy(image_keys))
        return model

    def _load_heads(self) -> OpenVocabularyHeads:
        num_prototypes, embedding_dim = self._get_shape("evidence.prototype_names")
        feature_dim, prototype_dim = self._get_shape("evidence.whitening")
        encoder_channels = feature_dim - embedding_dim
        with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's generator.
            heads = OpenVocabularyHeads(
                EvidenceExtractor(
                    embedding_dim=embedding_dim,
                    encoder_channels=encoder_channels,
                    prototype_dim=prototype_dim,
                    num_prototypes=num_prototypes,
                ),
                DenseMaskHead(encoder_channels=encoder_channels),
                ReferringHead(
                    appearance_dim=self._get_shape("referring.appearance.weight")[1],
                    word_dim=self._get_shape("referring.word.weight")[1],
                    vocabulary_shape=self._get_shape("referring.token_embeddings"),
                ),
                SourceSelector(),
            )
        with prefix_errors(f"the {OPEN_MODEL_FORMAT} file"):
            load_strictly(heads, self.model)
        return heads

    def _get_shape(self, key: str) -> torch.Size:
        if key not in self.model:
            raise InputError(f"the {OPEN_MODEL_FORMAT} file lacks the weight {key}")
        return self.model[key].shape


def load_encoder(hub_file: HubFile) -> siglip.VisionLanguageEncoder:
    """Load SigLIP 2 from the hub's cache. Its files are downloaded on first use."""
    is_cached = hub.is_cached(hub_file.repository, siglip.WEIGHTS_FILENAME, hub_file.revision)
    if hub_file == SIGLIP_FILE and not is_cached:
        logger.warning(
            f"Downloading {hub_file.repository} ({SIGLIP_SIZE}) to "
            f"{hub.get_hub_cache_directory()}. This happens only once."
        )
    filenames = (siglip.CONFIG_FILENAME, siglip.TOKENIZER_FILENAME)
    return siglip.load_siglip(functools.partial(hub_file.download_directory, filenames))
