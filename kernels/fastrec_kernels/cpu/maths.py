"""Elementary functions of vectors, accurate to a few units in the last place. NaN and infinities behave as in NumPy."""

from fastrec_kernels.cpu.jit import helper
from fastrec_kernels.cpu.vector import Vector, low_bits_as_exponent, maximum, minimum, where

LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first has few bits, so its multiples are exact
ROUNDER = 1.5 * 2**23 + 126  # adding it rounds to an integer n, and leaves n + 126 in the lowest bits
EXP_FLOOR = -86.5  # below it exp gives 0: subnormal numbers are slow on many CPUs


@helper
def exp(x: Vector) -> Vector:
    """2ⁿ eʳ, with half of the power of two, which keeps the largest finite."""
    bounded = minimum(maximum(x, EXP_FLOOR), 89.0)
    rounded = bounded * LOG2_E + ROUNDER
    n = rounded - ROUNDER
    r = bounded - n * LN2_HIGH - n * LN2_LOW
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return where(x < EXP_FLOOR, 0.0, ((r + r * r * series) * 2.0 + 2.0) * low_bits_as_exponent(rounded))


@helper
def tanh(x: Vector) -> Vector:
    """A ratio of polynomials, fitted for the least relative error on [0, 9]. Beyond that it rises past 1."""
    x = minimum(maximum(x, -10.0), 10.0)
    s = x * x
    odd = x * (1.0 + s * (0.1338398 + s * (3.4989961e-3 + s * (2.0661264e-5 + s * 1.3419825e-8))))
    even = 1.0 + s * (0.467173 + s * (0.025890207 + s * (3.2910384e-4 + s * 7.8047304e-7)))
    return minimum(maximum(odd / even, -1.0), 1.0)
