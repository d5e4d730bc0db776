"""Looking text ids up in a sorted vocabulary."""

import numpy as np

from fastrec_kernels.cpu.jit import helper, jit


def find_sorted(offsets: np.ndarray, text: np.ndarray, wanted_offsets: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the int32 position of each wanted string among sorted ones, or -1. Strings are offsets into bytes."""
    positions = np.full(len(wanted_offsets) - 1, -1, np.int32)
    _find_sorted(offsets, text, wanted_offsets, wanted, positions)
    return positions


@jit
def _find_sorted(
    offsets: np.ndarray, text: np.ndarray, wanted_offsets: np.ndarray, wanted: np.ndarray, positions: np.ndarray
) -> None:
    for i in range(len(positions)):
        low, high = 0, len(offsets) - 1
        while low < high:
            middle = (low + high) >> 1
            sign = _compare(
                text, offsets[middle], offsets[middle + 1], wanted, wanted_offsets[i], wanted_offsets[i + 1]
            )
            if sign == 0:
                positions[i] = middle
                break
            low, high = (middle + 1, high) if sign < 0 else (low, middle)


@helper
def _compare(left: np.ndarray, start: int, stop: int, right: np.ndarray, right_start: int, right_stop: int) -> int:
    for i in range(min(stop - start, right_stop - right_start)):
        if left[start + i] != right[right_start + i]:
            return -1 if left[start + i] < right[right_start + i] else 1
    return (stop - start) - (right_stop - right_start)
