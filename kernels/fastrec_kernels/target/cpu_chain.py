"""The two kernels of target attention, which take one block of pairs at a time through a chain of layers.

A chain reads keys, which go through the first layer, or a stored z. Up to two more layers follow. Sizes and
activations are ordinary arguments, so one build serves every MLP. A task takes an even share of the rows, wherever
the sequences begin.
"""

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, routine, share
from fastrec_kernels.cpu.vector import buffer, load_whole, splat, store_whole
from fastrec_kernels.rows.cpu import sequence_at
from fastrec_kernels.target.cpu_ahead import END, FIRST_LINE, begin, new_list
from fastrec_kernels.target.cpu_blocks import NOTHING, new_block
from fastrec_kernels.target.cpu_dense import (
    activate,
    activate_backward,
    early_slope,
    linear,
    linear_backward,
    new_stage,
)
from fastrec_kernels.target.cpu_first import first_layer, is_folded, new_first
from fastrec_kernels.target.cpu_first_backward import first_layer_backward, new_sums, unfold
from fastrec_kernels.target.cpu_runs import (
    SOURCE,
    Runs,
    begins_before,
    ends_by,
    expect_rows,
    plan,
    read_pairs,
    read_rows,
    write_pairs,
    write_rows,
)


@borrowing
def _add_moments(block: np.ndarray, pairs: int, lanes: np.ndarray, moments: np.ndarray) -> None:
    """Add each column's sum and sum of squares, in float64. In float32 only distances from the first row are summed."""
    for j in range(0, moments.shape[1], LANES):
        pivot, sums, squares = load_whole(block, (0, j)), splat(0.0), splat(0.0)
        for i in range(pairs):
            distance = load_whole(block, (i, j)) - pivot
            sums += distance
            squares += distance * distance
        store_whole(lanes, (0, 0), sums)
        store_whole(lanes, (1, 0), squares)
        for lane in range(min(LANES, moments.shape[1] - j)):
            origin, offset = np.float64(block[0, j + lane]), np.float64(lanes[0, lane])
            moments[0, j + lane] += pairs * origin + offset
            moments[1, j + lane] += (pairs * origin + 2 * offset) * origin + lanes[1, lane]


@routine
def _start(task: int, tasks: int, rows: tuple, shape: tuple, block: int) -> tuple:
    """The task's first block, a table for its second, where its rows end, and the range of its queries."""
    (low, high), candidates, offsets = share(shape[0], task, tasks), shape[1], rows[2]
    room, queries = min(block, (high - low) * candidates), (low, low)
    table, spare = np.empty((room, SOURCE + 1), np.int64), np.empty((room, SOURCE + 1), np.int64)
    b = np.intp(0)
    if room:
        b = sequence_at(offsets, low)
        queries = b * candidates, (sequence_at(offsets, high - 1) + 1) * candidates
    return plan(rows, candidates, (b, np.intp(0), low), high, table), spare, high, queries


@helper
def _expect(array: np.ndarray, index: np.ndarray, runs: Runs, ahead: np.ndarray) -> None:
    if len(array) and ends_by(runs, len(index) or len(array)):
        expect_rows(np.intp(array.ctypes.data), array.strides[0], index, runs, ahead)


