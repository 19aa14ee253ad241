"""Muon (Jordan et al., 2024) for matrices, and AdamW for other parameters, as one optimizer.

`torch.optim.Muon` processes one matrix at a time, always in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hdc_venice.devices import has_fast_bfloat16

MOMENTUM = 0.95
# (a, b, c): each iteration maps a singular value s to a * s + b * s**3 + c * s**5.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
MIN_NORM = 1e-12  # Prevents a division by zero when a matrix is normalized.
# The typical RMS of AdamW's updates. Muon's are scaled to it, so one learning rate serves both.
ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.AdamW):
    """Parameter groups with `is_matrix` get orthogonalized updates, and the others AdamW's."""

    def __init__(self, param_groups: list[dict[str, Any]], *, fused: bool) -> None:
        super().__init__(param_groups, fused=fused)
        # This makes a `GradScaler` itself skip the steps whose gradients overflowed.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        all_groups = self.param_groups
        for group in all_groups:
            if group["is_matrix"]:
                self._update_matrices(group)
        self.param_groups = [group for group in all_groups if not group["is_matrix"]]
        try:
            super().step()
        finally:
            self.param_groups = all_groups

    def _update_matrices(self, group: dict[str, Any]) -> None:
        matrices_by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                matrices_by_shape[matrix.shape].append(matrix)
        for shape, matrices in matrices_by_shape.items():
            nesterov_gradients = []
            for matrix in matrices:
                state = self.state[matrix]
                if not state:  # AdamW expects a `step` in every state that it loads.
                    state.update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))
                state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
                nesterov_gradients.append(matrix.grad.lerp(state["momentum"], MOMENTUM))
            updates = orthogonalize_matrices(torch.stack(nesterov_gradients))
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(shape) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=step_size)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move all singular values of (N, rows, columns) near 1, by Newton-Schulz iteration."""
    _, num_rows, num_columns = matrices.shape
    if num_rows > num_columns:  # The transpose has the smaller Gram matrix.
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_NORM)
    if has_fast_bfloat16(matrices.device):
        matrices = matrices.bfloat16()
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices.float()
