"""Caching a host's candidates for the records of a dataset.

The host is the model whose candidate masks the Venice re-ranker chooses among.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hdc_venice.data import Dataset, Record, load_dataset, masks
from hdc_venice.data.grouping.groups import group_records
from hdc_venice.data.record import Label, Shape, Size, ValidationReport
from hdc_venice.data.survey import validate_dataset
from hdc_venice.metrics import RlePrediction, Scorer
from hdc_venice.metrics.summary import compute_ious
from hdc_venice.utils.files import StrPath
from hdc_venice.utils.hashing import hash_chunks, hash_file
from hdc_venice.venice.candidates import Candidates, resize_and_binarize
from hdc_venice.venice.fitting.cache import build_cache
from hdc_venice.venice.fitting.host_check import HostFunction, hash_host_code, require_same_outputs
from hdc_venice.venice.fitting.image_paths import write_image_paths
from hdc_venice.venice.samples import Samples, label

MAX_GT_MASK_SIZE = 1024  # A larger height or width is reduced to this, which barely changes an IoU.


def build_sample_producer(
    generate_candidates: Callable[[Sequence[range]], Iterable[Candidates]],
    records: Sequence[Record] | Dataset,
    get_scorer: Callable[[int], Scorer],
    image_keys: np.ndarray,
    batch_size: int,
) -> Callable[[range], Iterator[Samples]]:
    """Build the `produce_samples` argument of `build_cache`.

    Args:
        generate_candidates: yields the host's candidates for each batch of record indices.
        get_scorer: returns the scorer for a record index.
        image_keys: for each record, the int64 key by which it is held out.
    """

    def produce_samples(indices: range) -> Iterator[Samples]:
        chunks = itertools.batched(indices, batch_size)
        batches = [range(chunk[0], chunk[-1] + 1) for chunk in chunks]
        for batch, candidates in zip(batches, generate_candidates(batches), strict=True):
            batch_records = [records[index] for index in batch]
            scorers = [get_scorer(index) for index in batch]
            yield _label_records(candidates, batch_records, scorers, image_keys[batch])

    return produce_samples


def _label_records(
    candidates: Candidates,
    records: Sequence[Record],
    scorers: Sequence[Scorer],
    image_keys: np.ndarray,
) -> Samples:
    """Label the candidates with the IoUs that each record's scorer reports in evaluation."""
    gt_masks = [
        _draw_gt_mask(record, scorer) for record, scorer in zip(records, scorers, strict=True)
    ]
    samples = label(
        candidates,
        gt_masks,
        image_keys.tolist(),
        no_target=np.array([not record.targets for record in records]),
        captions=[f"{record.id}: {record.expression}" for record in records],
    )
    for index, (record, scorer) in enumerate(zip(records, scorers, strict=True)):
        # If a box were scored as a mask, the widest candidate would always seem the best.
        if record.ignore or any(target.is_box for target in record.targets):
            samples.ious[index] = _compute_scorer_ious(
                candidates, index, gt_masks[index].shape, record, scorer
            )
    return samples


def _draw_gt_mask(record: Record, scorer: Scorer) -> np.ndarray:
    height, width = scorer.get_comparison_size(record)
    size = (min(height, MAX_GT_MASK_SIZE), min(width, MAX_GT_MASK_SIZE))
    rle = masks.resize_rle(scorer.draw_target_mask(record), size)
    return np.ascontiguousarray(masks.decode(rle))


def _compute_scorer_ious(
    candidates: Candidates, sample_index: int, mask_size: Size, record: Record, scorer: Scorer
) -> Tensor:
    """Return one sample's (N) IoUs by `scorer`, which handles boxes and ignored regions."""
    binary_masks = resize_and_binarize(candidates.logits[sample_index][None], mask_size)[0]
    no_target_flags = candidates.no_target[sample_index].tolist()
    comparison_size = scorer.get_comparison_size(record)
    predictions = [
        RlePrediction(masks.resize_rle(masks.encode(mask), comparison_size), no_target)
        for mask, no_target in zip(binary_masks.cpu().numpy(), no_target_flags, strict=True)
    ]
    return torch.from_numpy(compute_ious(scorer.compare_predictions(0, record, *predictions)))


def hash_samples(
    records: Iterable[Record], image_keys: np.ndarray, scorers: Iterable[Scorer] = ()
) -> str:
    """Hash samples and the protocols by which `scorers` label them, regardless of file paths.

    Caches and checkpoints store this hash, so the hashed text must not change.
    """
    hash_mask_file = functools.cache(hash_file)

    def get_shape_content(shape: Shape) -> object:
        if isinstance(shape, Label):
            return hash_mask_file(shape.path), shape.value
        return hash_mask_file(shape) if isinstance(shape, str) else shape

    def generate_chunks() -> Iterator[bytes | str]:
        yield image_keys.tobytes()
        yield repr([(scorer.protocol, scorer.dataset.evaluator) for scorer in scorers])
        for record in records:
            target_shapes = [get_shape_content(target.shape) for target in record.targets]
            ignored_shapes = [get_shape_content(region.shape) for region in record.ignore]
            yield repr((record.expression, target_shapes, *ignored_shapes))

    return hash_chunks(generate_chunks()).hex()[:16]


def cache_dataset(
    host: HostFunction, dataset_name: StrPath, directory: StrPath, *, batch_size: int = 8
) -> None:
    """Run `host` over a dataset, and write a cache to `directory`, or resume the one there.

    Args:
        host: maps a batch of records to candidates whose masks span the whole image. If it has an
            attribute `fingerprint`, the cache records that.
        dataset_name: a registered name, or the path of a JSON Lines file.
    """
    dataset = load_dataset(dataset_name)
    validation_report = ValidationReport()
    image_keys = validate_dataset(dataset, validation_report)
    validation_report.raise_if_errors()
    scorer = Scorer(dataset)
    # All records of a group share one key, so that they are held out together.
    group_keys = image_keys.files[group_records([dataset], image_keys.pixels)]

    def generate_candidates(batches: Sequence[range]) -> Iterator[Candidates]:
        for batch in batches:
            yield host([dataset[index] for index in batch])

    produce_samples = build_sample_producer(
        generate_candidates, dataset, lambda _: scorer, group_keys, batch_size
    )
    fingerprint = getattr(host, "fingerprint", "")
    source = hash_samples(dataset, group_keys, [scorer]) + hash_host_code(host)
    require_same_outputs(directory, lambda: next(produce_samples(range(len(dataset)))), source)
    build_cache(directory, len(dataset), produce_samples, host=fingerprint, source=source)
    write_image_paths(directory, dataset)
