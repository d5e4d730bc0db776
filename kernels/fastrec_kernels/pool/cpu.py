"""Segment pooling in Numba."""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, share_segments, task_count
from fastrec_kernels.cpu.maths import exp
from fastrec_kernels.cpu.vector import load, load_whole, splat, store, store_whole, total
from fastrec_kernels.rows import Rows

BLOCK = 32  # rows that stay in the first-level cache while each candidate and axis reads them
MAX_PIECE = 2048  # rows summed in float32. A longer sequence is cut, and its pieces are merged in float64
_NO_INDEX, _NO_PARTITION = np.empty(0, np.int64), np.empty((0, 1), np.int64)


@helper
def _place(index: np.ndarray, n: int) -> int:
    return index[n] if len(index) else n


@helper
def _group(partition: np.ndarray, n: int, axis: int) -> int:
    return partition[n, axis] if len(partition) else 0


@helper
def _weigh(
    scores: np.ndarray,
    partition: np.ndarray,
    levels: np.ndarray,
    softmax: bool,
    block: tuple[int, int, int, int],
    weights: np.ndarray,
) -> None:
    """The weights of a block of rows for one candidate and axis: exp(score − levels[c, partition]), or the scores."""
    first, count, c, axis = block
    for i in range(count):
        level = levels[c, _group(partition, first + i, axis)]
        weights[i] = scores[first + i, c] - level if softmax and level > -np.inf else scores[first + i, c]
    if softmax:
        for i in range(0, count, LANES):
            store_whole(weights, i, exp(load_whole(weights, i)))


@helper
def _find_peaks(scores: np.ndarray, partition: np.ndarray, start: int, stop: int, peaks: np.ndarray) -> None:
    for c in range(scores.shape[1]):
        if len(partition) == 0:
            peak = peaks[c, 0]
            for n in range(start, stop):
                peak = max(peak, scores[n, c])
            peaks[c, 0] = peak
            continue
        for n in range(start, stop):
            for axis in range(partition.shape[1]):
                p = partition[n, axis]
                peaks[c, p] = max(peaks[c, p], scores[n, c])


@jit
def _pool(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    partition: np.ndarray,
    softmax: bool,
    pooled: np.ndarray,
    lse: np.ndarray,
    exact_lse: np.ndarray,
    scratch: np.ndarray,
) -> None:
    _, candidates, partitions, dim = pooled.shape
    weights, totals = scratch[task, :BLOCK], scratch[task, BLOCK:]
    low, high = share_segments(offsets, task, tasks)
    for b in range(low, high):
        start, stop, peaks = offsets[b], offsets[b + 1], lse[b]
        for c in range(candidates):
            for p in range(partitions):
                peaks[c, p], totals[c * partitions + p] = -np.inf if softmax else 0.0, 0.0
                for j in range(0, dim, LANES):
                    store(pooled, (b, c, p, j), 0.0)
        if softmax:
            _find_peaks(scores, partition, start, stop, peaks)

        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            # Without partitions every row goes to one place, where adding four at a time shortens the wait for it.
            in_fours = 0 if len(partition) else count - count % 4
            for c in range(candidates):
                for axis in range(partition.shape[1]):
                    _weigh(scores, partition, peaks, softmax, (first, count, c, axis), weights)
                    for i in range(0, in_fours, 4):
                        n, w0, w1, w2, w3 = first + i, weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
                        r0, r1 = _place(index, n), _place(index, n + 1)
                        r2, r3 = _place(index, n + 2), _place(index, n + 3)
                        totals[c * partitions] += w0 + w1 + w2 + w3 if softmax else np.float32(4)
                        for j in range(0, dim, LANES):
                            terms = w0 * load(values, (r0, j)) + w1 * load(values, (r1, j))
                            terms = terms + w2 * load(values, (r2, j)) + w3 * load(values, (r3, j))
                            store(pooled, (b, c, 0, j), load(pooled, (b, c, 0, j)) + terms)
                    for i in range(in_fours, count):
                        p, row, w = _group(partition, first + i, axis), _place(index, first + i), weights[i]
                        totals[c * partitions + p] += w if softmax else np.float32(1)
                        for j in range(0, dim, LANES):
                            store(pooled, (b, c, p, j), load(pooled, (b, c, p, j)) + w * load(values, (row, j)))

        for c in range(candidates):
            for p in range(partitions):
                mass = totals[c * partitions + p]
                level = peaks[c, p] + np.log(np.float64(mass)) if mass != 0 else -np.inf
                lse[b, c, p] = level
                if len(exact_lse):
                    exact_lse[b, c, p] = level
                if softmax and mass != 0:
                    share_of_one = np.float32(1) / mass
                    for j in range(0, dim, LANES):
                        store(pooled, (b, c, p, j), load(pooled, (b, c, p, j)) * share_of_one)


