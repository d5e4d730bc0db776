"""Looking text ids up in a sorted vocabulary."""

import numpy as np

from fastrec_kernels.cpu.jit import helper, jit
from fastrec_kernels.cpu.vector import prefetch

GROUP = 32  # searches that take their steps together, so that they wait for memory together


def find_sorted(offsets: np.ndarray, text: np.ndarray, wanted_offsets: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the int32 position of each wanted string among sorted ones, or -1. Strings are offsets into bytes."""
    positions = np.full(len(wanted_offsets) - 1, -1, np.int32)
    _find_sorted(offsets, text, wanted_offsets, wanted, positions)
    return positions


@jit
def _find_sorted(
    offsets: np.ndarray, text: np.ndarray, wanted_offsets: np.ndarray, wanted: np.ndarray, positions: np.ndarray
) -> None:
    low, high = np.empty(GROUP, np.int64), np.empty(GROUP, np.int64)
    for first in range(0, len(positions), GROUP):
        count = searching = min(GROUP, len(positions) - first)
        for i in range(count):
            low[i], high[i] = 0, len(offsets) - 1
        while searching:
            searching = 0
            for i in range(count):
                prefetch(text, offsets[(low[i] + high[i]) >> 1])
            for i in range(count):
                if low[i] < high[i]:
                    middle = (low[i] + high[i]) >> 1
                    start, stop = wanted_offsets[first + i], wanted_offsets[first + i + 1]
                    sign = _compare(text, offsets[middle], offsets[middle + 1], wanted, start, stop)
                    if sign == 0:
                        positions[first + i] = middle
                    low[i], high[i] = middle + 1 if sign <= 0 else low[i], middle if sign >= 0 else high[i]
                    searching += 1


@helper
def _compare(left: np.ndarray, start: int, stop: int, right: np.ndarray, right_start: int, right_stop: int) -> int:
    for i in range(min(stop - start, right_stop - right_start)):
        if left[start + i] != right[right_start + i]:
            return -1 if left[start + i] < right[right_start + i] else 1
    return (stop - start) - (right_stop - right_start)
