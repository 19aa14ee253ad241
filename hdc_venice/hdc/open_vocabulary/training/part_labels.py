"""Model-labelled masks of the parts of annotated objects.

SigLIP 2 gives each cell of an object's crop a noisy distribution over the regions of its scheme. A
ridge regression from DINOv2's features, over all objects of the scheme, removes most of the noise.

An owner is an annotated object whose parts are labelled. Its scheme lists the regions, such as head
and leg, into which objects of its category are divided.

Shapes: N cells that objects cover, R regions, and D channels of the backbone's encoder.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.data import Record, Target, masks
from hdc_venice.hdc.open_vocabulary import lexicon
from hdc_venice.hdc.open_vocabulary.evidence import resize_patches
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache, get_name
from hdc_venice.hdc.open_vocabulary.training.part_owners import (
    PART_SCHEMES,
    SCHEME_BY_CATEGORY,
    PartOwner,
    PartScheme,
)
from hdc_venice.ops.components import connected_components
from hdc_venice.utils.progress import show_progress

HELD_OUT_PARTS = ("beak", "headlight", "paw")  # These parts are labelled, but left out of training.
# A cell belongs to an object if the object covers more than this fraction of it.
MIN_CELL_COVERAGE = 0.4
OBJECT_CENTERING = 0.5  # The fraction of an object's mean feature that is subtracted.
RIDGE_PENALTY = 3.0  # Relative to the mean eigenvalue of the features' scatter matrix.
NUM_DENOISING_ROUNDS = 3
NUM_BALANCING_STEPS = 20
LOGIT_STD = 3.0  # Each region's scores are scaled to this standard deviation before the softmax.
MIN_PEAK_PROBABILITY = 0.8  # A component of a part must reach this.
MIN_RELATIVE_AREA = 0.2  # A component below this fraction of the part's largest one is dropped.
MIN_PART_FRACTION = 0.003  # A part below this fraction of the image's area gives no record.
MAX_ABSENT_PROBABILITY = 0.1  # A part that stays below this is absent.


class _OwnerCells(NamedTuple):
    is_covered: Tensor  # (P) bool, with N times True
    features: Tensor  # (N, D)
    similarities: Tensor  # (N, R)


@torch.no_grad()
def label_parts(
    cache: EncoderOutputCache,
    owners: Sequence[PartOwner],
    crop_directory: Path,
    *,
    on_crops: bool = True,
) -> list[Record]:
    """Return "the NAME" records of present and absent parts, including `HELD_OUT_PARTS`.

    Args:
        on_crops: whether the records are about the owners' crops, or about their whole images.
    """
    rng = random.Random(0)
    records: list[Record] = []
    for scheme in show_progress(PART_SCHEMES, "Labelling parts"):
        scheme_owners = [owner for owner in owners if owner.category in scheme.categories]
        for owner, probabilities in _predict_regions(cache, scheme, scheme_owners, crop_directory):
            image = owner.write_crop(crop_directory) if on_crops else owner.image
            for name, image_mask in draw_parts(owner, probabilities, rng).items():
                mask = owner.crop_mask(image_mask) if on_crops else image_mask
                targets = (Target(masks.encode(mask), owner.category),) if mask.any() else ()
                if not targets or mask.mean() >= MIN_PART_FRACTION:
                    records.append(Record(len(records), image, f"the {name}", targets, mask.shape))
    return records


def select_training_parts(records: Iterable[Record]) -> list[Record]:
    """Leave out `HELD_OUT_PARTS`, and names that are not parts for the parser, such as "hair"."""
    names = lexicon.PART_NOUNS.difference(HELD_OUT_PARTS)
    return [record for record in records if get_name(record) in names]


def denoise_regions(features: Tensor, similarities: Tensor, area_fractions: Tensor) -> Tensor:
    """(N, D), (N, R) and (R) -> (N, R) probabilities, whose means follow `area_fractions`."""
    features = F.normalize(features - features.mean(0), dim=1)
    scatter = features.T @ features
    scatter += RIDGE_PENALTY * scatter.diagonal().mean() * torch.eye(len(scatter))
    probabilities = _balance_regions(similarities, area_fractions)
    for _ in range(NUM_DENOISING_ROUNDS):
        weights = torch.linalg.solve(scatter, features.T @ probabilities)
        probabilities = _balance_regions(features @ weights, area_fractions)
    return probabilities


def draw_parts(
    owner: PartOwner, probabilities: Tensor, rng: random.Random
) -> dict[str, np.ndarray]:
    """Return the (H, W) bool mask of each name. It is empty for an absent name.

    Args:
        probabilities: (R, G, G) over the owner's crop, and 0 in the cells outside the owner.
    """
    scheme = SCHEME_BY_CATEGORY[owner.category]
    owner_mask = torch.from_numpy(owner.crop_mask(owner.mask).copy())
    resized = F.interpolate(probabilities[None], owner_mask.shape, mode="bilinear").squeeze(0)
    resized = F.normalize(resized, p=1, dim=0) * owner_mask
    region_maps = dict(zip(scheme.area_fractions, resized, strict=True))
    masks_by_name = {}
    foreign_parts = {part for other in PART_SCHEMES for part in other.regions_by_part}
    foreign_parts -= {*scheme.area_fractions, *scheme.unions}
    # An unlabelled "ear" may be visible on a person, but not on a vehicle, and "wheel" conversely.
    is_animate = "leg" in scheme.area_fractions
    absent_parts = sorted(x for x in foreign_parts if _is_anatomical(x) != is_animate)
    for part, regions in scheme.regions_by_part.items():
        part_map = torch.stack([region_maps[region] for region in regions]).sum(0)
        mask = np.zeros_like(owner.mask)
        owner.crop_mask(mask)[:] = _keep_confident_components(part_map).numpy()
        if mask.any() or part_map.max() < MAX_ABSENT_PROBABILITY:
            masks_by_name[part] = mask
    return masks_by_name | {rng.choice(absent_parts): np.zeros_like(owner.mask)}


def _is_anatomical(part: str) -> bool:
    return any("leg" in x.area_fractions and part in x.regions_by_part for x in PART_SCHEMES)


def _predict_regions(
    cache: EncoderOutputCache, scheme: PartScheme, owners: list[PartOwner], crop_directory: Path
) -> Iterator[tuple[PartOwner, Tensor]]:
    """Yield each owner with the (R, G, G) probabilities of its crop's cells."""
    if not owners:
        return
    cells = [_encode_owner(cache, scheme, owner, crop_directory) for owner in owners]
    probabilities = denoise_regions(
        torch.cat([x.features for x in cells]),
        torch.cat([x.similarities for x in cells]),
        torch.tensor(list(scheme.area_fractions.values())),
    )
    by_owner = probabilities.split([len(x.features) for x in cells])
    for owner, owner_cells, values in zip(owners, cells, by_owner, strict=True):
        grid = values.new_zeros(len(owner_cells.is_covered), len(scheme.area_fractions))
        grid[owner_cells.is_covered] = values
        yield owner, grid.T.unflatten(1, (math.isqrt(len(grid)), -1))


