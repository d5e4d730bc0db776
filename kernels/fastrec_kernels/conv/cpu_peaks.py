"""The backward pass of a convolution and its maximum over time, on the CPU.

One row of each sequence takes a filter's gradient, so the work grows with the sequences and not with their rows.
"""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.conv.cpu_forward import first_column
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import jit, parallel, share, task_count
from fastrec_kernels.cpu.vector import load, store
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_INDEX, array_or, floats, source_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient


@jit
def _backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    neighbours: np.ndarray,
    taps: np.ndarray,
    firsts: np.ndarray,
    d_z: np.ndarray,
    d_values: np.ndarray,
    d_index: np.ndarray,
    d_taps: np.ndarray,
) -> None:
    """taps [F, window, E]. Each task has its own sequences, and its own sum in `d_taps`."""
    filters, window, dim = taps.shape
    column, d_own = first_column(neighbours, window), d_taps[task]
    start, stop = share(len(firsts), task, tasks)
    for b in range(start, stop):
        for f in range(filters):
            d = d_z[b, f]
            for tap in range(window if d != 0 else 0):
                other = neighbours[firsts[b, f], column + tap]
                if other < 0:
                    continue
                source, place = source_of(index, other), source_of(d_index, other)
                for j in range(0, dim, LANES):
                    store(d_own, (f, tap, j), load(d_own, (f, tap, j)) + d * load(values, (source, j)))
                    store(d_values, (place, j), load(d_values, (place, j)) + d * load(taps, (f, tap, j)))


def peaks_backward(
    rows: Rows, neighbours: Tensor, weight: Tensor, peaks: Tensor, firsts: Tensor, d_peaks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the values, the weight and the bias."""
    d_z = torch.where(peaks <= 0, 0.0, d_peaks)  # ReLU, and the sequences with no row
    taps, d_rows = weight.mT.contiguous(), new_gradient(rows, "numba")
    d_rows.values.zero_()
    tasks = task_count(rows.batch * weight.numel() / 8)
    d_taps = floats(tasks, *taps.shape).zero_()
    source = rows.values.numpy(), array_or(rows.index, NO_INDEX), neighbours.numpy(), taps.numpy()
    target = d_rows.values.numpy(), array_or(d_rows.index, NO_INDEX), d_taps.numpy()
    parallel(_backward, tasks, *source, firsts.numpy(), d_z.numpy(), *target)
    return collect_gradient(rows, d_rows, "numba"), d_taps.sum(0).mT, d_z.sum(0)
