"""Winograd's inner product (1968), for a CPU that adds in other units than those that multiply.

    x₀ w₀ + x₁ w₁ = (x₀ + w₁) (x₁ + w₀) − x₀ x₁ − w₀ w₁

The last two terms are summed once for each candidate and once for each unit. With one step in three left as it is,
two adders and two multipliers do three steps in the time of two. The rounding error is that of (|x| + |w|)², so
the weights are scaled to the size of x, which brings it to a few times that of the plain product.
"""

import llvmlite.binding
import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper
from fastrec_kernels.cpu.vector import Vector, lane_numbers, load, splat, total, where

PAYS = LANES == 16 and llvmlite.binding.get_host_cpu_name() == "znver5"
SMALLEST, LARGEST = 1e-20, 1e20  # of the mean squares whose products stay far from the limits of float32
WIDEST_RATIO = 256  # of the largest row's squares to a usual row's


@helper
def _squares(block: np.ndarray, i: int, low: int, high: int) -> Vector:
    squares = splat(0.0)
    for j in range(low, high, LANES):
        value = where(lane_numbers() < high - j, load(block, (i, j)), 0.0)
        squares += value * value
    return squares


@borrowing
def mean_square(block: np.ndarray, low: int, high: int) -> float:
    """Of columns `low:high`."""
    squares = splat(0.0)
    for i in range(len(block)):
        squares += _squares(block, i, low, high)
    return total(squares) / max(len(block) * (high - low), 1)


@borrowing
def has_outlier(rows: np.ndarray) -> bool:
    """Whether a row dwarfs most of the others, so that no one scale would suit them all."""
    largest, small = np.float32(0), 0
    for i in range(len(rows)):
        largest = max(largest, total(_squares(rows, i, 0, rows.shape[1])))
    for i in range(len(rows)):
        small += total(_squares(rows, i, 0, rows.shape[1])) * WIDEST_RATIO < largest
    return 2 * small >= len(rows)


@borrowing
def pair_up(weight: np.ndarray, bias: np.ndarray, x_square: float) -> np.float32:
    """Prepare a layer in place for inputs of this mean square, and return the factor that undoes its scaling.

    Sizes that are extreme, or NaN, leave the layer as it is and return 0.
    """
    w_square = mean_square(weight, np.intp(0), weight.shape[1])
    if not (SMALLEST < x_square < LARGEST and SMALLEST < w_square < LARGEST):
        return np.float32(0)
    scale = np.float32(2.0 ** np.rint(np.log2(x_square / w_square) / 2))  # a power of two rounds nothing
    for unit in range(len(weight)):
        excess = np.float32(0)
        for d in range(0, weight.shape[1] - 2, 3):
            excess += weight[unit, d] * weight[unit, d + 1]
        bias[unit] -= excess * scale
        for d in range(weight.shape[1]):
            weight[unit, d] *= scale
    return np.float32(1) / scale
