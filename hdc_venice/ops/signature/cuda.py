"""`grid_signature` in Triton: a mask's statistics, and its pooling on three grids.

One program processes each mask. Along an axis of W pixels, cell c of the finest, 16 x 16 grid owns
the pixels from floor(cW/16) up to floor((c+1)W/16). Where 16 does not divide (c+1)W, adaptive
pooling adds the next pixel, which is the cell's tail.
"""

import triton
import triton.language as tl
from torch import Tensor

from hdc_venice.ops.signature.reference import SIGNATURE_SIZE


def launch_kernel(logits: Tensor, out: Tensor) -> Tensor:
    """Write the signatures of (..., H, W) `logits` to (..., 679) `out`, and return `out`."""
    height, width = logits.shape[-2:]
    num_masks = out.numel() // SIGNATURE_SIZE
    if num_masks:
        # A cell of the finest grid owns at least this many columns, and covers up to two more.
        min_owned_columns = width // 16
        max_covered_columns = min_owned_columns + (width % 16 > 0) + (width % 8 > 0)
        chunk_size, num_warps = _select_launch_config(width)
        num_owned_steps = min_owned_columns // chunk_size
        num_steps = triton.cdiv(max_covered_columns, chunk_size)
        grid_signature_kernel[(num_masks,)](
            logits.contiguous(),
            out,
            height,
            width,
            SIGNATURE_SIZE,
            num_owned_steps,
            num_steps,
            chunk_size,
            num_warps=num_warps,
        )
    return out


def _select_launch_config(width: int) -> tuple[int, int]:
    """Return the number of threads per cell row and the number of warps. Tuned on an H200."""
    if width <= 64:
        return 1, 1
    if width <= 256:
        return 1, 4
    return (4, 16) if width <= 512 else (8, 32)


@triton.jit
def _write_grid_features(
    out: tl.tensor,
    sums: tl.tensor,
    maxima: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    GRID_SIZE: tl.constexpr,
) -> None:
    """Write one grid's means, maxima and boundary energy from (16, 16) sums and maxima."""
    SPAN: tl.constexpr = 16 // GRID_SIZE
    row = tl.arange(0, GRID_SIZE)[:, None]
    column = tl.arange(0, GRID_SIZE)[None, :]
    cell_heights = tl.cdiv((row + 1) * height, GRID_SIZE) - row * height // GRID_SIZE
    cell_widths = tl.cdiv((column + 1) * width, GRID_SIZE) - column * width // GRID_SIZE
    means = tl.sum(tl.sum(tl.reshape(sums, (GRID_SIZE, SPAN, GRID_SIZE, SPAN)), 3), 1) / (
        cell_heights * cell_widths
    )
    cell_maxima = tl.max(tl.max(tl.reshape(maxima, (GRID_SIZE, SPAN, GRID_SIZE, SPAN)), 3), 1)
    cell = out + row * GRID_SIZE + column
    tl.store(cell, means)
    # Propagate NaN: where a cell's mean is NaN, store it as the maximum too.
    tl.store(cell + GRID_SIZE * GRID_SIZE, tl.where(means == means, cell_maxima, means))
    tl.debug_barrier()  # The neighboring means are stored by other threads.
    horizontal_step = tl.load(cell + tl.where(column + 1 < GRID_SIZE, 1, 0)).to(tl.float32) - means
    vertical_step = (
        tl.load(cell + tl.where(row + 1 < GRID_SIZE, GRID_SIZE, 0)).to(tl.float32) - means
    )
    tl.store(
        out + 2 * GRID_SIZE * GRID_SIZE,
        tl.sum(tl.abs(horizontal_step) + tl.abs(vertical_step)) / (2 * GRID_SIZE * (GRID_SIZE - 1)),
    )