@jit
def forward(
    task: int,
    tasks: int,
    rows: tuple,
    given: tuple,
    layers: tuple,
    sizes: tuple,
    kept: tuple,
    out: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Fill out [N, C, width], and add to moments [tasks, 2, width] unless it is empty.

    `given` holds the first layer's queries, weight and bias, which are empty if the rows are a stored z.
    `sizes` holds the number of layers, the pairs in a block, and about how many cycles a pair takes.
    `kept` has an array for each layer, which gets its input z for as many of the first rows as it has.
    """
    (values, index, _), (depth, block, cycles), has_first = rows, sizes, len(given[2]) > 0
    runs, spare, high, queries = _start(task, tasks, rows, out.shape, block)
    ahead, lanes, read, in_order = new_list(), buffer(2, LANES), new_block(len(spare), values.shape[1]), index[:0]
    first = new_first(given, queries, read, np.bool_(False), np.bool_(True), ahead)
    z = new_block(len(spare), len(given[2])) if has_first else read
    inner = new_stage(layers[0], z, np.bool_(False), np.bool_(True), ahead)
    outer = new_stage(layers[1], inner.out, np.bool_(False), np.bool_(True), ahead)
    result = (z, inner.out, outer.out)[depth]

    while runs.pairs:
        coming = plan(rows, out.shape[1], runs.after, high, spare)
        ahead[END] = FIRST_LINE
        _expect(values, index, coming, ahead)
        for array in kept[0], kept[1], out:
            _expect(array, in_order, coming, ahead)
        begin(ahead, runs.pairs * cycles)

        keeps = begins_before(runs, len(kept[0])), begins_before(runs, len(kept[1]))
        slopes = (  # a product can apply the next activation, unless its input is kept
            early_slope(inner) if depth > 0 and has_first and not keeps[0] else NOTHING,
            early_slope(outer) if depth > 1 and not keeps[1] else NOTHING,
            NOTHING,
        )
        read_rows(values, index, runs, has_first and is_folded(runs, first.shortest), read)
        if has_first:
            first_layer(first, values, runs, slopes[0], z)
        for level in range(depth):
            stage = outer if level else inner
            if keeps[level]:
                write_pairs(stage.z, runs, kept[level])
            if slopes[level][0] == 0:
                activate(stage, runs.pairs)
            linear(stage, runs.pairs, slopes[level + 1])
        write_pairs(result, runs, out)
        if len(moments):
            _add_moments(result, runs.pairs, lanes, moments[task])
        runs, spare = coming, runs.table


@jit
def backward(
    task: int,
    tasks: int,
    rows: tuple,
    given: tuple,
    layers: tuple,
    sizes: tuple,
    kept: tuple,
    d_out: np.ndarray,
    drift: tuple,
    d_rows: tuple,
    d_first: tuple,
    d_layers: tuple,
) -> None:
    """Compute again what was not kept of each block's layers, then go back through them.

    The weights' gradients have a part for each task. d_query has a spare sequence for each task after the first, which
    gets the gradients of the task's first sequence.
    """
    (values, index, _), (depth, block, cycles), has_first = rows, sizes, len(given[2]) > 0
    d_values, d_index, adds = d_rows
    runs, spare, high, queries = _start(task, tasks, rows, d_out.shape, block)
    ahead, read, in_order = new_list(), new_block(len(spare), values.shape[1]), index[:0]
    first = new_first(given, queries, read, np.bool_(True), depth > 0 and len(kept[0]) < high, ahead)
    d_result = new_block(len(spare), d_out.shape[2])
    z = new_block(len(spare), len(given[2])) if has_first else read
    inner = new_stage(layers[0], z, np.bool_(True), depth > 1 and len(kept[1]) < high, ahead)
    outer = new_stage(layers[1], inner.out, np.bool_(True), np.bool_(False), ahead)
    sums, no_drift = new_sums(len(first.queries), first.dim, first.width), (d_out, drift[1][:0], drift[2][:0])

    while runs.pairs:
        coming = plan(rows, d_out.shape[1], runs.after, high, spare)
        ahead[END] = FIRST_LINE
        _expect(values, index, coming, ahead)
        for array in kept[0], kept[1], d_out, drift[0]:
            _expect(array, in_order, coming, ahead)
        _expect(d_values, d_index, coming, ahead)
        begin(ahead, runs.pairs * cycles)

        read_rows(values, index, runs, np.bool_(False), read)
        for level in range(depth):
            stage = outer if level else inner
            if ends_by(runs, len(kept[level])):
                read_pairs(kept[level], no_drift, runs, stage.z)
            elif level:
                linear(inner, runs.pairs, NOTHING)
            elif has_first:
                first_layer(first, values, runs, NOTHING, z)
            activate(stage, runs.pairs)

        read_pairs(d_out, drift, runs, d_result)
        d_z = d_result
        for level in range(depth - 1, -1, -1):
            stage, gradient = outer if level else inner, d_layers[level][task]
            linear_backward(stage, runs.pairs, d_z, gradient)
            activate_backward(stage, runs.pairs, gradient)
            d_z = stage.hidden
        if has_first:
            first_layer_backward(first, runs, d_z, sums, len(d_values) > 0)
        if len(d_values):
            write_rows(read if has_first else d_z, runs, d_values, d_index, adds)
        runs, spare = coming, runs.table
    if has_first:
        spare_row = len(given[0]) + (task - 1) * d_out.shape[1]
        unfold(first, sums, task, (spare_row, spare_row + d_out.shape[1] * (task > 0)), d_first)
