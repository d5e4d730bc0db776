"""Target attention's scores in Numba. Every function here is one chain of layers, for `cpu_chain` to run."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.jit import parallel, task_count
from fastrec_kernels.cpu.matmul import padded, product_nanoseconds
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, array_or, floats
from fastrec_kernels.target import cpu_chain
from fastrec_kernels.target.cpu_dense import BIAS, WEIGHT
from fastrec_kernels.target.mlp import KINDS, Dense, DenseGradient, Drift, Folded

Statistics = tuple[Tensor, Tensor] | None

# Each task sums the weights' gradients in float32, so a large job gets more tasks than threads.
PAIRS_PER_TASK, MIN_TASK_ROWS, MAX_TASKS_PER_THREAD = 2**14, 512, 64

_NO_MATRIX, _NO_CUBE = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)
_NO_FIRST = _NO_CUBE, _NO_CUBE, _NO_MATRIX, _NO_MATRIX
_NO_LAYER = 0, NO_FLOATS, NO_FLOATS, NO_FLOATS, _NO_MATRIX, NO_FLOATS
_NO_MOMENTS = np.empty((0, 0, 0))


def _describe(rows: Rows, folded: Folded | None, layers: Sequence[Dense]) -> tuple:
    """The arguments that both kernels begin with."""
    arrays = [_NO_LAYER, _NO_LAYER]
    for level, ((kind, *parameters), weight, bias) in enumerate(layers):
        alpha, scale, shift = (array_or(parameter, NO_FLOATS) for parameter in parameters)
        arrays[level] = KINDS.index(kind), alpha, scale, shift, weight.numpy(), bias.numpy()
    source = rows.values.numpy(), array_or(rows.index, NO_INDEX), rows.offsets.numpy()
    first = _NO_FIRST if folded is None else tuple(part.contiguous().numpy() for part in folded)
    return source, first, tuple(arrays), len(layers)


def _task_count(size: int, candidates: int, folded: Folded | None, layers: Sequence[Dense], passes: int) -> int:
    weights = [layer.weight for layer in layers] + ([] if folded is None else [folded.key])
    threads = task_count(passes * sum(product_nanoseconds(size * candidates, *weight.shape) for weight in weights))
    rounds = min(size * candidates // PAIRS_PER_TASK, size // MIN_TASK_ROWS) // threads
    return threads * max(1, min(rounds, MAX_TASKS_PER_THREAD))


def _forward(rows: Rows, folded: Folded | None, layers: Sequence[Dense], statistics: bool) -> tuple[Tensor, Statistics]:
    size, candidates = rows.size, 1 if folded is None else folded.query.shape[1]
    width = (layers[-1].weight if layers or folded is None else folded.key).shape[0]
    out, tasks = floats(size * candidates, width), _task_count(size, candidates, folded, layers, 1)
    moments = np.zeros((tasks, 2, width)) if statistics else _NO_MOMENTS
    pairs = out.numpy().reshape(size, candidates, width)
    parallel(cpu_chain.forward, tasks, *_describe(rows, folded, layers), pairs, moments)
    if not statistics:
        return out, None
    mean, mean_square = moments.sum(0) / max(len(out), 1)
    variance = np.maximum(mean_square - mean * mean, 0)
    return out, (torch.from_numpy(mean.astype(np.float32)), torch.from_numpy(variance.astype(np.float32)))


def _sum_tasks(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _join_sequences(parts: Tensor, offsets: np.ndarray, tasks: int) -> Tensor:
    """Undo the kernel's shift: each task wrote sequence b to row b + task."""
    if tasks == 1:
        return parts
    batch, starts = len(offsets) - 1, offsets[-1] * np.arange(1, tasks) // tasks
    # A task's first sequence has one row more than it would, so that sequence is listed twice.
    shared = np.minimum(np.searchsorted(offsets, starts, "right") - 1, batch - 1)
    sequences = torch.from_numpy(np.sort(np.concatenate([np.arange(batch), shared])))
    return parts.new_zeros(batch, *parts.shape[1:]).index_add_(0, sequences, parts)


