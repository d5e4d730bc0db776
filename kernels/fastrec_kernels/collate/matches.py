"""Where a key and a candidate of the same sample have the same code."""

import numpy as np

from fastrec_kernels.cpu.jit import jit, parallel, share_segments, task_count


def find_matches(offsets: np.ndarray, codes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return n * C + c for every key n whose code [N] is that of candidate c of its sample, in `wanted` [B, C]."""
    tasks = task_count(len(codes) * wanted.shape[1] * 0.3)
    starts = np.zeros(wanted.size + 1, np.int64)
    parallel(_count, tasks, offsets, codes, wanted, starts)
    starts = starts.cumsum()
    pairs = np.empty(starts[-1], np.int64)
    parallel(_list, tasks, offsets, codes, wanted, starts, pairs)
    return pairs


@jit
def _count(
    task: int, tasks: int, offsets: np.ndarray, codes: np.ndarray, wanted: np.ndarray, counts: np.ndarray
) -> None:
    first, last = share_segments(offsets, task, tasks)
    candidates = wanted.shape[1]
    for sample in range(first, last):
        for candidate in range(candidates):
            code, count = wanted[sample, candidate], 0
            for key in range(np.uint64(offsets[sample]), np.uint64(offsets[sample + 1])):
                count += codes[key] == code
            counts[sample * candidates + candidate + 1] = count


@jit
def _list(
    task: int,
    tasks: int,
    offsets: np.ndarray,
    codes: np.ndarray,
    wanted: np.ndarray,
    starts: np.ndarray,
    pairs: np.ndarray,
) -> None:
    first, last = share_segments(offsets, task, tasks)
    candidates = wanted.shape[1]
    for sample in range(first, last):
        for candidate in range(candidates):
            code, key = wanted[sample, candidate], offsets[sample + 1]
            for place in range(starts[sample * candidates + candidate], starts[sample * candidates + candidate + 1]):
                key -= 1  # newest first, which is where a repeated item tends to be
                while codes[np.uint64(key)] != code:
                    key -= 1
                pairs[place] = key * candidates + candidate
