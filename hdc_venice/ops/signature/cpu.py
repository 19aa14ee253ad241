"""`grid_signature` on a CPU, in numba: a mask's statistics, and its pooling on three grids.

Along an axis of W pixels, cell c of the finest, 16 x 16 grid *owns* the pixels from floor(cW/16)
up to floor((c+1)W/16). Adaptive pooling adds a *tail* of one pixel where 16 does not divide (c+1)W.
A cell of a coarser grid is the owned pixels of its fine cells plus the tail of the last one, so one
pass computes all grids.
"""

import math

import numpy as np
from numba import prange, types
from numba.extending import overload
from torch import Tensor

from hdc_venice.ops.jit import as_array, jit_kernel, run_kernel
from hdc_venice.ops.signature.reference import GRID_SIZES, NUM_STATISTICS, SIGNATURE_SIZE

COARSE_GRID, MIDDLE_GRID, FINE_GRID = GRID_SIZES
f32 = np.float32
_MAX_EXPONENT = 120  # Keeps 2 ** exponent a normal float32.
# Adding this rounds a float32 to an integer, and leaves that plus the exponent bias, 127, in the
# lowest bits of the sum.
_ROUNDING_OFFSET = 1.5 * 2**23 + 127


def launch_kernel(logits: Tensor, out: Tensor) -> Tensor:
    """Write the signatures of (..., H, W) `logits` to (..., 679) `out`, and return `out`."""
    masks = as_array(logits, out.dtype).reshape(-1, *logits.shape[-2:])
    run_kernel(
        _write_signatures_parallel,
        _write_signatures_serial,
        masks,
        out.numpy().reshape(-1, SIGNATURE_SIZE),
    )
    return out


def _compute_sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def _approximate_sigmoid(x: np.float32) -> np.float32:
    """Compute the sigmoid with a polynomial `exp`, which vectorizes, unlike `math.exp`."""
    exponent = x * f32(-1 / math.log(2))
    # Unlike `min` and `max`, these comparisons propagate NaN.
    exponent = f32(-_MAX_EXPONENT) if exponent < f32(-_MAX_EXPONENT) else exponent
    exponent = f32(_MAX_EXPONENT) if exponent > f32(_MAX_EXPONENT) else exponent
    shifted = f32(exponent + f32(_ROUNDING_OFFSET))
    two_to_power = np.int32(shifted.view(np.int32) << 23).view(f32)
    fraction = exponent - (shifted - f32(_ROUNDING_OFFSET))
    # Approximates 2 ** fraction on [-1/2, 1/2], within 1e-7.
    polynomial = f32(0.05550893) + fraction * (f32(0.009671698) + fraction * f32(0.001321867))
    polynomial = f32(1) + fraction * (
        f32(0.69314686) + fraction * (f32(0.24022238) + fraction * polynomial)
    )
    return f32(1) / (f32(1) + polynomial * two_to_power)


@overload(
    _compute_sigmoid, strict=False, jit_options={"error_model": "numpy", "fastmath": {"contract"}}
)
def _select_sigmoid(x: types.Type) -> object:
    """In compiled code, replace `_compute_sigmoid` by its approximation for float32 inputs."""
    return _approximate_sigmoid if x == types.float32 else _compute_sigmoid


@jit_kernel()
def _write_probabilities(
    logits: np.ndarray, shift: float, out: np.ndarray
) -> tuple[float, float, float]:
    """Write the sigmoid of `logits` to `out`.

    Returns:
        The sums of `out - shift` and of its square, and the number of positive logits. `shift` is
        a typical probability, which avoids cancellation in the variance of a constant mask.
    """
    scalar_type = logits.dtype.type
    first_moment = second_moment = num_positive = scalar_type(0)
    for pixel in range(len(logits)):
        out[pixel] = probability = _compute_sigmoid(logits[pixel])
        first_moment += probability - shift
        second_moment += (probability - shift) * (probability - shift)
        num_positive += scalar_type(logits[pixel] > 0)
    return first_moment, second_moment, num_positive


