"""The convolution's forward pass on the CPU.

An output row is the bias plus one product for each tap: a neighbouring row times that tap's filters. The products of
a word that occurs more than once are computed beforehand, into the word table. The others are computed block by
block, into rows of the same table that each task reuses.
"""

import numpy as np
from torch import Tensor

from fastrec_kernels.conv.cpu_dropout import Draw, draws, drop
from fastrec_kernels.conv.dropout import Dropout
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.matmul import BLOCK, gather_rows, matmul, pack_taps, padded, product_nanoseconds, scratch
from fastrec_kernels.cpu.vector import load, load_whole, maximum, store
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_INDEX, array_or, floats, group, source_of

Array = np.ndarray

MAX_BLOCK = 1024  # output rows at a time, where most products come from the word table


@helper
def first_column(neighbours: Array, window: int) -> int:
    """The column of `neighbours` that tap 0 reads."""
    return neighbours.shape[1] // 2 - (window - 1) // 2


def shares_words(rows: Rows, dropout: Dropout) -> bool:
    """Whether several rows can be the same vector."""
    return rows.index is not None and not rows.masked and not dropout.before


@jit
def _fill_table(
    task: int, tasks: int, values: Array, words: Array, weight: Array, gathered: Array, table: Array
) -> None:
    first, last = share(len(words), task, tasks)
    for start in range(first, last, BLOCK):
        x = gather_rows(values, words, start, min(start + BLOCK, last), gathered[task])
        for tap in range(len(weight)):
            matmul(x, weight[tap], table[start : start + len(x), tap], None)


@helper
def _block_end(entries: Array, start: int, last: int, window: int) -> int:
    """The end of a block in which each tap has at most BLOCK products to compute."""
    if len(entries) == 0 or window > BLOCK // 2:
        return min(start + BLOCK, last)
    stop, fresh = start, window // 2  # a tap reaches this many rows outside the block
    while stop < min(start + MAX_BLOCK, last) and fresh < BLOCK:
        fresh += entries[stop] < 0
        stop += 1
    return stop


@jit
def _convolve(
    task: int,
    tasks: int,
    values: Array,
    index: Array,
    neighbours: Array,
    entries: Array,
    weight: Array,
    bias: Array,
    before: Draw,
    after: Draw,
    gathered: Array,
    table: Array,
    out: Array,
    out_index: Array,
) -> None:
    """`entries` [N] is each row's place in the word table, or -1; it is empty where no word repeats."""
    window, x = len(weight), gathered[task]
    own, zeros = len(table) - 1 - (task + 1) * len(x), len(table) - 1
    terms = np.empty((MAX_BLOCK, window), np.int64)
    start, last = share(len(neighbours), task, tasks)
    while start < last:
        stop = _block_end(entries, start, last, window)
        for tap in range(window):
            count, column = 0, first_column(neighbours, window) + tap
            for row in range(start, stop):
                other = neighbours[row, column]
                if other < 0:
                    terms[row - start, tap] = zeros
                elif len(entries) and entries[other] >= 0:
                    terms[row - start, tap] = entries[other]
                else:
                    terms[row - start, tap], source = own + count, source_of(index, other)
                    for j in range(0, x.shape[1], LANES):
                        store(x, (count, j), drop(load(values, (source, j)), before, other, j))
                    count += 1
            matmul(x[:count], weight[tap], table[own : own + count, tap], None)
        for row in range(start, stop):
            place = source_of(out_index, row)
            for j in range(0, len(bias), LANES):
                z = load(bias, j)
                for tap in range(window):
                    z += load_whole(table, (terms[row - start, tap], tap, j))
                store(out, (place, j), drop(maximum(z, 0), after, row, j))
        start = stop


def _repeated_words(rows: Rows) -> tuple[Array, Array]:
    """The rows of `values` that are used more than once, and each row's place among them or -1."""
    groups = group(array_or(rows.index, NO_INDEX), rows.values.shape[0])
    repeats = groups.offsets[1:] - groups.offsets[:-1] > 1
    return groups.sources[repeats], (repeats.cumsum() * repeats - 1)[groups.of_row]


def conv(rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, dropout: Dropout, out: Rows) -> None:
    size, (filters, dim, window) = rows.size, weight.shape
    words, entries = _repeated_words(rows) if shares_words(rows, dropout) else (NO_INDEX, NO_INDEX)
    tasks = task_count(product_nanoseconds(size, dim, filters) * window)
    values, packed, gathered = rows.values.numpy(), pack_taps(weight.numpy()), scratch(tasks, min(BLOCK, size), dim)
    table = floats(len(words) + tasks * gathered.shape[1] + 1, window, padded(filters)).numpy()
    table[-1] = 0
    if len(words):
        table_tasks = min(tasks, task_count(product_nanoseconds(len(words), dim, filters) * window))
        parallel(_fill_table, table_tasks, values, words, packed, gathered, table)
    parallel(
        _convolve,
        tasks,
        values,
        array_or(rows.index, NO_INDEX),
        neighbours.numpy(),
        entries if len(words) else NO_INDEX,
        packed,
        bias.numpy(),
        *draws(dropout),
        gathered,
        table,
        out.values.numpy(),
        array_or(out.index, NO_INDEX),
    )
