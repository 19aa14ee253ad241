"""Fitting the whitening and the prototypes of an `EvidenceExtractor`, in closed form.

A prototype is the mean whitened feature of one training name's masks.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.hdc.open_vocabulary.dense_head import pool_to_cells
from hdc_venice.hdc.open_vocabulary.evidence import EvidenceExtractor, concatenate_features
from hdc_venice.hdc.open_vocabulary.training.features import (
    EncoderOutputCache,
    RecordsByImage,
    get_name,
)
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.progress import show_progress

MAX_PROTOTYPE_DIM = 512
MIN_IMAGES_PER_PROTOTYPE = 3
WHITENING_CELLS_PER_IMAGE = 24


class FittedPrototypes(NamedTuple):
    extractor: EvidenceExtractor
    names: list[str]  # The name of each of the M prototypes.
    # For each image, its (prototype_dim) term in the sum of each prototype, by prototype index.
    contributions: dict[str, dict[int, Tensor]]

    def find_prototypes(self, names: list[str]) -> Tensor:
        """Return (T, M) bool: whether each prototype is that of each of `names`."""
        return torch.tensor([[name == other for other in self.names] for name in names])


@torch.no_grad()
def collect_mask_features(
    cache: EncoderOutputCache, records_by_image: RecordsByImage
) -> tuple[dict[str, dict[str, Tensor]], Tensor]:
    """Return the mean feature of each mask, by sorted name and by image, and (N, C + D) cells.

    The cells are a random sample. Names with fewer than `MIN_IMAGES_PER_PROTOTYPE` are left out.
    """
    generator = torch.Generator().manual_seed(0)
    cell_samples = []
    means_by_name: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for image, records in show_progress(records_by_image.items(), "Fitting prototypes"):
        outputs = cache.get_outputs(image)
        features = concatenate_features(outputs.patches, outputs.encoder_map)
        indices = torch.randperm(len(features), generator=generator)
        cell_samples.append(features[indices[:WHITENING_CELLS_PER_IMAGE]])
        cell_weights = F.normalize(pool_to_cells(cache.draw_targets(records)).square(), p=1)
        for record, mean in zip(records, cell_weights @ features, strict=True):
            if record.targets:
                means_by_name[get_name(record)][image] = mean
    names = sorted(
        x for x, means in means_by_name.items() if len(means) >= MIN_IMAGES_PER_PROTOTYPE
    )
    if not names:
        raise InputError(f"no name has a target in at least {MIN_IMAGES_PER_PROTOTYPE} images")
    return {name: means_by_name[name] for name in names}, torch.cat(cell_samples)


@torch.no_grad()
def fit_prototypes(cache: EncoderOutputCache, records_by_image: RecordsByImage) -> FittedPrototypes:
    means_by_name, cells = collect_mask_features(cache, records_by_image)
    names = list(means_by_name)
    prototype_dim = min(MAX_PROTOTYPE_DIM, cells.shape[1] // 2)
    extractor = EvidenceExtractor(
        embedding_dim=cache.encoder.embedding_dim,
        encoder_channels=cells.shape[1] - cache.encoder.embedding_dim,
        prototype_dim=prototype_dim,
        num_prototypes=len(names),
    )
    eigenvalues, eigenvectors = torch.linalg.eigh(cells.T.cov())
    variances = eigenvalues[-prototype_dim:]
    extractor.feature_mean.copy_(cells.mean(0))
    # Adding the smallest retained variance limits the gain of noisy directions.
    scales = (variances + variances.min()).rsqrt()
    extractor.whitening.copy_(eigenvectors[:, -prototype_dim:] * scales)
    extractor.prototype_names.copy_(cache.encoder.embed_texts(names))
    contributions: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for index, name in enumerate(names):
        means = extractor.whiten_features(torch.stack(list(means_by_name[name].values())))
        extractor.prototypes[index] = means.sum(0)
        for image, mean in zip(means_by_name[name], means, strict=True):
            contributions[image][index] = mean
    return FittedPrototypes(extractor, names, contributions)