@jit_kernel()
def _scan_mask(
    mask: np.ndarray, sums: np.ndarray, maxima: np.ndarray
) -> tuple[float, float, float]:
    """Fill `sums` and `maxima` for the finest grid, in one pass over the (H, W) logits `mask`.

    Args:
        sums: (16, 2, 16, 2), indexed by row, row segment, column and column segment. Segment 0 is
            the owned pixels, and segment 1 is the tail.
        maxima: (16, 16).

    Returns:
        The mean, the area and the standard deviation.
    """
    height, width = mask.shape
    scalar_type = mask.dtype.type
    pixels = mask.reshape(-1)
    shift = _compute_sigmoid(mask[0, 0])
    band = np.empty((height // FINE_GRID + 1) * width, mask.dtype)
    scratch = np.empty((3, width), mask.dtype)
    owned_sums = scratch[0]
    tail_row = scratch[1]
    column_maxima = scratch[2]
    first_moment = second_moment = area = 0.0
    for row in range(FINE_GRID):
        start = row * height // FINE_GRID
        stop = (row + 1) * height // FINE_GRID
        band_first_moment, band_second_moment, band_area = _write_probabilities(
            pixels[start * width : stop * width], shift, band
        )
        first_moment += band_first_moment
        second_moment += band_second_moment
        area += band_area
        tail_row[:] = 0
        if (row + 1) * height % FINE_GRID:
            _write_probabilities(mask[stop], shift, tail_row)
        for x in range(width):
            owned_sums[x] = 0
            column_maxima[x] = tail_row[x]
        for y in range(stop - start):
            probabilities = band[y * width :]
            for x in range(width):
                owned_sums[x] += probabilities[x]
                # `max` would compile to a masked store, which is slow on AMD's CPUs.
                column_maxima[x] = np.fmax(column_maxima[x], probabilities[x])
        for column in range(FINE_GRID):
            end = np.uint64((column + 1) * width // FINE_GRID)
            owned_sum = tail_sum = maximum = scalar_type(0)
            for pixel in range(np.uint64(column * width // FINE_GRID), end):
                owned_sum += owned_sums[pixel]
                tail_sum += tail_row[pixel]
                maximum = max(maximum, column_maxima[pixel])
            sums[row, 0, column, 0] = owned_sum
            sums[row, 1, column, 0] = tail_sum
            if (column + 1) * width % FINE_GRID:
                sums[row, 0, column, 1] = owned_sums[end]
                sums[row, 1, column, 1] = tail_row[end]
                maximum = max(maximum, column_maxima[end])
            maxima[row, column] = maximum
    first_moment = first_moment / mask.size
    second_moment = second_moment / mask.size
    return (
        shift + first_moment,
        area / mask.size,
        math.sqrt(abs(second_moment - first_moment * first_moment)),
    )


@jit_kernel(inline="always")
def _count_cell_pixels(cell: int, grid_size: int, length: int) -> int:
    """Return how many of the `length` pixels of an axis adaptive pooling puts into `cell`."""
    return ((cell + 1) * length + grid_size - 1) // grid_size - cell * length // grid_size


@jit_kernel(inline="always")
def _write_grid_features(
    sums: np.ndarray,
    maxima: np.ndarray,
    mask_shape: tuple[int, ...],
    grid_size: int,
    out: np.ndarray,
) -> np.ndarray:
    """Write one grid's means, maxima and boundary energy. Returns the rest of `out`.

    The boundary energy is the mean absolute difference between the means of adjacent cells.
    """
    span = FINE_GRID // grid_size
    num_cells = grid_size * grid_size
    for row in range(grid_size):
        for column in range(grid_size):
            bottom = row * span + span - 1
            right = column * span + span - 1
            total = sums[bottom, 1, right, 1]
            maximum = maxima[bottom, right]
            for i in range(span):
                total += sums[bottom - i, 0, right, 1] + sums[bottom, 1, right - i, 0]
                for j in range(span):
                    total += sums[bottom - i, 0, right - j, 0]
                    maximum = max(maximum, maxima[bottom - i, right - j])
            num_pixels = _count_cell_pixels(row, grid_size, mask_shape[0]) * _count_cell_pixels(
                column, grid_size, mask_shape[1]
            )
            out[row * grid_size + column] = total / f32(num_pixels)
            out[num_cells + row * grid_size + column] = total if math.isnan(total) else maximum
    energy = out.dtype.type(0)
    for cell in range(num_cells - grid_size):
        energy += abs(out[cell + grid_size] - out[cell])
    for cell in range(num_cells - 1):
        energy += abs(out[cell + 1] - out[cell]) if (cell + 1) % grid_size else f32(0)
    out[2 * num_cells] = energy / (2 * grid_size * (grid_size - 1))
    return out[2 * num_cells + 1 :]


@jit_kernel()
def _write_signature(mask: np.ndarray, out: np.ndarray) -> None:
    sums = np.zeros((FINE_GRID, 2, FINE_GRID, 2), mask.dtype)
    maxima = np.empty((FINE_GRID, FINE_GRID), mask.dtype)
    mean, area, std = _scan_mask(mask, sums, maxima)
    # Unrolled, so that each grid size is a compile-time constant and its divisions become shifts.
    remaining = _write_grid_features(sums, maxima, mask.shape, COARSE_GRID, out[NUM_STATISTICS:])
    remaining = _write_grid_features(sums, maxima, mask.shape, MIDDLE_GRID, remaining)
    _write_grid_features(sums, maxima, mask.shape, FINE_GRID, remaining)
    coarse_maxima = out[NUM_STATISTICS + COARSE_GRID**2 : NUM_STATISTICS + 2 * COARSE_GRID**2]
    out[0] = mean
    out[1] = coarse_maxima.max()
    out[2] = area
    out[3] = std


@jit_kernel()
def _write_signatures_serial(masks: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(masks)):
        _write_signature(masks[index], out[index])


@jit_kernel(parallel=True)
def _write_signatures_parallel(masks: np.ndarray, out: np.ndarray) -> None:
    for index in prange(len(masks)):
        _write_signature(masks[index], out[index])