def _backward(
    rows: Rows,
    folded: Folded | None,
    layers: Sequence[Dense],
    d_out: Tensor,
    drift: Drift | None,
    d_rows: Rows | None,
    adds: bool = False,
) -> tuple[Folded, list[DenseGradient]]:
    size, candidates = rows.size, 1 if folded is None else folded.query.shape[1]
    tasks, zeros = _task_count(size, candidates, folded, layers, 3), rows.values.new_zeros
    described = _describe(rows, folded, layers)
    shape = size, candidates, d_out.shape[1]
    drifts = (
        (_NO_CUBE, NO_FLOATS, NO_FLOATS)
        if drift is None
        else (drift.z.numpy().reshape(shape), drift.constant.numpy(), drift.slope.numpy())
    )
    places = (_NO_MATRIX, NO_INDEX) if d_rows is None else (d_rows.values.numpy(), array_or(d_rows.index, NO_INDEX))
    width, dim = described[1][2].shape
    d_query, d_base = (zeros(rows.batch + tasks - 1, candidates, extent) for extent in (dim, width))
    d_weights = zeros(tasks, 2, width, padded(dim))
    d_layers = [zeros(tasks, WEIGHT + len(weight), padded(max(weight.shape))) for _, weight, _ in layers]
    d_arrays = (*(part.numpy() for part in d_layers), _NO_CUBE, _NO_CUBE)[:2]
    d_first = d_query.numpy(), d_base.numpy(), d_weights.numpy()
    given = d_out.numpy().reshape(shape), drifts
    parallel(cpu_chain.backward, tasks, *described, *given, (*places, adds), d_first, d_arrays)

    found = []
    for parts, (_, weight, _) in zip(d_layers, layers, strict=True):
        (outputs, inputs), gradient = weight.shape, _sum_tasks(parts)
        found.append(DenseGradient(gradient[:BIAS, :inputs], gradient[WEIGHT:, :inputs], gradient[BIAS, :outputs]))
    if folded is not None:
        d_query, d_base = (_join_sequences(parts, described[0][2], tasks) for parts in (d_query, d_base))
    return Folded(d_query, d_base, *_sum_tasks(d_weights)[:, :, :dim]), found


def _as_rows(z: Tensor) -> Rows:
    return Rows(z, None, torch.from_numpy(np.array([0, len(z)], np.int64)))


def mlp_score(rows: Rows, folded: Folded, layers: Sequence[Dense]) -> Tensor:
    return _forward(rows, folded, layers, False)[0].view(rows.size, folded.query.shape[1])


def mlp_score_backward(
    rows: Rows, folded: Folded, layers: Sequence[Dense], d_scores: Tensor, d_rows: Rows
) -> tuple[Folded, list[DenseGradient]]:
    return _backward(rows, folded, layers, d_scores.view(-1, 1), None, d_rows, adds=True)


def folded_linear(rows: Rows, folded: Folded, statistics: bool) -> tuple[Tensor, Statistics]:
    return _forward(rows, folded, (), statistics)


def folded_linear_backward(rows: Rows, folded: Folded, d_z: Tensor, drift: Drift | None, d_rows: Rows | None) -> Folded:
    if d_rows is not None and folded.query.shape[1] == 0:
        d_rows.values.zero_()
    return _backward(rows, folded, (), d_z, drift, d_rows)[0]


def act_linear(z: Tensor, layer: Dense, statistics: bool) -> tuple[Tensor, Statistics]:
    return _forward(_as_rows(z), None, [layer], statistics)


def act_linear_backward(z: Tensor, layer: Dense, d_out: Tensor, drift: Drift | None) -> tuple[Tensor, DenseGradient]:
    rows, d_z = _as_rows(z), torch.empty_like(z)
    return d_z, _backward(rows, None, [layer], d_out, drift, rows._replace(values=d_z))[1][0]