@jit
def _pool_backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    partition: np.ndarray,
    softmax: bool,
    pooled: np.ndarray,
    lse: np.ndarray,
    d_pooled: np.ndarray,
    d_lse: np.ndarray,
    d_values: np.ndarray,
    d_index: np.ndarray,
    d_scores: np.ndarray,
    scratch: np.ndarray,
) -> None:
    batch, candidates, partitions, dim = pooled.shape
    weights, baselines = scratch[task, :BLOCK], scratch[task, BLOCK:]
    low, high = share(len(scores), task, tasks)
    for b in range(batch):
        start, stop = max(offsets[b], low), min(offsets[b + 1], high)
        if start >= stop:
            continue
        levels = lse[b]
        for c in range(candidates if softmax else 0):
            for p in range(partitions):
                baseline = np.float32(0)
                if levels[c, p] != -np.inf:
                    dot = splat(0.0)
                    for j in range(0, dim, LANES):
                        dot += load(pooled, (b, c, p, j)) * load(d_pooled, (b, c, p, j))
                    baseline = total(dot) - d_lse[b, c, p] if len(d_lse) else total(dot)
                baselines[c * partitions + p] = baseline

        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            for c in range(candidates):
                for axis in range(partition.shape[1]):
                    _weigh(scores, partition, levels, softmax, (first, count, c, axis), weights)
                    for n in range(first, first + count):
                        p, w = _group(partition, n, axis), weights[n - first]
                        row, d_row, dot = _place(index, n), _place(d_index, n), splat(0.0)
                        for j in range(0, dim, LANES):
                            gradient = load(d_pooled, (b, c, p, j))
                            dot += load(values, (row, j)) * gradient
                            so_far = load(d_values, (d_row, j)) if c or axis else splat(0.0)
                            store(d_values, (d_row, j), so_far + w * gradient)
                        d_score = w * (total(dot) - baselines[c * partitions + p]) if softmax else total(dot)
                        d_scores[n, c] = d_scores[n, c] + d_score if axis else d_score


def _cut(offsets: np.ndarray, limit: int) -> np.ndarray:
    """Offsets with more entries, so that no piece is longer than `limit`."""
    lengths = np.diff(offsets)
    cuts = [np.arange(offsets[b] + limit, offsets[b + 1], limit) for b in np.flatnonzero(lengths > limit)]
    return np.sort(np.concatenate([offsets, *cuts])) if cuts else offsets


