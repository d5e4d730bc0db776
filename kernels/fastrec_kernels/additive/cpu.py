"""Additive attention pooling on the CPU.

Tasks divide the rows, not the sequences, so one long sequence keeps every thread busy. Each block of rows is scored
and pooled while it is in the cache, and its piece of a sequence is blended in by the log-sum-exp.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.maths import exp, tanh
from fastrec_kernels.cpu.matmul import (
    BLOCK,
    gather_rows,
    matmul,
    pack,
    padded,
    product_nanoseconds,
    row_step,
    scratch,
    transpose,
)
from fastrec_kernels.cpu.vector import (
    lane_numbers,
    largest,
    load,
    load_whole,
    maximum,
    splat,
    store,
    store_whole,
    total,
    where,
)
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, NO_MASK, array_or, floats, source_of

Array = np.ndarray


@helper
def _sequence_at(offsets: Array, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    return low


@helper
def _log_add(a: float, b: float) -> float:
    return b if a == -np.inf else (a if a > b else b) + math.log1p(math.exp(-abs(a - b)))


@helper
def _pool_piece(x: Array, scores: Array, weights: Array, pooled: Array, lse: float) -> float:
    """Blend rows of one sequence into `pooled`, whose rows so far have this log-sum-exp. Returns the new one."""
    peaks, masses = splat(-np.inf), splat(0)
    for i in range(0, len(x), LANES):
        peaks = maximum(peaks, where(lane_numbers() < len(x) - i, load(scores, i), -np.inf))
    peak = largest(peaks)
    peak = peak if peak > -np.inf else np.float32(0)
    for i in range(0, len(x), LANES):
        weight = where(lane_numbers() < len(x) - i, exp(load(scores, i) - peak), 0)
        store_whole(weights, i, weight)
        masses += weight
    mass = np.float64(total(masses))
    if mass == 0:
        return lse
    blended = _log_add(lse, peak + math.log(mass))
    kept = 0.0 if lse == -np.inf else math.exp(lse - blended)
    gain = 1 / mass if lse == -np.inf else math.exp(peak - blended)
    for j in range(0, len(pooled), LANES):
        piece = splat(0)
        for i in range(len(x)):
            piece += weights[i] * load(x, (i, j))
        store(pooled, j, kept * load(pooled, j) + gain * piece)
    return blended


@jit
def _forward(
    task: int,
    tasks: int,
    values: Array,
    index: Array,
    offsets: Array,
    weight: Array,
    bias: Array,
    query: Array,
    keep: Array,
    hidden: Array,
    training: bool,
    gathered: Array,
    scores: Array,
    pooled: Array,
    lse: Array,
    continued: Array,
) -> None:
    """A sequence that an earlier task began is pooled into `continued[task]` and `lse[B + task]`."""
    first, last = share(len(scores), task, tasks)
    b, weights = _sequence_at(offsets, first), np.empty(BLOCK + LANES, np.float32)
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        x = gather_rows(values, index, start, stop, gathered[task])
        at = start if training else task * BLOCK
        h = hidden[at : at + len(x), : len(bias)]
        matmul(x, weight, h, bias)
        for i in range(len(x)):
            score = splat(0)
            for j in range(0, len(bias), LANES):
                activation = tanh(load(h, (i, j)))
                store_whole(hidden, (at + i, j), activation)
                score += activation * load(query, j)
            scores[start + i] = total(score) if len(keep) == 0 or keep[start + i] else -np.inf
        low = start
        while low < stop:
            while offsets[b + 1] <= low:
                b += 1
            high = min(offsets[b + 1], stop)
            target, slot = (pooled[b], b) if offsets[b] >= first else (continued[task], len(pooled) + task)
            lse[slot] = _pool_piece(x[low - start : high - start], scores[low:high], weights, target, lse[slot])
            low = high


@jit
def _join(offsets: Array, pooled: Array, lse: Array, continued: Array) -> None:
    """Blend in the pieces of the sequences that cross from one task to the next."""
    for task in range(1, len(continued)):
        b, piece = _sequence_at(offsets, share(offsets[-1], task, len(continued))[0]), lse[len(pooled) + task]
        if piece != -np.inf:
            blended = _log_add(lse[b], piece)
            kept, gain = math.exp(lse[b] - blended), math.exp(piece - blended)
            for j in range(0, pooled.shape[1], LANES):
                store(pooled, (b, j), kept * load(pooled, (b, j)) + gain * load(continued, (task, j)))
            lse[b] = blended


def additive_pool(
    rows: Rows, weight: Tensor, bias: Tensor, query: Tensor, keep: Tensor | None, hidden: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    size, batch, (width, dim) = rows.size, rows.batch, weight.shape
    tasks = task_count(product_nanoseconds(size, dim, width + 32))
    offsets, scores, pooled = rows.offsets.numpy(), floats(size), weight.new_zeros(batch, dim)
    # Double precision, since a long sequence is blended many times.
    results = pooled.numpy(), np.full(batch + tasks, -np.inf), np.zeros((tasks, dim), np.float32)
    parallel(
        _forward,
        tasks,
        rows.values.numpy(),
        array_or(rows.index, NO_INDEX),
        offsets,
        pack(weight.numpy().T),
        bias.numpy(),
        query.numpy(),
        array_or(keep, NO_MASK),
        scratch(tasks * BLOCK, padded(width)) if hidden is None else hidden.numpy(),
        hidden is not None,
        scratch(tasks, BLOCK, dim),
        scores.numpy(),
        *results,
    )
    if tasks > 1:
        _join(offsets, *results)
    return pooled, torch.from_numpy(results[1][:batch].astype(np.float32)), scores


@jit
def _backward(
    task: int,
    tasks: int,
    values: Array,
    index: Array,
    offsets: Array,
    weight: Array,
    query: Array,
    pooled: Array,
    lse: Array,
    scores: Array,
    hidden: Array,
    d_pooled: Array,
    d_lse: Array,
    d_scores: Array,
    buffers: Array,
    d_hidden: Array,
    d_values: Array,
    d_index: Array,
    d_weight: Array,
    d_vectors: Array,
) -> None:
    """Each task sums its own `d_weight` [D, H] and `d_vectors`: the gradients of the bias and of the query."""
    dim, width = values.shape[1], len(query)
    first, last = share(len(scores), task, tasks)
    b, d_score = _sequence_at(offsets, first), np.empty(BLOCK, np.float32)
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        x = gather_rows(values, index, start, stop, buffers[task, 0])
        direct = len(d_values) > 0 and len(d_index) == 0
        d_x, d_z = d_values[start:stop] if direct else buffers[task, 1, : len(x)], d_hidden[task, : len(x)]
        for i in range(len(x)):
            row = start + i
            while offsets[b + 1] <= row:
                b += 1
            counts = scores[row] != -np.inf
            share_of_row = np.float32(math.exp(scores[row] - lse[b]) if counts else 0)
            pull = splat(0)
            for j in range(0, dim, LANES):
                pull += (load(x, (i, j)) - load(pooled, (b, j))) * load(d_pooled, (b, j))
                store(d_x, (i, j), share_of_row * load(d_pooled, (b, j)))
            d_score[i] = share_of_row * (total(pull) + (d_lse[b] if len(d_lse) else np.float32(0)))
            if len(d_scores) and counts:
                d_score[i] += d_scores[row]
        for j in range(0, width, LANES):
            d_bias, d_query, q = splat(0), splat(0), load(query, j)
            for i in range(len(x)):
                h = load_whole(hidden, (start + i, j))
                d = d_score[i] * q * (1 - h * h)
                store_whole(d_z, (i, j), d)
                d_bias += d
                d_query += d_score[i] * h
            store(d_vectors, (task, 0, j), load(d_vectors, (task, 0, j)) + d_bias)
            store(d_vectors, (task, 1, j), load(d_vectors, (task, 1, j)) + d_query)
        matmul(x.T, d_z, d_weight[task], d_weight[task])
        if len(d_values):
            matmul(d_z[:, :width], weight, d_x, d_x)
            for i in range(0 if direct else len(x)):
                place = source_of(d_index, start + i)
                for j in range(0, dim, LANES):
                    store(d_values, (place, j), load(d_x, (i, j)))


def additive_pool_backward(
    rows: Rows,
    weight: Tensor,
    query: Tensor,
    pooled: Tensor,
    lse: Tensor,
    scores: Tensor,
    hidden: Tensor,
    d_pooled: Tensor,
    d_lse: Tensor | None,
    d_scores: Tensor | None,
    d_rows: Rows | None,
) -> tuple[Tensor, Tensor, Tensor]:
    width, dim = weight.shape
    tasks = task_count(2 * product_nanoseconds(rows.size, dim, width))
    d_weights, d_vectors = weight.new_zeros(tasks, dim, width), np.zeros((tasks, 2, width), np.float32)
    parallel(
        _backward,
        tasks,
        rows.values.numpy(),
        array_or(rows.index, NO_INDEX),
        rows.offsets.numpy(),
        NO_FLOATS if d_rows is None else pack(weight.numpy()),
        *(tensor.numpy() for tensor in (query, pooled, lse, scores, hidden, d_pooled)),
        array_or(d_lse, NO_FLOATS),
        array_or(d_scores, NO_FLOATS),
        scratch(tasks, 2, BLOCK, dim),
        scratch(tasks, BLOCK, row_step(width)),
        NO_FLOATS.reshape(0, dim) if d_rows is None else d_rows.values.numpy(),
        NO_INDEX if d_rows is None else array_or(d_rows.index, NO_INDEX),
        d_weights.numpy(),
        d_vectors,
    )
    d_weight = floats(width, dim)
    transpose((d_weights.sum(0) if tasks > 1 else d_weights[0]).numpy(), d_weight.numpy())
    return d_weight, torch.from_numpy(d_vectors[:, 0].sum(0)), torch.from_numpy(d_vectors[:, 1].sum(0))
