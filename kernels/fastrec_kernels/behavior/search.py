"""Binary search and hashing, shared by the other routines."""

import numpy as np

from fastrec_kernels.cpu.jit import helper


@helper
def first_at_least(values: np.ndarray, start: int, stop: int, wanted: int) -> int:
    """The first position of the rising `values[start:stop]` that holds `wanted` or more, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        if values[middle] < wanted:
            start = middle + 1
        else:
            stop = middle
    return start


@helper
def scramble(value: np.uint64) -> np.uint64:
    """One step of SplitMix64: nearby inputs give unrelated outputs."""
    value += np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
