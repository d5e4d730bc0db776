"""Negative sampling: the item of a random row of the same period."""

import numpy as np
from numpy.typing import ArrayLike

from fastrec_kernels.behavior.search import first_at_least, scramble
from fastrec_kernels.cpu.jit import helper, jit

MAX_DRAWS = 64  # after which the last draw stands: the pool may hold nothing but the user's own basket


def draw_negatives(
    offsets: np.ndarray,
    item: np.ndarray,
    time: np.ndarray,
    row_item: np.ndarray,
    pool: ArrayLike,
    rows: np.ndarray,
    users: np.ndarray,
    times: np.ndarray,
    seed: int,
) -> np.ndarray:
    """For each row, draw an entry of `pool` whose `row_item` the row's user does not touch at exactly its time.

    The draws are a hash of the seed and the row, so they do not depend on batches, workers or ranks.
    """
    pool = np.asarray(pool)
    if len(rows) and (pool.ndim != 1 or pool.dtype.kind not in "iu" or not len(pool)):
        raise ValueError("the pool of negatives must be a one-dimensional array of row numbers, and not empty")
    drawn = np.empty(len(rows), np.int64)
    if len(rows) and not _draw(offsets, item, time, row_item, pool, rows, users, times, np.uint64(seed % 2**64), drawn):
        raise ValueError(f"the pool of negatives holds a row outside 0 to {len(row_item) - 1}")
    return drawn


@jit
def _draw(
    offsets: np.ndarray,
    item: np.ndarray,
    time: np.ndarray,
    row_item: np.ndarray,
    pool: np.ndarray,
    rows: np.ndarray,
    users: np.ndarray,
    times: np.ndarray,
    seed: np.uint64,
    drawn: np.ndarray,
) -> bool:
    """The pool is checked only where it is drawn from, since it may be far larger than the batch."""
    for i in range(len(rows)):
        end = offsets[users[i] + 1]
        start = first_at_least(time, offsets[users[i]], end, times[i])
        stop = first_at_least(time, start, end, times[i] + 1)
        state = scramble(scramble(seed) + np.uint64(rows[i]))
        for _ in range(MAX_DRAWS):
            state = scramble(state)
            drawn[i] = pool[state % np.uint64(len(pool))]
            if not 0 <= drawn[i] < len(row_item):
                return False
            if not _holds(item, start, stop, row_item[drawn[i]]):
                break
    return True


@helper
def _holds(item: np.ndarray, start: int, stop: int, wanted: int) -> bool:
    position = first_at_least(item, start, stop, wanted)  # events at one time are sorted by item
    return position < stop and item[position] == wanted
