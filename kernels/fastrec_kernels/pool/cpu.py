"""Segment pooling in Numba.

A group is one sequence's partition for one candidate. The kernels see pooled [B, C, P, D] as [groups, D].
"""

import numpy as np
from torch import Tensor

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import jit, parallel, share, share_segments, task_count
from fastrec_kernels.cpu.maths import exp
from fastrec_kernels.cpu.vector import buffer, load, load_whole, maximum, padded, splat, store, store_whole, total
from fastrec_kernels.pool.cpu_pieces import cut, merge
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, array_or, fetch_row, floats, source_of

BLOCK = 32  # rows that stay in the first-level cache while each axis and candidate reads them
AHEAD = 24  # rows between the one that is asked of the memory and the one that is used
MAX_PIECE = 2048  # rows summed in float32
_NO_PARTITION, _NOT_EXACT = np.empty((0, 1), np.int64), np.empty(0)


@borrowing
def _list_partitions(partition: np.ndarray, first: int, count: int, axis: int, ids: np.ndarray) -> None:
    for i in range(count):
        ids[i] = partition[first + i, axis] if len(partition) else 0


@borrowing
def _weigh(scores: np.ndarray, block: tuple, ids: np.ndarray, levels: np.ndarray, weights: np.ndarray) -> None:
    """A block's weights for one candidate: exp(score − levels[partition, c]), or the scores if there are no levels."""
    first, count, c = block
    for i in range(count):
        score = scores[np.uintp(first + i), c]
        weights[i] = score - levels[ids[i], c] if len(levels) else score
    for i in range(0, count if len(levels) else 0, LANES):
        store_whole(weights, i, exp(load_whole(weights, i)))


@borrowing
def _find_peaks(scores: np.ndarray, partition: np.ndarray, start: int, stop: int, peaks: np.ndarray) -> None:
    """Each partition's largest score [P, C]. It stays finite, so that a score of -inf always weighs 0."""
    lowest = np.finfo(np.float32).min
    for c in range(0, scores.shape[1], LANES):
        for p in range(len(peaks)):
            store_whole(peaks, (p, c), lowest)
        if len(partition) == 0:
            peak = splat(lowest)
            for n in range(start, stop):
                peak = maximum(peak, load(scores, (n, c)))
            store_whole(peaks, (0, c), peak)
            continue
        for n in range(start, stop):
            for axis in range(partition.shape[1]):
                at = partition[n, axis], c
                store_whole(peaks, at, maximum(load_whole(peaks, at), load(scores, (n, c))))


@jit
def _pool(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    partition: np.ndarray,
    partitions: int,
    softmax: bool,
    pooled: np.ndarray,
    lse: np.ndarray,
    exact_lse: np.ndarray,
) -> None:
    candidates, dim = scores.shape[1], values.shape[1]
    weights, ids = buffer(1, BLOCK)[0], np.empty(BLOCK, np.uintp)
    peaks, totals = buffer(partitions if softmax else 0, padded(candidates)), buffer(candidates, partitions)
    low, high = share_segments(offsets, task, tasks)
    for b in range(low, high):
        start, stop, top = offsets[b], offsets[b + 1], b * candidates * partitions
        for c in range(candidates):
            for p in range(partitions):
                totals[c, p] = 0
                for j in range(0, dim, LANES):
                    store(pooled, (top + c * partitions + p, j), 0.0)
        if softmax:
            _find_peaks(scores, partition, start, stop, peaks)

        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            for axis in range(partition.shape[1]):
                _list_partitions(partition, first, count, axis, ids)
                for c in range(candidates):
                    _weigh(scores, (first, count, c), ids, peaks, weights)
                    i = 0
                    while i < count:
                        n, p = first + i, ids[i]
                        group, r0, w0 = top + c * partitions + np.intp(p), source_of(index, n), weights[i]
                        # Rows that go to one place would each wait for the last one's sum, so they go four at a time.
                        taken = 4 if i + 3 < count and (ids[i + 1] == p) & (ids[i + 2] == p) & (ids[i + 3] == p) else 1
                        for later in range(0 if c or axis else taken):
                            fetch_row(values, index, n + later + AHEAD)
                        if taken == 1:
                            totals[c, p] += w0 if softmax else np.float32(1)
                            for j in range(0, dim, LANES):
                                store(pooled, (group, j), load(pooled, (group, j)) + w0 * load(values, (r0, j)))
                        else:
                            w1, w2, w3 = weights[i + 1], weights[i + 2], weights[i + 3]
                            r1, r2, r3 = source_of(index, n + 1), source_of(index, n + 2), source_of(index, n + 3)
                            totals[c, p] += w0 + w1 + w2 + w3 if softmax else np.float32(4)
                            for j in range(0, dim, LANES):
                                terms = w0 * load(values, (r0, j)) + w1 * load(values, (r1, j))
                                terms = terms + w2 * load(values, (r2, j)) + w3 * load(values, (r3, j))
                                store(pooled, (group, j), load(pooled, (group, j)) + terms)
                        i += taken

        for c in range(candidates):
            for p in range(partitions):
                group, mass, level = top + c * partitions + p, totals[c, p], -np.inf
                if mass != 0:
                    level = np.log(np.float64(mass)) + (peaks[p, c] if softmax else 0.0)
                    for j in range(0, dim if softmax else 0, LANES):
                        store(pooled, (group, j), load(pooled, (group, j)) * (np.float32(1) / mass))
                lse[group] = level
                if len(exact_lse):
                    exact_lse[group] = level


