"""Elementary functions of vectors, accurate to a few units in the last place. NaN and infinities behave as in NumPy."""

from fastrec_kernels.cpu.jit import helper
from fastrec_kernels.cpu.vector import Vector, low_bits_as_exponent, maximum, minimum, where

LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first has few bits, so its multiples are exact
ROUNDER = 1.5 * 2**23 + 126  # adding it rounds to an integer n, and leaves n + 126 in the lowest bits
EXP_FLOOR = -86.5  # below it exp gives 0: subnormal numbers are slow on many CPUs


@helper
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """`half` and `rest` such that exp(x) = 2 half (1 + rest). Halving keeps the largest power of two finite."""
    rounded = x * LOG2_E + ROUNDER
    n = rounded - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return low_bits_as_exponent(rounded), r + r * r * series


@helper
def exp(x: Vector) -> Vector:
    half, rest = _split_exp(minimum(maximum(x, EXP_FLOOR), 89.0))
    return where(x < EXP_FLOOR, 0.0, (rest * 2.0 + 2.0) * half)


@helper
def tanh(x: Vector) -> Vector:
    half, rest = _split_exp(minimum(maximum(x + x, -20.0), 20.0))
    grown = half * rest + (half - 0.5)  # (exp(2x) - 1) / 2, with no cancellation near 0
    return grown / (grown + 1.0)
