"""Finding, collapsing and expanding runs on the CPU."""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.vector import load, store
from fastrec_kernels.rows.cpu import floats

_NO_MASK = np.empty((0, 0), np.bool_)


@helper
def _run_length(x: np.ndarray, mask: np.ndarray, b: int, first: int, step: int) -> int:
    count = 1
    while count < x.shape[1]:
        position, differs = first + count * step, False
        for j in range(x.shape[2]):
            differs |= x[b, position, j] != x[b, first, j]
        if differs or (len(mask) and mask[b, position] != mask[b, first]):
            break
        count += 1
    return count


@jit
def _find(task: int, tasks: int, x: np.ndarray, mask: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
    first, last = share(len(x), task, tasks)
    length = x.shape[1]
    for b in range(first, last):
        leading, trailing = _run_length(x, mask, b, 0, 1), _run_length(x, mask, b, length - 1, -1)
        starts[b], counts[b] = (0, leading) if leading > trailing else (length - trailing, trailing)


def find(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    starts, counts = np.empty((2, len(x)), np.int64)
    valid = _NO_MASK if mask is None else mask.numpy()
    parallel(_find, task_count(x.numel() / 8), x.numpy(), valid, starts, counts)
    offsets = np.concatenate([[0], np.cumsum(x.shape[1] + 1 - counts)])
    return torch.from_numpy(starts), torch.from_numpy(counts), torch.from_numpy(offsets)


@jit
def _collapse(
    task: int,
    tasks: int,
    x: np.ndarray,
    mask: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    copies: np.ndarray,
    repeated: np.ndarray,
) -> None:
    first, last = share(len(x), task, tasks)
    for b in range(first, last):
        for i in range(offsets[b + 1] - offsets[b]):
            row, position = offsets[b] + i, i if i <= starts[b] else i + counts[b] - 1
            masked = len(mask) > 0 and not mask[b, position]
            copies[row] = 0 if masked else counts[b] if i == starts[b] else 1
            for j in range(0, x.shape[2], LANES):
                store(values, (row, j), load(x, (b, position, j)))
        for j in range(0, x.shape[2], LANES):
            store(repeated, (b, j), load(x, (b, starts[b], j)))


def collapse(x: Tensor, mask: Tensor | None, runs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    size, dim = int(runs[2][-1]), x.shape[2]
    outputs = floats(size, dim), floats(size), floats(len(x), dim)
    valid, arrays = _NO_MASK if mask is None else mask.numpy(), (each.numpy() for each in (*runs, *outputs))
    parallel(_collapse, task_count(size * dim / 4), x.numpy(), valid, *arrays)
    return outputs


@jit
def _expand(
    task: int,
    tasks: int,
    d_values: np.ndarray,
    d_repeated: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    d_x: np.ndarray,
) -> None:
    first, last = share(len(d_x), task, tasks)
    for b in range(first, last):
        start, stop, part = starts[b], starts[b] + counts[b], np.float32(1 / counts[b])
        for position in range(d_x.shape[1]):
            row = offsets[b] + min(position, start) + max(position - stop + 1, 0)
            for j in range(0, d_x.shape[2], LANES):
                d = load(d_values, (row, j))
                if start <= position < stop:  # equal rows have equal gradients
                    d = (d + load(d_repeated, (b, j))) * part
                store(d_x, (b, position, j), d)


def expand(d_values: Tensor, d_repeated: Tensor, runs: tuple[Tensor, ...], length: int) -> Tensor:
    d_x = floats(len(d_repeated), length, d_values.shape[1])
    parallel(_expand, task_count(d_x.numel() / 4), *(each.numpy() for each in (d_values, d_repeated, *runs, d_x)))
    return d_x
