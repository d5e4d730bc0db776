"""The convolution's backward pass on the CPU.

For each word and tap, the gradients of the outputs that read it are summed first. Two matrix products a word then give
the gradients of its vector and of the filters. Where no rows can be shared, each row is a word of its own.
"""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.conv.cpu_dropout import Draw, draws, drop
from fastrec_kernels.conv.cpu_forward import first_column, shares_words
from fastrec_kernels.conv.dropout import Dropout, scale
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share_segments, task_count
from fastrec_kernels.cpu.matmul import BLOCK, matmul, pack, product_nanoseconds, row_step, scratch, transpose
from fastrec_kernels.cpu.vector import Vector, load, load_whole, splat, store, store_whole, where
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, array_or, floats, group, source_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient

Array = np.ndarray


@helper
def _through_relu(out: Array, d_out: Array, place: int, j: int) -> Vector:
    """Dropout left a zero where it struck, so the output alone tells where the gradient passes."""
    return where(load(out, (place, j)) <= 0, 0, load(d_out, (place, j)))


@jit
def _backward(
    task: int,
    tasks: int,
    values: Array,
    words: Array,
    offsets: Array,
    members: Array,
    costs: Array,
    neighbours: Array,
    window: int,
    weight: Array,
    before: Draw,
    gain: float,
    out: Array,
    d_out: Array,
    out_index: Array,
    buffers: Array,
    d_tables: Array,
    d_values: Array,
    d_index: Array,
    d_weights: Array,
    d_biases: Array,
) -> None:
    """Word w is `values[words[w]]`, in rows `members[offsets[w]:offsets[w + 1]]`. Each task sums its own parameters."""
    dim, filters = values.shape[1], out.shape[1]
    centre, last_column = (window - 1) // 2, neighbours.shape[1] - 1 - first_column(neighbours, window)
    first, last = share_segments(costs, task, tasks)
    for start in range(first, last, BLOCK):
        count = min(BLOCK, last - start)
        x, d_table = buffers[task, :count], d_tables[task, :count]
        for i in range(count):
            for j in range(0, d_table.shape[1], LANES):
                store_whole(d_table, (i, j), 0)
            for member in range(offsets[start + i], offsets[start + i + 1]):
                row = source_of(members, member)
                for tap in range(window):
                    reader = neighbours[row, last_column - tap]
                    if reader >= 0:
                        place = source_of(out_index, reader)
                        for j in range(0, filters, LANES):
                            at = i, tap * filters + j
                            d_z = gain * _through_relu(out, d_out, place, j)
                            store_whole(d_table, at, load_whole(d_table, at) + d_z)
                    elif tap == centre:  # a row that is not kept has the bias alone
                        for j in range(0, filters, LANES):
                            d_z = gain * _through_relu(out, d_out, source_of(out_index, row), j)
                            store(d_biases, (task, j), load(d_biases, (task, j)) + d_z)
        for j in range(0, filters, LANES):
            d_bias = splat(0)
            for i in range(count):
                d_bias += load_whole(d_table, (i, centre * filters + j))
            store(d_biases, (task, j), load(d_biases, (task, j)) + d_bias)
        if len(d_weights):
            for i in range(count):
                source = source_of(words, start + i)
                for j in range(0, dim, LANES):
                    store(x, (i, j), drop(load(values, (source, j)), before, start + i, j))
            matmul(x.T, d_table, d_weights[task], d_weights[task])
        if len(d_values):
            matmul(d_table[:, : window * filters], weight, x, None)
            for i in range(count):
                place = source_of(d_index, start + i)
                for j in range(0, dim, LANES):
                    store(d_values, (place, j), drop(load(x, (i, j)), before, start + i, j))


def _pack_for_values(weight: Tensor) -> Array:
    """[F, E, window] -> [window * F, E], packed."""
    filters, dim, window = weight.shape
    turned = scratch(dim * window, filters)
    transpose(weight.numpy().reshape(filters, -1), turned)
    return pack(turned.reshape(dim, -1).T)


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
    filters, dim, window = weight.shape
    index, d_rows = array_or(rows.index, NO_INDEX), None
    if shared := shares_words(rows, dropout):
        words, offsets, members, _ = group(index, rows.values.shape[0])
        # In units of one row's gather, which is bound by memory.
        costs = offsets + np.arange(len(offsets)) * (dim // 24)
        if want_values:
            d_rows = Rows(torch.zeros_like(rows.values), torch.from_numpy(words), rows.offsets)
    else:
        words, offsets, members = index, np.arange(rows.size + 1), NO_INDEX
        costs, d_rows = offsets, new_gradient(rows) if want_values else None
    count = len(offsets) - 1
    tasks = task_count(window * (2 * product_nanoseconds(count, dim, filters) + rows.size * filters / 4))
    d_weights = weight.new_zeros(tasks if want_weight else 0, dim, window * filters)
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
        scratch(tasks, min(BLOCK, count), dim),
        scratch(tasks, min(BLOCK, count), row_step(window * filters + LANES)),
        NO_FLOATS.reshape(0, dim) if d_rows is None else d_rows.values.numpy(),
        NO_INDEX if d_rows is None else array_or(d_rows.index, NO_INDEX),
        d_weights.numpy(),
        d_biases,
    )
    d_values = d_weight = None
    if d_rows is not None:
        d_values = d_rows.values if shared else collect_gradient(rows, d_rows, "numba")
    if want_weight:
        d_weight = floats(filters, dim, window)
        summed = d_weights.sum(0) if tasks > 1 else d_weights
        transpose(summed.numpy().reshape(-1, filters), d_weight.numpy().reshape(filters, -1))
    return d_values, d_weight, torch.from_numpy(d_biases.sum(0))
