"""The convolution's forward pass on the CPU.

An output row is the bias plus one product for each tap: a neighbouring row times that tap's filters. The direct form
lays each window's rows side by side and multiplies once. In the word-table form the products of a word that occurs more
than once are computed beforehand; the others are computed block by block, into rows of the table that each task reuses.
"""

import numpy as np
from torch import Tensor

from fastrec_kernels.conv.cpu_dropout import Draw, draws, drop
from fastrec_kernels.conv.dropout import Dropout
from fastrec_kernels.cpu.host import LANES, LINE
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.matmul import gather_rows, matmul, product_nanoseconds
from fastrec_kernels.cpu.panels import pack_taps
from fastrec_kernels.cpu.tile import BLOCK
from fastrec_kernels.cpu.vector import buffer, load, load_whole, maximum, padded, prefetch, splat, store, store_whole
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_INDEX, Groups, array_or, floats, group, source_of

MAX_BLOCK = 1024  # output rows at a time, where most products come from the word table
MIN_TABLE_WEIGHT = 2048  # elements. With fewer, a product costs less than looking it up
MAX_DISTINCT_SHARE = 0.9


@helper
def first_column(neighbours: np.ndarray, window: int) -> int:
    """The column of `neighbours` that tap 0 reads."""
    return neighbours.shape[1] // 2 - (window - 1) // 2


def repeated_words(rows: Rows, weight: Tensor, dropout: Dropout) -> Groups | None:
    """The rows grouped by word, or None where the word table would be wrong or would save too little."""
    if rows.index is None or rows.masked or dropout.before or weight.numel() < MIN_TABLE_WEIGHT:
        return None
    groups = group(rows.index.numpy(), rows.values.shape[0])
    return groups if len(groups.sources) < MAX_DISTINCT_SHARE * rows.size else None


@helper
def activate(z: np.ndarray, start: int, after: Draw, out: np.ndarray, out_index: np.ndarray) -> None:
    """ReLU and dropout of the output rows from `start` on."""
    for i in range(len(z)):
        place = source_of(out_index, start + i)
        for j in range(0, out.shape[1], LANES):
            store(out, (place, j), drop(maximum(load(z, (i, j)), 0), after, start + i, j))


@jit
def _convolve_rows(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    neighbours: np.ndarray,
    window: int,
    weight: np.ndarray,
    bias: np.ndarray,
    before: Draw,
    after: Draw,
    out: np.ndarray,
    out_index: np.ndarray,
) -> None:
    first, last = share(len(neighbours), task, tasks)
    dim, column, most = values.shape[1], first_column(neighbours, window), min(BLOCK, last - first)
    windows, sums = buffer(most, padded(window * dim + LANES)), buffer(most, len(bias))
    for start in range(first, last, BLOCK):
        count = min(BLOCK, last - start)
        for i in range(count):
            for tap in range(window):  # each writes over what the one before it spilled
                other = neighbours[start + i, column + tap]
                source = source_of(index, max(other, 0))
                for j in range(0, dim, LANES):
                    x = drop(load(values, (source, j)), before, other, j) if other >= 0 else splat(0)
                    store_whole(windows, (i, tap * dim + j), x)
        z = sums[:count] if len(out_index) else out[start : start + count]
        matmul(windows[:count, : window * dim], weight, z, bias)
        activate(z, start, after, out, out_index)


@jit
def _fill_table(
    task: int, tasks: int, values: np.ndarray, words: np.ndarray, weight: np.ndarray, table: np.ndarray
) -> None:
    first, last = share(len(words), task, tasks)
    gathered = buffer(BLOCK, values.shape[1])
    for start in range(first, last, BLOCK):
        x = gather_rows(values, words, start, min(start + BLOCK, last), gathered)
        for tap in range(len(weight)):
            matmul(x, weight[tap], table[start : start + len(x), tap], None)


@helper
def _block_end(entries: np.ndarray, start: int, last: int) -> int:
    stop, single = start, 0
    while stop < min(start + MAX_BLOCK, last) and single < BLOCK:
        single += entries[stop] < 0
        stop += 1
    return stop


@jit
def _convolve_words(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    neighbours: np.ndarray,
    entries: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    after: Draw,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    """`entries` [N] is each row's place in the word table, or -1. After the words come each task's rows, then zeros."""
    window, zeros = len(weight), len(table) - 1
    own, x = zeros - (task + 1) * (BLOCK + window), buffer(BLOCK + window, values.shape[1])
    terms = np.empty((MAX_BLOCK, window), np.int64)
    start, last = share(len(neighbours), task, tasks)
    while start < last:
        stop = _block_end(entries, start, last)
        for row in range(start, stop):
            for j in range(0, x.shape[1] if entries[row] < 0 else 0, LINE):
                prefetch(values, (index[row], j))
        for tap in range(window):
            count, column = 0, first_column(neighbours, window) + tap
            for row in range(start, stop):
                other = neighbours[row, column]
                entry = entries[other] if other >= 0 else zeros
                if entry < 0:
                    for j in range(0, x.shape[1], LANES):
                        store(x, (count, j), load(values, (index[other], j)))
                    entry = own + count
                    count += 1
                terms[row - start, tap] = entry
            matmul(x[:count], weight[tap], table[own : own + count, tap], None)
        for row in range(start, stop):
            for j in range(0, len(bias), LANES):
                z = load(bias, j)
                prefetch(out, (row + 2, j))
                for tap in range(window):
                    prefetch(table, (terms[min(row + 2, stop - 1) - start, tap], tap, j))
                    z += load_whole(table, (terms[row - start, tap], tap, j))
                store(out, (row, j), drop(maximum(z, 0), after, row, j))
        start = stop


def conv(
    groups: Groups | None, rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, dropout: Dropout, out: Rows
) -> None:
    size, (filters, dim, window) = rows.size, weight.shape
    tasks = task_count(product_nanoseconds(size, window * dim, filters))
    values, index, (before, after) = rows.values.numpy(), array_or(rows.index, NO_INDEX), draws(dropout)
    source = values, index, neighbours.numpy()
    packed = pack_taps(weight.numpy(), stacked=groups is None)
    if groups is None:
        target = out.values.numpy(), array_or(out.index, NO_INDEX)
        parallel(_convolve_rows, tasks, *source, window, packed, bias.numpy(), before, after, *target)
        return
    repeats = groups.offsets[1:] - groups.offsets[:-1] > 1
    words, entries = groups.sources[repeats], (repeats.cumsum() * repeats - 1)[groups.of_row]
    table = floats(len(words) + tasks * (BLOCK + window) + 1, window, padded(filters)).numpy()
    table[-1] = 0
    parallel(_fill_table, tasks, values, words, packed, table)
    parallel(_convolve_words, tasks, *source, entries, packed, bias.numpy(), after, table, out.values.numpy())
