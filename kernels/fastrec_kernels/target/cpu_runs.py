"""Which pairs make up a block, and how they move between memory and the block.

A block is made of runs, each some consecutive keys of one sequence with one candidate.
"""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.vector import load, load_whole, splat, store, store_whole
from fastrec_kernels.rows.cpu import source_of
from fastrec_kernels.target.cpu_ahead import expect

# QUERY is b * C + c.
# AT is the run's place in the block. SOURCE is where its keys begin in `values`, or -1 if they lie apart.
QUERY, CANDIDATE, ROW, COUNT, AT, SOURCE = range(6)


class Runs(NamedTuple):
    table: np.ndarray  # a row for each run, with the columns above
    size: int
    pairs: int
    after: tuple[int, int, int]  # the sequence, candidate and row at which the next block begins


@routine
def plan(rows: tuple, candidates: int, after: tuple[int, int, int], high: int, table: np.ndarray) -> Runs:
    """The next block, of rows below `high`. The table has a row for each pair that a block holds."""
    (_, index, offsets), (b, c, row), size, pairs = rows, after, 0, 0
    while row < high and candidates:
        count = min(min(offsets[b + 1], high) - row, len(table))
        if count <= 0:
            b += 1
            continue
        if pairs + count > len(table):
            break
        source, jumps = source_of(index, row), 0
        for i in range(count if len(index) else 0):
            jumps |= index[np.uintp(row + i)] - source - i
        table[size, QUERY], table[size, CANDIDATE], table[size, ROW] = b * candidates + c, c, row
        table[size, COUNT], table[size, AT], table[size, SOURCE] = count, pairs, -1 if jumps else source
        size, pairs, c = size + 1, pairs + count, c + 1
        if c == candidates:
            c, row = 0, row + count
    return Runs(table, size, pairs, (b, c, row))


@helper
def begins_before(runs: Runs, row: int) -> bool:
    return runs.table[0, ROW] < row


@helper
def ends_by(runs: Runs, row: int) -> bool:
    """Whether the block has rows, and all of them lie below `row`."""
    return runs.size > 0 and runs.table[runs.size - 1, ROW] + runs.table[runs.size - 1, COUNT] <= row


@borrowing
def expect_rows(address: int, step: int, index: np.ndarray, runs: Runs, ahead: np.ndarray) -> None:
    """List the rows of an array for fetching. A row's candidates lie together, and come with the first."""
    for number in range(runs.size):
        row, count = runs.table[number, ROW], runs.table[number, COUNT]
        together = count if len(index) == 0 or runs.table[number, SOURCE] >= 0 else 1
        for n in range(row, row if runs.table[number, CANDIDATE] else row + count, together):
            expect(ahead, address + source_of(index, n) * step, together * step)


@borrowing
def read_rows(values: np.ndarray, index: np.ndarray, runs: Runs, only_apart: bool, block: np.ndarray) -> None:
    for number in range(runs.size):
        row, at = runs.table[number, ROW], runs.table[number, AT]
        for i in range(0 if only_apart and runs.table[number, SOURCE] >= 0 else runs.table[number, COUNT]):
            source = source_of(index, row + i)
            for j in range(0, values.shape[1], LANES):
                store_whole(block, (at + i, j), load(values, (source, j)))


@borrowing
def write_rows(block: np.ndarray, runs: Runs, values: np.ndarray, index: np.ndarray, adds: bool) -> None:
    for number in range(runs.size):
        row, at, is_later = runs.table[number, ROW], runs.table[number, AT], adds or runs.table[number, CANDIDATE] > 0
        for i in range(runs.table[number, COUNT]):
            target = source_of(index, row + i)
            for j in range(0, values.shape[1], LANES):
                so_far = load(values, (target, j)) if is_later else splat(0.0)
                store(values, (target, j), so_far + load_whole(block, (at + i, j)))


@borrowing
def write_pairs(block: np.ndarray, runs: Runs, out: np.ndarray) -> None:
    """Rows past the end of `out` are left out."""
    for number in range(runs.size):
        row, c, at = runs.table[number, ROW], runs.table[number, CANDIDATE], runs.table[number, AT]
        count = min(runs.table[number, COUNT], len(out) - row)
        if out.shape[2] == 1:
            for i in range(count):
                out[row + i, c, 0] = block[at + i, 0]
            continue
        for i in range(count):
            for j in range(0, out.shape[2], LANES):
                store(out, (row + i, c, j), load_whole(block, (at + i, j)))


@borrowing
def read_pairs(array: np.ndarray, drift: tuple, runs: Runs, block: np.ndarray) -> None:
    """A gradient's `drift` is added, unless its arrays are empty."""
    out, constant, slope = drift
    for number in range(runs.size):
        row, c, at = runs.table[number, ROW], runs.table[number, CANDIDATE], runs.table[number, AT]
        for j in range(0, array.shape[2], LANES):
            shift, scale = load(constant, j), load(slope, j)
            for i in range(runs.table[number, COUNT]):
                value = load(array, (row + i, c, j))
                if len(slope):
                    value += shift + scale * load(out, (row + i, c, j))
                store_whole(block, (at + i, j), value)
