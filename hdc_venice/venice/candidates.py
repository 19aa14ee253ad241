"""`Candidates`, the masks that Venice selects from, and their IoUs.

Venice is a re-ranker, and the host is the segmentation model that proposes the masks.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.metrics import summary
from hdc_venice.metrics.summary import ROW_DTYPE
from hdc_venice.utils.errors import InputError

Array = Tensor | np.ndarray
THRESHOLD_STEP = 1.0  # The logit offset between a mask and its wider and narrower alternatives.


class Candidates:
    """N candidate masks for each of B samples: the host's prediction and its alternatives.

    Arrays may be tensors or NumPy arrays. Each becomes a tensor attribute of the same name, on the
    device of `logits`.

    Args:
        logits: (B, N, H, W) floating-point masks, positive on the target.
        scores: (B, N) the host's confidence in each candidate.
        embeddings: (B, N, D) the host's features of each candidate. By default, D is 0.
        no_target: (B, N) True on a candidate that means "nothing matches the expression".
        valid: (B, N) False on padding, which is never selected.
        default: (B) the index of the host's own prediction. By default, the valid candidate with
            the highest score.
        objects: (B, N, Q) which of the host's Q objects each candidate consists of. By default, Q
            is 0.
        names: a display name for each of the N candidates.

    Raises:
        InputError: if the shapes do not match.
    """

    def __init__(
        self,
        logits: Array,
        scores: Array,
        embeddings: Array | None = None,
        *,
        no_target: Array | None = None,
        valid: Array | None = None,
        default: Array | None = None,
        objects: Array | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.logits = torch.as_tensor(logits)
        if self.logits.dim() != 4 or not self.logits.is_floating_point() or 0 in logits.shape[1:]:
            raise InputError(
                "logits must be floats of shape (B, N, H, W), got "
                f"{logits.dtype} {list(logits.shape)}"
            )
        batch_size, num_candidates = self.logits.shape[:2]
        device = self.logits.device
        if embeddings is None:
            embeddings = self.logits.new_zeros(batch_size, num_candidates, 0)
        if objects is None:
            objects = self.logits.new_zeros(batch_size, num_candidates, 0)
        if no_target is None:
            no_target = torch.full((batch_size, num_candidates), False, device=device)
        if valid is None:
            valid = torch.full((batch_size, num_candidates), True, device=device)
        self.scores = self._convert_array("scores", scores, torch.float32, ndim=2)
        self.embeddings = self._convert_array("embeddings", embeddings, torch.float32, ndim=3)
        self.no_target = self._convert_array("no_target flags", no_target, torch.bool, ndim=2)
        self.valid = self._convert_array("valid flags", valid, torch.bool, ndim=2)
        if default is None:
            default = masked_argmax(self.scores, self.valid)
        self.default = self._convert_array("default indices", default, torch.int64, ndim=1)
        self.objects = self._convert_array("objects", objects, torch.bool, ndim=3)
        self.names = tuple(names) or tuple(f"candidate {index}" for index in range(num_candidates))

    def _convert_array(self, name: str, array: Array, dtype: torch.dtype, ndim: int) -> Tensor:
        """Convert `array` to a tensor, and check its leading dimensions against (B, N)."""
        tensor = torch.as_tensor(array, device=self.logits.device).to(dtype)
        if tensor.dim() != ndim or tensor.shape[:2] != self.logits.shape[: min(ndim, 2)]:
            raise InputError(
                f"{name} of shape {list(tensor.shape)} do not match logits of shape "
                f"{list(self.logits.shape)}"
            )
        return tensor

    def __len__(self) -> int:
        return len(self.logits)

    @classmethod
    def concatenate(cls, batches: Sequence["Candidates"]) -> "Candidates":
        """Concatenate several batches from the same host.

        If they differ in Q, the last object of each is repeated up to the highest Q.
        """
        tensor_names = vars(batches[0]).keys() - {"names", "objects"}
        tensors = {
            name: torch.cat([getattr(batch, name) for batch in batches]) for name in tensor_names
        }
        indices = torch.arange(max(batch.objects.shape[2] for batch in batches))
        objects = [x.objects[..., indices.clamp(max=x.objects.shape[2] - 1)] for x in batches]
        return cls(**tensors, objects=torch.cat(objects), names=batches[0].names)

    def gather_selected(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, H, W) logits and (B) no-target flags of the (B) candidates `indices`."""
        return gather_candidates(self.logits, indices), gather_candidates(self.no_target, indices)

    def compute_ious(self, gt_masks: Iterable[Tensor], gt_no_target: Tensor) -> Tensor:
        """Score each candidate as gIoU does, at the size of the ground truth.

        Args:
            gt_masks: B bool masks, each (H', W').
            gt_no_target: (B) True where the expression refers to nothing.

        Returns:
            (B, N) IoUs.
        """
        counts = np.zeros(self.valid.shape, ROW_DTYPE)
        counts["no_target"] = self.no_target.cpu()
        counts["target_count"] = ~gt_no_target.cpu()[:, None]
        # One sample at a time, because N masks at the ground truth's size can be large.
        for sample_counts, logits, gt_mask in zip(counts, self.logits, gt_masks, strict=True):
            predicted_masks = resize_and_binarize(logits[None], gt_mask.shape)[0]
            sample_counts["predicted_area"] = _count_pixels(predicted_masks).cpu()
            sample_counts["intersection_area"] = _count_pixels(predicted_masks & gt_mask).cpu()
            sample_counts["target_area"] = _count_pixels(gt_mask).cpu()
        return torch.from_numpy(summary.compute_ious(counts)).to(self.scores)


def resize_and_binarize(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Convert (B, N, H, W) logits to (B, N, *size) bool masks."""
    return F.interpolate(logits.float(), tuple(size), mode="bilinear") > 0


def compute_ious_from_areas(
    intersections: Tensor, first_areas: Tensor, second_areas: Tensor
) -> Tensor:
    """Divide intersections by unions, with broadcasting. Two empty masks have IoU 0."""
    return intersections / (first_areas + second_areas - intersections).clamp(min=1e-6)


def compute_mask_ious(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the (...) IoUs between the masks of two broadcastable (..., H, W) logits."""
    first_masks = first_logits > 0
    second_masks = second_logits > 0
    return compute_ious_from_areas(
        _count_pixels(first_masks & second_masks),
        _count_pixels(first_masks),
        _count_pixels(second_masks),
    )


def _count_pixels(masks: Tensor) -> Tensor:
    return masks.count_nonzero((-2, -1))


def masked_argmax(values: Tensor, is_allowed: Tensor) -> Tensor:
    """Return the (B) index of the first allowed candidate with the highest of (B, N) `values`."""
    return values.masked_fill(~is_allowed, -torch.inf).argmax(1)


def gather_candidates(values: Tensor, indices: Tensor) -> Tensor:
    """Select one candidate for each sample: (B, N, ...) `values` and (B) `indices` -> (B, ...)."""
    return values[torch.arange(values.shape[0], device=indices.device), indices]