@jit
def _merge(
    offsets: np.ndarray,
    cuts: np.ndarray,
    pieces: np.ndarray,
    piece_lse: np.ndarray,
    softmax: bool,
    pooled: np.ndarray,
    lse: np.ndarray,
) -> None:
    """Each sequence's results from those of its pieces, which weigh as much as their share of the log-sum-exp."""
    batch, candidates, partitions, dim = pooled.shape
    sums, high = np.empty(dim, np.float64), 0
    for b in range(batch):
        low, high = high, high + 1
        while cuts[high] < offsets[b + 1]:
            high += 1
        for c in range(candidates):
            for p in range(partitions):
                peak, mass = -np.inf, 0.0
                for piece in range(low, high):
                    peak = max(peak, piece_lse[piece, c, p])
                for j in range(dim):
                    sums[j] = 0.0
                for piece in range(low, high):
                    level = piece_lse[piece, c, p]
                    weight = np.exp(level - peak) if level != -np.inf else 0.0
                    mass += weight
                    for j in range(dim):
                        sums[j] += pieces[piece, c, p, j] * (weight if softmax else 1.0)
                lse[b, c, p] = peak + np.log(mass)
                factor = 1 / mass if softmax and mass != 0 else 1.0
                for j in range(dim):
                    pooled[b, c, p, j] = sums[j] * factor


def _task_count(rows: Rows, scores: Tensor, groups: np.ndarray, pooled_size: int) -> int:
    return task_count(scores.numel() * groups.shape[1] * (2 + rows.dim / 32) + pooled_size / 8)


def _scratch(tasks: int, groups: int) -> np.ndarray:
    """A block's weights and a number for each group. The tasks' parts share no cache line."""
    return np.zeros((tasks, BLOCK + groups + 16), np.float32)


def _index(rows: Rows) -> np.ndarray:
    return _NO_INDEX if rows.index is None else rows.index.numpy()


def segment_pool(
    rows: Rows, scores: Tensor, partition: Tensor | None, partitions: int, softmax: bool
) -> tuple[Tensor, Tensor]:
    size, candidates = scores.shape
    shape = (rows.batch, candidates, partitions)
    pooled, lse = scores.new_empty(*shape, rows.dim), scores.new_empty(shape)
    groups = _NO_PARTITION if partition is None else partition.numpy()
    tasks = _task_count(rows, scores, groups, pooled.numel())
    limit = MAX_PIECE if tasks == 1 else min(MAX_PIECE, max(size // (2 * tasks), BLOCK))
    offsets = rows.offsets.numpy()
    cuts = offsets if size <= limit else _cut(offsets, limit)

    def run(*outputs: np.ndarray) -> None:
        inputs = rows.values.numpy(), _index(rows), cuts, scores.numpy(), groups, softmax
        parallel(_pool, tasks, *inputs, *outputs, _scratch(tasks, candidates * partitions))

    if cuts is offsets:
        run(pooled.numpy(), lse.numpy(), np.empty((0, 0, 0)))
    else:
        shape = (len(cuts) - 1, candidates, partitions)
        pieces, piece_lse = np.empty((*shape, rows.dim), np.float32), np.empty(shape)
        run(pieces, np.empty(shape, np.float32), piece_lse)
        _merge(offsets, cuts, pieces, piece_lse, softmax, pooled.numpy(), lse.numpy())
    return pooled, lse


def segment_pool_backward(
    rows: Rows,
    scores: Tensor,
    partition: Tensor | None,
    softmax: bool,
    pooled: Tensor,
    lse: Tensor,
    d_pooled: Tensor,
    d_lse: Tensor | None,
    d_rows: Rows,
) -> Tensor:
    d_scores = torch.empty_like(scores)
    if scores.shape[1] == 0:
        d_rows.values.zero_()
        return d_scores
    groups = _NO_PARTITION if partition is None else partition.numpy()
    tasks = _task_count(rows, scores, groups, pooled.numel())
    inputs = rows.values.numpy(), _index(rows), rows.offsets.numpy(), scores.numpy(), groups, softmax
    given = d_pooled.numpy(), np.empty((0, 0, 0), np.float32) if d_lse is None else d_lse.numpy()
    found = d_rows.values.numpy(), _index(d_rows), d_scores.numpy()
    scratch = _scratch(tasks, lse.shape[1] * lse.shape[2])
    parallel(_pool_backward, tasks, *inputs, pooled.numpy(), lse.numpy(), *given, *found, scratch)
    return d_scores
