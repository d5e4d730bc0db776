"""A byte for each key: its bucket or its partition."""

import numpy as np

from fastrec_kernels.cpu.jit import jit, parallel, share, share_segments, task_count


def age_bins(offsets: np.ndarray, last_time: np.ndarray, times: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Write to `out` [N] how many of the rising `edges` each key's age exceeds. A sample's keys come oldest first."""
    parallel(_age_bins, task_count(len(out) * 0.7), offsets, last_time, times, edges, out)


def table_bins(values: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Write `table[values]` to `out` [N]. A value past the end of the table takes its last entry."""
    parallel(_table_bins, task_count(len(out) * 0.5), values, table, out)


@jit
def _age_bins(
    task: int,
    tasks: int,
    offsets: np.ndarray,
    last_time: np.ndarray,
    times: np.ndarray,
    edges: np.ndarray,
    out: np.ndarray,
) -> None:
    first, last = share_segments(offsets, task, tasks)
    for sample in range(first, last):
        key, stop = np.uint64(offsets[sample]), np.uint64(offsets[sample + 1])  # unsigned: no test for wrap-around
        for passed in range(len(edges), -1, -1):
            before = times[sample] - edges[passed - 1] if passed else times[sample]
            while key < stop and last_time[key] < before:
                out[key] = passed
                key += np.uint64(1)


@jit
def _table_bins(task: int, tasks: int, values: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    start, stop = share(len(values), task, tasks)
    for key in range(np.uint64(start), np.uint64(stop)):
        out[key] = table[np.uint32(min(values[key], len(table) - 1))]
