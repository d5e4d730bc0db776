"""Which time window and which category group each key falls in."""

import numpy as np

from fastrec_kernels.behavior.search import first_at_least
from fastrec_kernels.cpu.jit import jit


def time_windows(
    offsets: np.ndarray, last_time: np.ndarray, times: np.ndarray, edges: np.ndarray, nested: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed rows of each window as start and stop, [B, len(edges) + 1], the newest window first.

    A sample's keys are sorted by last time, so a window is a range. Window w holds `edges[w - 1] < age <= edges[w]`,
    and a nested one `age <= edges[w]`.
    """
    bounds = np.empty((len(times), len(edges) + 2), np.int64)  # falling from the sample's last row to its first
    _find_bounds(offsets, last_time, times, edges, bounds)
    stop = np.repeat(bounds[:, :1], len(edges) + 1, axis=1) if nested else bounds[:, :-1]
    return bounds[:, 1:], stop


@jit
def _find_bounds(
    offsets: np.ndarray, last_time: np.ndarray, times: np.ndarray, edges: np.ndarray, bounds: np.ndarray
) -> None:
    for sample in range(len(times)):
        start, stop = offsets[sample], offsets[sample + 1]
        bounds[sample, 0], bounds[sample, -1] = stop, start
        for window in range(len(edges)):
            stop = first_at_least(last_time, start, stop, times[sample] - edges[window])
            bounds[sample, window + 1] = stop


def time_partition(offsets: np.ndarray, last_time: np.ndarray, times: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the int32 id of the disjoint window that holds each key."""
    start, stop = time_windows(offsets, last_time, times, edges)
    oldest_first = np.arange(len(edges), -1, -1, dtype=np.int32)
    return np.repeat(np.tile(oldest_first, len(times)), (stop - start)[:, ::-1].ravel())


def frequent_groups(category: np.ndarray, categories: int, groups: int) -> np.ndarray:
    """Give each of the `groups` most frequent categories a group, from 0, and all others the group `groups`.

    Equal counts go to the lower code. A category that never occurs is among the others.
    """
    counts = np.bincount(category, minlength=categories)
    frequent = np.argsort(-counts, kind="stable")[: min(groups, np.count_nonzero(counts))]
    group = np.full(categories, groups, np.int32)
    group[frequent] = np.arange(len(frequent))
    return group
