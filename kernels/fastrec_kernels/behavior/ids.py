"""Looking ids up: the distinct ids of a batch, and text in a sorted vocabulary."""

import numpy as np

from fastrec_kernels.behavior.search import scramble
from fastrec_kernels.cpu.jit import helper, jit

DIRECT_SPAN = 8  # a table with a slot for every value beats hashing, up to this many slots an id


def deduplicate(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ids as first seen, and the int32 `index` with `distinct[index] == ids`.

    Time and memory follow the batch, whatever the size of the table that the ids address.
    """
    if ids.dtype not in (np.int32, np.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    if ids.size >= 2**31:
        raise ValueError(f"a batch holds fewer than 2**31 ids, not {ids.size:,}")
    flat = np.require(ids, requirements=["C", "W"]).reshape(-1)
    distinct, index = np.empty_like(flat), np.empty(len(flat), np.int32)
    lowest, highest = (int(flat.min()), int(flat.max())) if len(flat) else (0, 0)
    direct = highest - lowest < DIRECT_SPAN * len(flat)
    slots = highest - lowest + 1 if direct else 1 << (2 * len(flat)).bit_length()
    found = _deduplicate(flat, lowest, direct, np.full(slots, -1, np.int32), distinct, index)
    return distinct[:found].copy(), index.reshape(ids.shape)


@jit
def _deduplicate(
    ids: np.ndarray, lowest: int, direct: bool, table: np.ndarray, distinct: np.ndarray, index: np.ndarray
) -> int:
    found = 0
    for i in range(len(ids)):
        slot = np.uint64(ids[i] - lowest) if direct else _find_slot(table, distinct, ids[i])
        is_new = table[slot] < 0
        index[i] = table[slot] = found if is_new else table[slot]
        distinct[found] = ids[i]  # kept only if it is new, which spares a branch that cannot be predicted
        found += is_new
    return found


@helper
def _find_slot(table: np.ndarray, distinct: np.ndarray, value: int) -> np.uint64:
    last = np.uint64(len(table) - 1)
    slot = scramble(np.uint64(value)) & last
    while table[slot] >= 0 and distinct[table[slot]] != value:
        slot = (slot + np.uint64(1)) & last
    return slot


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
