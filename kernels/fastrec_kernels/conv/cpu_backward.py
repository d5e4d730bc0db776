"""The convolution's backward pass on the CPU.

For each word and tap, the gradients of the outputs that read it are summed first. Two matrix products a word then give
the gradients of its vector and of the filters. Where no rows can be shared, each row is a word of its own.
"""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.conv.cpu_dropout import Draw, draws, drop
from fastrec_kernels.conv.cpu_forward import first_column
from fastrec_kernels.conv.dropout import Dropout, scale
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share_segments, task_count
from fastrec_kernels.cpu.matmul import accumulate, matmul, product_nanoseconds, row_step
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.cpu.panels import pack, sum_transposed
from fastrec_kernels.cpu.tile import BLOCK
from fastrec_kernels.cpu.vector import Vector, buffer, load, load_whole, prefetch, splat, store, store_whole, where
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, NO_ROWS, Groups, array_or, floats, source_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient


@helper
def through_relu(out: np.ndarray, d_out: np.ndarray, place: int, j: int) -> Vector:
    """Dropout left a zero where it struck, so the output alone tells where the gradient passes."""
    return where(load(out, (place, j)) <= 0, 0, load(d_out, (place, j)))


@jit
def _backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    words: np.ndarray,
    offsets: np.ndarray,
    members: np.ndarray,
    costs: np.ndarray,
    neighbours: np.ndarray,
    window: int,
    weight: np.ndarray,
    before: Draw,
    gain: float,
    out: np.ndarray,
    d_out: np.ndarray,
    out_index: np.ndarray,
    d_values: np.ndarray,
    d_index: np.ndarray,
    d_weights: np.ndarray,
    d_biases: np.ndarray,
) -> None:
    """Word w is `values[words[w]]`, in rows `members[offsets[w]:offsets[w + 1]]`. Each task sums its own parameters."""
    dim, filters = values.shape[1], out.shape[1]
    centre, last_column = (window - 1) // 2, neighbours.shape[1] - 1 - first_column(neighbours, window)
    first, last = share_segments(costs, task, tasks)
    most, is_read = min(BLOCK, last - first), np.empty(BLOCK, np.bool_)
    gathered, sums = buffer(most, dim), buffer(most, row_step(window * filters + LANES))
    for start in range(first, max(last, first + 1), BLOCK):  # at least once, to set `d_weights`
        count = min(BLOCK, last - start)
        x, d_table = gathered[:count], sums[:count]
        for i in range(count):
            is_read[i] = False
            for member in range(offsets[start + i], offsets[start + i + 1]):
                row, begun = source_of(members, member), member > offsets[start + i]
                coming = source_of(out_index, source_of(members, min(member + 2, len(neighbours) - 1))) + centre
                for tap in range(window):
                    reader = neighbours[row, last_column - tap]
                    place = source_of(out_index, max(reader, 0))
                    for j in range(0, filters, LANES):
                        prefetch(out, (coming - tap, j))
                        prefetch(d_out, (coming - tap, j))
                        at = i, tap * filters + j
                        d_z = gain * through_relu(out, d_out, place, j) if reader >= 0 else splat(0)
                        store_whole(d_table, at, load_whole(d_table, at) + d_z if begun else d_z)
                if neighbours[row, last_column - centre] < 0:  # a row that is not kept has the bias alone
                    for j in range(0, filters, LANES):
                        d_z = gain * through_relu(out, d_out, source_of(out_index, row), j)
                        store(d_biases, (task, j), load(d_biases, (task, j)) + d_z)
                else:
                    is_read[i] = True
        for j in range(0, filters, LANES):
            d_bias = splat(0)
            for i in range(count):
                d_bias += load_whole(d_table, (i, centre * filters + j))
            store(d_biases, (task, j), load(d_biases, (task, j)) + d_bias)
        if len(d_weights):  # padding that nothing reads may hold NaN
            for i in range(count):
                source = source_of(words, start + i)
                for j in range(0, dim, LANES):
                    store(x, (i, j), drop(load(values, (source, j)), before, start + i, j) if is_read[i] else splat(0))
            accumulate(x.T, d_table, d_weights[task], start > first)
        if len(d_values):
            matmul(d_table[:, : window * filters], weight, x, None)
            for i in range(count):
                place = source_of(d_index, start + i)
                for j in range(0, dim, LANES):
                    store(d_values, (place, j), drop(load(x, (i, j)), before, start + i, j))


def _pack_for_values(weight: Tensor) -> np.ndarray:
    """[F, E, window] -> [window * F, E], packed."""
    filters, dim, window = weight.shape
    turned = floats(dim * window, filters).numpy()
    sum_transposed(weight.numpy().reshape(1, filters, -1), turned)
    return pack(turned.reshape(dim, -1).T)


def conv_backward(
    groups: Groups | None,
    rows: Rows,
    neighbours: Tensor,
    weight: Tensor,
    dropout: Dropout,
    out: Rows,
    d_out: Tensor,
    want_values: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    filters, dim, window = weight.shape
    index, d_rows = array_or(rows.index, NO_INDEX), None
    if groups:
        words, offsets, members, _ = groups
        # In units of one row's gather, which is bound by memory.
        costs = offsets + np.arange(len(offsets)) * (dim // 24)
        if want_values:
            d_rows = Rows(floats(*rows.values.shape).zero_(), torch.from_numpy(words), rows.offsets)
    else:
        words, offsets, members = index, np.arange(rows.size + 1), NO_INDEX
        costs, d_rows = offsets, new_gradient(rows, "numba") if want_values else None
    count = len(offsets) - 1
    tasks = task_count(window * (2 * product_nanoseconds(count, dim, filters) + rows.size * filters / 4))
    d_weights = floats(tasks if want_weight else 0, dim, window * filters).numpy()
    d_biases = np.zeros((tasks, filters), np.float32)
    parallel(
        _backward,
        tasks,
        rows.values.numpy(),
        words,
        offsets,
        members,
        costs,
        neighbours.numpy(),
        window,
        _pack_for_values(weight) if want_values else NO_FLOATS,
        draws(dropout)[0],
        scale(dropout.after),
        out.values.numpy(),
        d_out.numpy(),
        array_or(out.index, NO_INDEX),
        NO_ROWS if d_rows is None else on_huge_pages(d_rows.values).numpy(),
        NO_INDEX if d_rows is None else array_or(d_rows.index, NO_INDEX),
        d_weights,
        d_biases,
    )
    d_values = d_weight = None
    if d_rows is not None:
        d_values = d_rows.values if groups else collect_gradient(rows, d_rows, "numba")
    if want_weight:
        d_weight = floats(filters, dim, window)
        sum_transposed(d_weights.reshape(tasks, -1, filters), d_weight.numpy().reshape(filters, -1))
    return d_values, d_weight, torch.from_numpy(d_biases.sum(0))