@triton.jit
def _compute_sigmoid(x: tl.tensor) -> tl.tensor:
    """Compute the sigmoid in five instructions, half as many as `tl.sigmoid` takes.

    The constant is log2(e).
    """
    root = tl.math.rsqrt(1 + tl.math.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def _select_cell_sums(
    sums: tl.tensor, row: tl.tensor, column: tl.tensor, SPAN: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """Return each fine cell's (16, 16) contribution to the coarser cell of SPAN x SPAN fine cells
    that contains it. Only the last row and column of those include their tails."""
    with_both_tails, with_tail_row, with_tail_column, without_tails = sums
    is_last_row = row % SPAN == SPAN - 1
    is_last_column = column % SPAN == SPAN - 1
    selected = tl.where(
        is_last_row,
        tl.where(is_last_column, with_both_tails, with_tail_row),
        tl.where(is_last_column, with_tail_column, without_tails),
    )
    return tl.sum(tl.reshape(selected, (16, 16, CHUNK)), 2)


@triton.jit
def grid_signature_kernel(
    logits: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    OWNED_STEPS: tl.constexpr,
    STEPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write the signature of one mask, which has SIZE values.

    It reads one row of each of the 16 x 16 cells at a time, in STEPS steps of CHUNK columns. The
    first OWNED_STEPS steps need no column bounds check. Threads synchronize only at the end.
    """
    mask = logits + tl.program_id(0).to(tl.int64) * height * width
    out += tl.program_id(0).to(tl.int64) * SIZE
    lane = tl.arange(0, 256 * CHUNK)
    row = lane // CHUNK // 16
    column = lane // CHUNK % 16
    top = row * height // 16
    bottom = (row + 1) * height
    left = column * width // 16 + lane % CHUNK
    right = (column + 1) * width
    shift = _compute_sigmoid(tl.load(mask).to(tl.float32))
    zeros = tl.zeros((256 * CHUNK,), tl.float32)
    # Sums with the tail row and column, with one of the two, and with neither.
    with_both_tails = zeros
    with_tail_row = zeros
    with_tail_column = zeros
    without_tails = zeros
    maxima = zeros
    squared_deviations = zeros
    num_positive = zeros
    row_offset = 0
    while row_offset < tl.cdiv(height, 16) + tl.where(height % 8 > 0, 1, 0):
        y = top + row_offset
        row_pointer = mask + (y * width + left)
        owns_row = y < bottom // 16
        for step in tl.static_range(STEPS):
            x = left + step * CHUNK
            covers = (y * 16 < bottom) & ((step < OWNED_STEPS) | (x * 16 < right))
            owns_column = (step < OWNED_STEPS) | (x < right // 16)
            value = tl.load(row_pointer + step * CHUNK, covers, -float("inf")).to(tl.float32)
            probability = _compute_sigmoid(value)
            owns = owns_row & owns_column
            maxima = tl.maximum(maxima, probability)
            with_both_tails = with_both_tails + probability
            with_tail_row = tl.where(owns_column, with_tail_row + probability, with_tail_row)
            squared_deviations = tl.where(
                owns,
                squared_deviations + (probability - shift) * (probability - shift),
                squared_deviations,
            )
            num_positive = tl.where(owns & (value > 0), num_positive + 1, num_positive)
        with_tail_column = tl.where(owns_row, with_both_tails, with_tail_column)
        without_tails = tl.where(owns_row, with_tail_row, without_tails)
        row_offset += 1
    mean = tl.sum(without_tails) / (height * width)
    cell_maxima = tl.max(tl.reshape(maxima, (16, 16, CHUNK)), 2)
    mean_square = tl.sum(squared_deviations) / (height * width)
    # The mean is at most the root mean square deviation from `shift`. Clamping it to that range
    # removes the rounding error of the long sum for a constant mask. A NaN fails both comparisons.
    max_offset = tl.sqrt(mean_square)
    mean = tl.where(mean > shift + max_offset, shift + max_offset, mean)
    mean = tl.where(mean < shift - max_offset, shift - max_offset, mean)
    variance = mean_square - (mean - shift) * (mean - shift)
    tl.store(out, mean)
    tl.store(out + 1, tl.where(mean == mean, tl.max(cell_maxima), mean))
    tl.store(out + 2, tl.sum(num_positive) / (height * width))
    tl.store(out + 3, tl.sqrt(tl.abs(variance)))
    sums = with_both_tails, with_tail_row, with_tail_column, without_tails
    # After the 4 statistics, a grid of size G has 2 G^2 + 1 features: 33, 129 and 513.
    _write_grid_features(
        out + 4, _select_cell_sums(sums, row, column, 4, CHUNK), cell_maxima, height, width, 4
    )
    _write_grid_features(
        out + 4 + 33, _select_cell_sums(sums, row, column, 2, CHUNK), cell_maxima, height, width, 8
    )
    _write_grid_features(
        out + 4 + 33 + 129,
        _select_cell_sums(sums, row, column, 1, CHUNK),
        cell_maxima,
        height,
        width,
        16,
    )
