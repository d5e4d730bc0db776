"""Target attention's scores in Numba. Every function here is one chain of layers, for `cpu_chain` to run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import parallel, task_count
from fastrec_kernels.cpu.tile import BLOCK
from fastrec_kernels.cpu.vector import padded
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, NO_ROWS, array_or, floats
from fastrec_kernels.target import cpu_chain
from fastrec_kernels.target.cpu_dense import BIAS, WEIGHT
from fastrec_kernels.target.mlp import KINDS, Dense, DenseGradient, Drift, First

Statistics = tuple[Tensor, Tensor] | None

# Each task sums the weights' gradients in float32, so a large job gets more tasks than threads.
PAIRS_PER_TASK, MIN_TASK_ROWS, MAX_TASKS_PER_THREAD = 2**14, 512, 64
MIN_TASK_PAIRS = 32  # each task lays out the weights, which costs about as much as so many pairs
BLOCK_FLOATS = 100_000  # a task's buffers should leave most of the second-level cache to the weights and the next block
CYCLES_PER_NANOSECOND = 3

_NO_PAIRS, _NO_MOMENTS = np.empty((0, 0, 0), np.float32), np.empty((0, 0, 0))
_NO_FIRST = NO_ROWS, NO_ROWS, NO_FLOATS
_NO_LAYER = 0, NO_FLOATS, NO_FLOATS, NO_FLOATS, NO_ROWS, NO_FLOATS


class _Chain(NamedTuple):
    arguments: tuple  # those that both kernels begin with
    shape: tuple[int, int, int]  # of the result: rows, candidates and width
    tasks: int


def _chain(rows: Rows, first: First | None, layers: Sequence[Dense], kept: Sequence[Tensor], backward: bool) -> _Chain:
    source = rows.values.numpy(), array_or(rows.index, NO_INDEX), rows.offsets.numpy()
    size, candidates, given = rows.size, 1, _NO_FIRST
    if first is not None:
        query = first.query.numpy()
        candidates = query.shape[1]
        given = query.reshape(-1, query.shape[2]), first.weight.numpy(), first.bias.numpy()
    width, products = len(given[1]), given[1].size // 4
    widths, stages = source[0].shape[1] + width, [_NO_LAYER, _NO_LAYER]
    for level, ((kind, alpha, scale, shift), weight, bias) in enumerate(layers):
        parameters = array_or(alpha, NO_FLOATS), array_or(scale, NO_FLOATS), array_or(shift, NO_FLOATS)
        matrix = weight.numpy()
        stages[level] = KINDS.index(kind), *parameters, matrix, bias.numpy()
        width, products = len(matrix), products + matrix.size
        widths += width

    passes = 1 + backward
    cycles = passes * (products // (2 * LANES) + 4 * widths // LANES + 8)
    block = BLOCK * max(1, min(BLOCK_FLOATS // (passes * widths * BLOCK), 4))
    threads = task_count(size * candidates * cycles / CYCLES_PER_NANOSECOND)
    threads = max(1, min(threads, size, size * candidates // MIN_TASK_PAIRS))
    rounds = min(size * candidates // PAIRS_PER_TASK, size // MIN_TASK_ROWS) // threads
    arrays = [_NO_PAIRS, _NO_PAIRS]
    for level, tensor in enumerate(kept):
        arrays[level] = tensor.numpy()
    arguments = source, given, tuple(stages), (len(layers), block, cycles), tuple(arrays)
    return _Chain(arguments, (size, candidates, width), threads * max(1, min(rounds, MAX_TASKS_PER_THREAD)))


def _forward(chain: _Chain, statistics: bool) -> tuple[Tensor, Statistics]:
    (size, candidates, width), tasks = chain.shape, chain.tasks
    out, moments = floats(size * candidates, width), np.zeros((tasks, 2, width)) if statistics else _NO_MOMENTS
    parallel(cpu_chain.forward, tasks, *chain.arguments, out.numpy().reshape(chain.shape), moments)
    if not statistics:
        return out, None
    mean, mean_square = moments.sum(0) / max(size * candidates, 1)
    variance = np.maximum(mean_square - mean * mean, 0)
    return out, (torch.from_numpy(mean.astype(np.float32)), torch.from_numpy(variance.astype(np.float32)))


def _sum_tasks(parts: np.ndarray) -> np.ndarray:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _join_sequences(d_query: np.ndarray, offsets: np.ndarray, tasks: int) -> np.ndarray:
    """Add each task's spare sequence to the one in which the task began."""
    batch = len(offsets) - 1
    for task in range(1, tasks):
        d_query[offsets.searchsorted(offsets[-1] * task // tasks, "right") - 1] += d_query[batch + task - 1]
    return d_query[:batch]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


def _backward(
    chain: _Chain, d_out: Tensor, drift: Drift | None, d_rows: Rows | None, adds: bool
) -> tuple[First, list[DenseGradient]]:
    ((_, _, offsets), (query, weight, _), stages, (depth, _, _), _), shape, tasks = chain
    drifts = _NO_PAIRS, NO_FLOATS, NO_FLOATS
    if drift is not None:
        drifts = drift.z.numpy().reshape(shape), drift.constant.numpy(), drift.slope.numpy()
    places = (NO_ROWS, NO_INDEX) if d_rows is None else (d_rows.values.numpy(), array_or(d_rows.index, NO_INDEX))
    sequences, width, dim = len(offsets) + tasks - 2, len(weight), query.shape[1]
    d_query = np.zeros((sequences * shape[1], dim), np.float32)
    d_weight, d_bias = np.empty((tasks, width, 4, dim), np.float32), np.empty((tasks, width), np.float32)
    shapes, d_layers = [stage[4].shape for stage in stages[:depth]], [_NO_PAIRS, _NO_PAIRS]
    for level, (outputs, inputs) in enumerate(shapes):
        d_layers[level] = floats(tasks, WEIGHT + outputs, padded(max(outputs, inputs))).numpy()
        d_layers[level].fill(0)
    given, d_first = (d_out.numpy().reshape(shape), drifts), (d_query, d_weight, d_bias)
    parallel(cpu_chain.backward, tasks, *chain.arguments, *given, (*places, adds), d_first, tuple(d_layers))

    found = []
    for (outputs, inputs), gradient in zip(shapes, map(_sum_tasks, d_layers), strict=False):
        parts = gradient[:BIAS, :inputs], gradient[WEIGHT:, :inputs], gradient[BIAS, :outputs]
        found.append(DenseGradient(*map(_tensor, parts)))
    d_query = _join_sequences(d_query.reshape(sequences, shape[1], dim), offsets, tasks if width else 1)
    d_first = d_query, _sum_tasks(d_weight).reshape(weight.shape), _sum_tasks(d_bias)
    return First(*map(torch.from_numpy, d_first)), found


def _as_rows(z: Tensor) -> Rows:
    return Rows(z, None, torch.from_numpy(np.array([0, z.shape[0]], np.int64)))


def mlp_score(rows: Rows, first: First, layers: Sequence[Dense], *kept: Tensor) -> Tensor:
    """`kept` [rows, C, H] are filled with each layer's input for the first rows, for the backward pass."""
    chain = _chain(rows, first, layers, kept, backward=False)
    scores = floats(*chain.shape[:2])
    parallel(cpu_chain.forward, chain.tasks, *chain.arguments, scores.numpy().reshape(chain.shape), _NO_MOMENTS)
    return scores


def mlp_score_backward(
    rows: Rows, first: First, layers: Sequence[Dense], d_scores: Tensor, d_rows: Rows, *kept: Tensor
) -> tuple[First, list[DenseGradient]]:
    return _backward(_chain(rows, first, layers, kept, backward=True), d_scores, None, d_rows, adds=True)


def folded_linear(rows: Rows, first: First, statistics: bool) -> tuple[Tensor, Statistics]:
    return _forward(_chain(rows, first, (), (), backward=False), statistics)


def folded_linear_backward(
    rows: Rows, first: First, d_z: Tensor, drift: Drift | None, d_rows: Rows | None, adds: bool = False
) -> First:
    if d_rows is not None and first.query.shape[1] == 0 and not adds:
        d_rows.values.zero_()
    return _backward(_chain(rows, first, (), (), backward=True), d_z, drift, d_rows, adds)[0]


def act_linear(z: Tensor, layer: Dense, statistics: bool) -> tuple[Tensor, Statistics]:
    return _forward(_chain(_as_rows(z), None, [layer], (), backward=False), statistics)


def act_linear_backward(z: Tensor, layer: Dense, d_out: Tensor, drift: Drift | None) -> tuple[Tensor, DenseGradient]:
    rows, d_z = _as_rows(z), floats(*z.shape)
    chain = _chain(rows, None, [layer], (), backward=True)
    return d_z, _backward(chain, d_out, drift, rows._replace(values=d_z), adds=False)[1][0]
