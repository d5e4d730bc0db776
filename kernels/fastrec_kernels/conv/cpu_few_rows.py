"""The convolution of a few rows with many filters, on the CPU.

Rearranging the filters would cost more than using them. So the windows are brought into the filters' order instead,
with the taps of each feature side by side, and both passes are plain matrix products.
"""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.conv.cpu_backward import through_relu
from fastrec_kernels.conv.cpu_dropout import Draw, draws, drop
from fastrec_kernels.conv.cpu_forward import activate, first_column
from fastrec_kernels.conv.dropout import Dropout, scale
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import jit
from fastrec_kernels.cpu.panels import LARGE_WEIGHT, product
from fastrec_kernels.cpu.vector import buffer, load, splat, store
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_INDEX, array_or, floats, source_of


def suits(rows: Rows, weight: Tensor) -> bool:
    return 0 < 4 * rows.size <= weight.shape[0] and weight.numel() >= LARGE_WEIGHT


@jit
def _unfold(values: np.ndarray, index: np.ndarray, neighbours: np.ndarray, window: int, before: Draw) -> np.ndarray:
    dim = values.shape[1]
    windows, x = buffer(len(neighbours), dim * window), buffer(1, dim)[0]
    for row in range(len(neighbours)):
        for tap in range(window):
            other = neighbours[row, first_column(neighbours, window) + tap]
            for j in range(0, dim, LANES):
                store(
                    x, j, drop(load(values, (source_of(index, other), j)), before, other, j) if other >= 0 else splat(0)
                )
            for j in range(dim):
                windows[row, np.uintp(j * window + tap)] = x[j]
    return windows


@jit
def _fold(
    d_windows: np.ndarray, index: np.ndarray, neighbours: np.ndarray, window: int, before: Draw, d_values: np.ndarray
) -> None:
    dim = d_values.shape[1]
    d_x = buffer(1, dim)[0]
    for row in range(len(neighbours)):
        for tap in range(window):
            other = neighbours[row, first_column(neighbours, window) + tap]
            if other < 0:
                continue
            for j in range(dim):
                d_x[j] = d_windows[row, np.uintp(j * window + tap)]
            for j in range(0, dim, LANES):
                at = source_of(index, other), j
                store(d_values, at, load(d_values, at) + drop(load(d_x, j), before, other, j))


@jit
def _activate(z: np.ndarray, after: Draw, out: np.ndarray, out_index: np.ndarray) -> None:
    activate(z, 0, after, out, out_index)


@jit
def _deactivate(size: int, gain: float, out: np.ndarray, d_out: np.ndarray, out_index: np.ndarray) -> np.ndarray:
    d_z = buffer(size, out.shape[1])
    for row in range(size):
        for j in range(0, out.shape[1], LANES):
            store(d_z, (row, j), gain * through_relu(out, d_out, source_of(out_index, row), j))
    return d_z


def conv(rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, dropout: Dropout, out: Rows) -> None:
    (filters, _, window), (before, after) = weight.shape, draws(dropout)
    windows = _unfold(rows.values.numpy(), array_or(rows.index, NO_INDEX), neighbours.numpy(), window, before)
    z = np.empty((len(windows), filters), np.float32)
    product(windows, weight.numpy().reshape(filters, -1).T, z, bias.numpy())
    _activate(z, after, out.values.numpy(), array_or(out.index, NO_INDEX))


def conv_backward(
    rows: Rows,
    neighbours: Tensor,
    weight: Tensor,
    dropout: Dropout,
    out: Rows,
    d_out: Tensor,
    want_values: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    (filters, dim, window), d_values, d_weight = weight.shape, None, None
    folding = array_or(rows.index, NO_INDEX), neighbours.numpy(), window, draws(dropout)[0]
    d_z = _deactivate(rows.size, scale(dropout.after), out.values.numpy(), d_out.numpy(), array_or(out.index, NO_INDEX))
    if want_weight:
        d_weight = floats(filters, dim, window)
        product(d_z.T, _unfold(rows.values.numpy(), *folding), d_weight.numpy().reshape(filters, -1))
    if want_values:
        d_values, d_windows = floats(*rows.values.shape).zero_(), np.empty((rows.size, dim * window), np.float32)
        product(d_z, weight.numpy().reshape(filters, -1), d_windows)
        _fold(d_windows, *folding, d_values.numpy())
    return d_values, d_weight, torch.from_numpy(d_z.sum(0))
