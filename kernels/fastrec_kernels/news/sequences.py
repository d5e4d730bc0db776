"""Copying and renumbering packed sequences of int32 ids."""

import numpy as np

from fastrec_kernels.behavior import offsets_of
from fastrec_kernels.cpu.jit import jit


def take_spans(source: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and offsets of every `source[start:stop]`, end to end."""
    offsets = offsets_of(stops - starts)
    values = np.empty(offsets[-1], np.int32)
    _copy_spans(source, starts, offsets, values)
    return values, offsets


def distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`(values, index)`, both int64, with `values[index] == ids` and no value twice. Ids are int32 and not negative.

    Values come in the order of their first use, so that a kernel that follows `index` reads mostly forwards.
    """
    place_of = np.full(ids.max(initial=0) + 1, -1, np.int32)
    values, index = np.empty(min(len(ids), len(place_of)) + 1, np.int64), np.empty(len(ids), np.int64)
    return values[: _renumber(ids, place_of, values, index)], index


@jit
def _copy_spans(source: np.ndarray, starts: np.ndarray, offsets: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(starts)):
        span, copy = source[starts[row] :], target[offsets[row] : offsets[row + 1]]
        for position in range(len(copy)):
            copy[position] = span[position]


@jit
def _renumber(ids: np.ndarray, place_of: np.ndarray, values: np.ndarray, index: np.ndarray) -> int:
    count = 0
    for position in range(len(ids)):  # without a branch: whether a word is new cannot be predicted
        value = ids[position]
        if value < 0:
            raise ValueError("ids must not be negative")
        is_new = place_of[value] < 0
        place = count if is_new else place_of[value]
        place_of[value] = index[position] = place
        values[count] = value
        count += is_new
    return count