def _encode_owner(
    cache: EncoderOutputCache, scheme: PartScheme, owner: PartOwner, crop_directory: Path
) -> _OwnerCells:
    outputs = cache.get_outputs(owner.write_crop(crop_directory))
    grid_size = len(outputs.encoder_map)
    mask = torch.from_numpy(owner.crop_mask(owner.mask).copy())
    is_covered = F.adaptive_avg_pool2d(mask[None].float(), grid_size).flatten() > MIN_CELL_COVERAGE
    regions = list(scheme.area_fractions)
    texts = cache.encoder.embed_texts([f"{owner.category} {region}" for region in regions])
    texts = texts + cache.encoder.embed_texts(regions)
    patches = F.normalize(resize_patches(outputs.patches, grid_size)[is_covered], dim=1)
    similarities = patches @ F.normalize(texts - texts.mean(0), dim=1).T
    features = outputs.encoder_map.flatten(0, 1)[is_covered]
    return _OwnerCells(
        is_covered=is_covered,
        features=features - OBJECT_CENTERING * features.mean(0),
        similarities=similarities - similarities.mean(0),
    )


def _balance_regions(scores: Tensor, area_fractions: Tensor) -> Tensor:
    """(N, R) -> (N, R): a softmax, with Sinkhorn's offset for each region."""
    logits = LOGIT_STD * scores / scores.std(0)
    for _ in range(NUM_BALANCING_STEPS):
        logits = logits - (logits.softmax(1).mean(0) / area_fractions).log()
    return logits.softmax(1)


def _keep_confident_components(probabilities: Tensor) -> Tensor:
    """(H, W) -> (H, W) bool."""
    (labels,) = connected_components(probabilities[None] > 0.5)
    areas = labels.flatten().bincount()
    areas[0] = 0
    is_confident = labels[probabilities > MIN_PEAK_PROBABILITY].bincount(minlength=len(areas)) > 0
    return (is_confident & (areas > MIN_RELATIVE_AREA * areas.max()))[labels]
