"""The forward pass of additive attention pooling on the CPU.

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
from fastrec_kernels.cpu.matmul import gather_rows, matmul, product_nanoseconds
from fastrec_kernels.cpu.panels import LARGE_WEIGHT, pack, product
from fastrec_kernels.cpu.tile import BLOCK
from fastrec_kernels.cpu.vector import (
    buffer,
    lane_numbers,
    largest,
    load,
    load_whole,
    maximum,
    padded,
    splat,
    store,
    store_whole,
    total,
    where,
)
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, NO_MASK, NO_ROWS, array_or, floats, sequence_at
from fastrec_kernels.rows.reference import gather


@helper
def _log_add(a: float, b: float) -> float:
    return b if a == -np.inf else (a if a > b else b) + math.log1p(math.exp(-abs(a - b)))


@helper
def _pool_piece(x: np.ndarray, scores: np.ndarray, weights: np.ndarray, pooled: np.ndarray, lse: float) -> float:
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
    values: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    query: np.ndarray,
    keep: np.ndarray,
    hidden: np.ndarray,
    scores: np.ndarray,
    pooled: np.ndarray,
    lse: np.ndarray,
    continued: np.ndarray,
) -> None:
    """A sequence that an earlier task began is pooled into `continued[task]` and `lse[B + task]`.

    An empty `hidden` is not kept. With an empty `weight`, `hidden` arrives holding the projection.
    """
    first, last = share(len(scores), task, tasks)
    b, weights = sequence_at(offsets, first), buffer(1, BLOCK + LANES)[0]
    gathered, passing = buffer(BLOCK if len(index) else 0, values.shape[1]), buffer(BLOCK, padded(len(bias)))
    whole_query = buffer(1, padded(len(query)))[0]
    for j in range(0, len(query), LANES):
        store_whole(whole_query, j, load(query, j))
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        x = gather_rows(values, index, start, stop, gathered)
        h = hidden[start:stop] if len(hidden) else passing[: len(x)]
        if len(weight):
            matmul(x, weight, h[:, : len(bias)], bias)
        for j in range(len(bias) // LANES * LANES, h.shape[1], LANES):
            for i in range(len(x)):
                store_whole(h, (i, j), where(lane_numbers() < len(bias) - j, load_whole(h, (i, j)), 0))
        for i in range(len(x)):
            score = splat(0)
            for j in range(0, len(bias), LANES):
                activation = tanh(load_whole(h, (i, j)))
                store_whole(h, (i, j), activation)
                score += activation * load_whole(whole_query, j)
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
def _join(offsets: np.ndarray, pooled: np.ndarray, lse: np.ndarray, continued: np.ndarray) -> None:
    """Blend in the pieces of the sequences that cross from one task to the next."""
    for task in range(1, len(continued)):
        b, piece = sequence_at(offsets, share(offsets[-1], task, len(continued))[0]), lse[len(pooled) + task]
        if piece != -np.inf:
            blended = _log_add(lse[b], piece)
            kept, gain = math.exp(lse[b] - blended), math.exp(piece - blended)
            for j in range(0, pooled.shape[1], LANES):
                store(pooled, (b, j), kept * load(pooled, (b, j)) + gain * load(continued, (task, j)))
            lse[b] = blended


def has_few_rows(rows: Rows, weight: Tensor) -> bool:
    """Whether moving the weight costs more than using it. Its products are then divided by columns, not by rows."""
    return 0 < rows.size <= 2 * BLOCK and weight.numel() >= LARGE_WEIGHT


def additive_pool(
    rows: Rows, weight: Tensor, bias: Tensor, query: Tensor, keep: Tensor | None, hidden: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    size, batch, (width, dim) = rows.size, rows.batch, weight.shape
    tasks = task_count(product_nanoseconds(size, dim, width + 32))
    offsets, scores, pooled = rows.offsets.numpy(), floats(size), weight.new_zeros(batch, dim)
    if has_few_rows(rows, weight):
        packed, hidden = NO_FLOATS, floats(size, padded(width)) if hidden is None else hidden
        product(gather(rows).numpy(), weight.numpy().T, hidden.numpy(), bias.numpy())
    else:
        packed = pack(weight.numpy().T)
    # Double precision, since a long sequence is blended many times.
    results = pooled.numpy(), np.full(batch + tasks, -np.inf), np.zeros((tasks, dim), np.float32)
    parallel(
        _forward,
        tasks,
        rows.values.numpy(),
        array_or(rows.index, NO_INDEX),
        offsets,
        packed,
        bias.numpy(),
        query.numpy(),
        array_or(keep, NO_MASK),
        array_or(hidden, NO_ROWS),
        scores.numpy(),
        *results,
    )
    if tasks > 1:
        _join(offsets, *results)
    return pooled, torch.from_numpy(results[1][:batch].astype(np.float32)), scores
