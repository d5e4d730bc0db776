"""The two kernels of target attention, which take one block of pairs at a time through a chain of layers.

A chain reads keys, which go through the first layer, or a stored z. Up to two more layers follow. Sizes and
activations are ordinary arguments, so one build serves every MLP. A task takes an even share of the rows, wherever
the sequences begin.
"""

import numpy as np

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, routine, share
from fastrec_kernels.cpu.matmul import BLOCK
from fastrec_kernels.cpu.vector import load, load_whole, splat, store, store_whole
from fastrec_kernels.rows.cpu import source_of
from fastrec_kernels.target.cpu_blocks import new_block
from fastrec_kernels.target.cpu_dense import activate, activate_backward, linear, linear_backward, new_stage
from fastrec_kernels.target.cpu_first import (
    AT,
    CANDIDATE,
    COUNT,
    ROW,
    SEQUENCE,
    first_layer,
    first_layer_backward,
    new_first,
)


@routine
def _plan(offsets: np.ndarray, high: int, candidates: int, place: tuple, runs: np.ndarray) -> tuple:
    """List the runs of the next block, from `place`. Returns their number, their pairs, and the place after them."""
    (b, c, row), run_count, pairs = place, 0, 0
    while row < high and candidates:
        stop = min(offsets[b + 1], high)
        count = min(stop - row, len(runs))
        if count <= 0:
            b += 1
            continue
        if pairs + count > len(runs):
            break
        runs[run_count, SEQUENCE], runs[run_count, CANDIDATE], runs[run_count, ROW] = b, c, row
        runs[run_count, COUNT], runs[run_count, AT] = count, pairs
        run_count, pairs, c = run_count + 1, pairs + count, c + 1
        if c == candidates:
            c, row = 0, row + count
    return run_count, pairs, (b, c, row)


@routine
def _read_rows(values: np.ndarray, index: np.ndarray, runs: np.ndarray, run_count: int, block: np.ndarray) -> None:
    for number in range(run_count):
        row, at = runs[number, ROW], runs[number, AT]
        for i in range(runs[number, COUNT]):
            source = source_of(index, row + i)
            for j in range(0, values.shape[1], LANES):
                store_whole(block, (at + i, j), load(values, (source, j)))


@helper
def _write_rows(
    block: np.ndarray, runs: np.ndarray, run_count: int, values: np.ndarray, index: np.ndarray, adds: bool
) -> None:
    for number in range(run_count):
        row, at, is_later = runs[number, ROW], runs[number, AT], adds or runs[number, CANDIDATE] > 0
        for i in range(runs[number, COUNT]):
            target = source_of(index, row + i)
            for j in range(0, values.shape[1], LANES):
                so_far = load(values, (target, j)) if is_later else splat(0.0)
                store(values, (target, j), so_far + load_whole(block, (at + i, j)))


@helper
def _write_pairs(block: np.ndarray, runs: np.ndarray, run_count: int, out: np.ndarray) -> None:
    for number in range(run_count):
        row, c, at = runs[number, ROW], runs[number, CANDIDATE], runs[number, AT]
        if out.shape[2] == 1:
            for i in range(runs[number, COUNT]):
                out[row + i, c, 0] = block[at + i, 0]
            continue
        for i in range(runs[number, COUNT]):
            for j in range(0, out.shape[2], LANES):
                store(out, (row + i, c, j), load_whole(block, (at + i, j)))


@helper
def _read_gradient(d_out: np.ndarray, drift: tuple, runs: np.ndarray, run_count: int, block: np.ndarray) -> None:
    out, constant, slope = drift
    for number in range(run_count):
        row, c, at = runs[number, ROW], runs[number, CANDIDATE], runs[number, AT]
        for i in range(runs[number, COUNT]):
            for j in range(0, d_out.shape[2], LANES):
                gradient = load(d_out, (row + i, c, j))
                if len(slope):
                    gradient += load(constant, j) + load(slope, j) * load(out, (row + i, c, j))
                store_whole(block, (at + i, j), gradient)


@helper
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


@jit
def forward(
    task: int, tasks: int, rows: tuple, folded: tuple, layers: tuple, depth: int, out: np.ndarray, moments: np.ndarray
) -> None:
    """Fill out [N, C, width], and add to moments [tasks, 2, width] unless it is empty."""
    (values, index, offsets), (size, candidates, _), has_first = rows, out.shape, len(folded[2]) > 0
    low, high = share(size, task, tasks)
    room = min(BLOCK, (high - low) * candidates)
    runs, lanes = np.empty((room, AT + 1), np.int64), new_block(np.intp(2), np.intp(LANES))
    read = new_block(room, values.shape[1])
    first = new_first(folded, read)
    z = new_block(room, len(folded[2])) if has_first else read
    inner = new_stage(layers[0], z, np.bool_(False))
    stages = inner, new_stage(layers[1], inner.out, np.bool_(False))
    result = stages[depth - 1].out if depth else z

    place = np.intp(0), np.intp(0), low
    while True:
        run_count, pairs, place = _plan(offsets, high, candidates, place, runs)
        if pairs == 0:
            break
        _read_rows(values, index, runs, run_count, read)
        if has_first:
            first_layer(first, runs, run_count, pairs, z)
        for level in range(depth):
            activate(stages[level], pairs)
            linear(stages[level], pairs)
        _write_pairs(result, runs, run_count, out)
        if len(moments):
            _add_moments(result, pairs, lanes, moments[task])


@jit
def backward(
    task: int,
    tasks: int,
    rows: tuple,
    folded: tuple,
    layers: tuple,
    depth: int,
    d_out: np.ndarray,
    drift: tuple,
    d_rows: tuple,
    d_folded: tuple,
    d_layers: tuple,
) -> None:
    """Compute each block's layers again, then go back through them. The weights' gradients have a part for each task.

    Sequence b's gradients go to row b + task of d_query and d_base, so that tasks which share it share no row.
    """
    (values, index, offsets), (size, candidates, width), has_first = rows, d_out.shape, len(folded[2]) > 0
    (d_values, d_index, adds), (d_query, d_base, d_weights) = d_rows, d_folded
    low, high = share(size, task, tasks)
    room = min(BLOCK, (high - low) * candidates)
    runs = np.empty((room, AT + 1), np.int64)
    read, d_result = new_block(room, values.shape[1]), new_block(room, width)
    first = new_first(folded, read)
    z = new_block(room, len(folded[2])) if has_first else read
    inner = new_stage(layers[0], z, np.bool_(True))
    stages = inner, new_stage(layers[1], inner.out, np.bool_(True))
    d_first = d_query, d_base, task, d_weights[task, 0], d_weights[task, 1]

    place = np.intp(0), np.intp(0), low
    while True:
        run_count, pairs, place = _plan(offsets, high, candidates, place, runs)
        if pairs == 0:
            break
        _read_rows(values, index, runs, run_count, read)
        if has_first and depth:
            first_layer(first, runs, run_count, pairs, z)
        for level in range(depth):
            activate(stages[level], pairs)
            if level + 1 < depth:
                linear(stages[level], pairs)
        _read_gradient(d_out, drift, runs, run_count, d_result)
        d_z = d_result
        for level in range(depth - 1, -1, -1):
            linear_backward(stages[level], pairs, d_z, d_layers[level][task])
            activate_backward(stages[level], pairs, d_layers[level][task])
            d_z = stages[level].hidden
        if has_first:
            first_layer_backward(first, runs, run_count, pairs, d_z, d_first, len(d_values) > 0)
        if len(d_values):
            _write_rows(read if has_first else d_z, runs, run_count, d_values, d_index, adds)