@jit
def _pool_backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    partition: np.ndarray,
    partitions: int,
    softmax: bool,
    outputs: tuple,
    d_values: np.ndarray,
    d_index: np.ndarray,
    d_scores: np.ndarray,
) -> None:
    """No sum runs over rows, so a task takes an even share of them, wherever the sequences begin."""
    (pooled, lse, d_pooled, d_lse), candidates, dim = outputs, scores.shape[1], values.shape[1]
    weights, ids = buffer(1, BLOCK)[0], np.empty(BLOCK, np.uintp)
    levels, baselines = buffer(partitions if softmax else 0, candidates), buffer(candidates, partitions)
    low, high = share(len(scores), task, tasks)
    for b in range(len(offsets) - 1):
        start, stop, top = max(offsets[b], low), min(offsets[b + 1], high), b * candidates * partitions
        for c in range(candidates if softmax and start < stop else 0):
            for p in range(partitions):
                group, dot = top + c * partitions + p, splat(0.0)
                levels[p, c], baselines[c, p] = 0, 0
                if lse[group] != -np.inf:
                    for j in range(0, dim, LANES):
                        dot += load(pooled, (group, j)) * load(d_pooled, (group, j))
                    levels[p, c], baselines[c, p] = lse[group], total(dot) - d_lse[group] if len(d_lse) else total(dot)

        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            for axis in range(partition.shape[1]):
                _list_partitions(partition, first, count, axis, ids)
                for c in range(candidates):
                    _weigh(scores, (first, count, c), ids, levels, weights)
                    for i in range(count):
                        n, p, w, dot = first + i, ids[i], weights[i], splat(0.0)
                        group = top + c * partitions + np.intp(p)
                        row, d_row = source_of(index, n), source_of(d_index, n)
                        if not (c or axis):
                            fetch_row(values, index, n + AHEAD)
                            fetch_row(d_values, d_index, n + AHEAD)
                        for j in range(0, dim, LANES):
                            gradient = load(d_pooled, (group, j))
                            dot += load(values, (row, j)) * gradient
                            so_far = load(d_values, (d_row, j)) if c or axis else splat(0.0)
                            store(d_values, (d_row, j), so_far + w * gradient)
                        d_score, at = w * (total(dot) - baselines[c, p]) if softmax else total(dot), (np.uintp(n), c)
                        d_scores[at] = d_scores[at] + d_score if axis else d_score


def _task_count(scores: np.ndarray, ids: np.ndarray, pooled: np.ndarray) -> int:
    return task_count(scores.size * ids.shape[1] * (2 + pooled.shape[1] / 16) + pooled.size / 8)


def segment_pool(
    rows: Rows, scores: Tensor, partition: Tensor | None, partitions: int, softmax: bool
) -> tuple[Tensor, Tensor]:
    values, offsets = rows.values.numpy(), rows.offsets.numpy()
    given, ids = scores.numpy(), array_or(partition, _NO_PARTITION)
    (size, candidates), dim = given.shape, values.shape[1]
    shape = (len(offsets) - 1, candidates, partitions)
    pooled, lse = floats(*shape, dim), floats(*shape)
    outputs = pooled.numpy().reshape(-1, dim), lse.numpy().reshape(-1), _NOT_EXACT
    tasks = _task_count(given, ids, outputs[0])
    limit = MAX_PIECE if tasks == 1 else min(MAX_PIECE, max(size // tasks + 1, BLOCK))
    cuts = cut(offsets, limit)
    if cuts is not offsets:
        groups = (len(cuts) - 1) * candidates * partitions
        outputs = floats(groups, dim).numpy(), np.empty(groups, np.float32), np.empty(groups)
    parallel(_pool, tasks, values, array_or(rows.index, NO_INDEX), cuts, given, ids, partitions, softmax, *outputs)
    if cuts is not offsets:
        shape = (len(cuts) - 1, candidates, partitions)
        pieces, piece_lse = outputs[0].reshape(*shape, dim), outputs[2].reshape(shape)
        merge(offsets, cuts, pieces, piece_lse, softmax, pooled.numpy(), lse.numpy())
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
    given, ids, d_scores = scores.numpy(), array_or(partition, _NO_PARTITION), floats(*scores.shape)
    if given.shape[1] == 0:
        d_rows.values.zero_()
    _, _, partitions, dim = pooled.shape
    outputs = (
        pooled.numpy().reshape(-1, dim),
        lse.numpy().reshape(-1),
        d_pooled.numpy().reshape(-1, dim),
        array_or(d_lse, NO_FLOATS).reshape(-1),
    )
    source = rows.values.numpy(), array_or(rows.index, NO_INDEX), rows.offsets.numpy()
    found = d_rows.values.numpy(), array_or(d_rows.index, NO_INDEX), d_scores.numpy()
    parallel(
        _pool_backward, _task_count(given, ids, outputs[0]), *source, given, ids, partitions, softmax, outputs, *found
    )
    return d_scores
