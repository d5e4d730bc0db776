"""From the scores to the logits: each partition is pooled, the pools are formed, and the final MLP reads them."""

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, task_count
from fastrec_kernels.cpu.maths import exp
from fastrec_kernels.cpu.vector import (
    Vector,
    buffer,
    load,
    load_whole,
    maximum,
    padded,
    splat,
    store_whole,
    where,
)
from fastrec_kernels.serving.cpu_layers import (
    DEPTH,
    NO_START,
    NONE,
    address,
    corner,
    list_layers,
    multiply,
    panel_count,
    panel_of,
    run_layers,
    whole,
    widest,
)
from fastrec_kernels.serving.cpu_scores import Scored
from fastrec_kernels.serving.inputs import Layer, Pools

LOWEST = float(np.finfo(np.float32).min)  # an empty partition's peak: finite, so that differences of peaks are too
BLOCK = 64  # keys whose weights are summed by one product


@helper
def _list_members(partition: np.ndarray, order: np.ndarray, partitions: int) -> tuple[np.ndarray, np.ndarray]:
    """Offsets [P + 1] into a list of each partition's rows."""
    offsets, members = np.zeros(partitions + 2, np.intp), np.empty(partition.size, np.intp)
    for p in partition.ravel():
        offsets[p + 2] += 1
    for p in range(partitions):
        offsets[p + 2] += offsets[p + 1]
    for n in range(len(order)):
        for p in partition[order[n]]:
            members[offsets[p + 1]] = n
            offsets[p + 1] += 1
    return offsets, members


@helper
def _pool(scored: Scored, left: int, width: int, partition: np.ndarray, partitions: int, softmax: bool) -> tuple:
    """Each partition's largest score, the total of its weights below that peak, and its weighted sum [P * D]."""
    (order, keys, scores, _), dim = scored, scored.keys.shape[1]
    peaks, totals, sums = buffer(partitions, width), buffer(partitions, width), buffer(partitions * dim, width)
    weights, gathered, zeros = buffer(BLOCK, width), buffer(BLOCK, padded(dim)), np.zeros(dim, np.float32)
    offsets, members = _list_members(partition, order, partitions)
    for p in range(partitions):
        rows, pooled = members[offsets[p] : offsets[p + 1]], corner(sums, p * dim, 0)
        for j in range(0, width, LANES):
            peak = splat(LOWEST if softmax else 0.0)
            for n in rows[: len(rows) * softmax]:
                peak = maximum(peak, load_whole(scores, (n, left + j)))
            store_whole(peaks, (p, j), peak)
            store_whole(totals, (p, j), 0.0 if softmax else len(rows))
        for low in range(0, max(len(rows), 1), BLOCK):
            some = rows[low : low + BLOCK]
            for j in range(0, width, LANES):
                peak, total = load_whole(peaks, (p, j)), splat(0.0)
                for i in range(len(some)):
                    weight = load_whole(scores, (some[i], left + j))
                    if softmax:
                        weight = exp(weight - peak)
                        total += weight
                    store_whole(weights, (i, j), weight)
                store_whole(totals, (p, j), load_whole(totals, (p, j)) + total)
            for i in range(len(some)):
                for d in range(0, dim, LANES):
                    store_whole(gathered, (i, d), load(keys, (some[i], d)))
            so_far = pooled if low else NO_START
            multiply(gathered[: len(some), :dim].T, whole(weights), pooled, so_far, (address(zeros), NONE, NONE), width)
    return peaks, totals, sums


@helper
def _unite(members: np.ndarray, pool: int, parts: tuple, j: int) -> tuple[Vector, Vector]:
    """The peak and the total of a union of partitions."""
    (peaks, totals, _), peak, total = parts, splat(LOWEST), splat(0.0)
    for p in range(len(peaks)):
        if members[pool, p]:
            peak = maximum(peak, load_whole(peaks, (p, j)))
    for p in range(len(peaks)):
        if members[pool, p]:
            total += load_whole(totals, (p, j)) * exp(load_whole(peaks, (p, j)) - peak)
    return peak, total


@borrowing
def _write_inputs(queries: np.ndarray, column: int, pools: Pools, parts: tuple, x: np.ndarray, j: int) -> None:
    """Columns from j of [q, E, E ⊙ q, mass]."""
    (peaks, _, sums), members, dim, count = parts, pools.members, len(queries), len(pools.members) - 1
    for d in range(dim):
        store_whole(x, (d, j), load_whole(queries, (d, column)))
    overall = _unite(members, count, parts, j)
    for pool in range(count):
        own, top = _unite(members, pool, parts, j), (1 + pool) * dim
        peak, total = overall if pools.weighted else own
        for d in range(dim):
            store_whole(x, (top + d, j), 0.0)
        for p in range(len(peaks)):
            if members[pool, p]:
                gain = where(total == 0.0, 0.0, exp(load_whole(peaks, (p, j)) - peak) / total)
                gain = gain if pools.softmax else splat(1.0)
                for d in range(dim):
                    term = gain * load_whole(sums, (p * dim + d, j))
                    store_whole(x, (top + d, j), load_whole(x, (top + d, j)) + term)
        for d in range(dim):
            store_whole(x, (top + count * dim + d, j), load_whole(x, (top + d, j)) * load_whole(x, (d, j)))
        if pools.mass:  # softplus(peak + log(total)), in a form that cannot overflow
            row, above = (1 + 2 * count) * dim + pool, maximum(own[0], 0.0)
            store_whole(x, (row, j), exp(-above) + own[1] * exp(own[0] - above))
            for lane in range(j, j + LANES):
                x[row, lane] = np.log(x[row, lane])
            store_whole(x, (row, j), load_whole(x, (row, j)) + above)


@jit
def _logits(
    task: int,
    tasks: int,
    scored: Scored,
    partition: np.ndarray,
    pools: Pools,
    features: np.ndarray,
    layers: tuple,
    logits: np.ndarray,
) -> None:
    columns, partitions = scored.queries.shape[1], pools.members.shape[1]
    left, width = panel_of(columns, task, tasks)
    parts, table = _pool(scored, left, width, partition, partitions, pools.softmax), list_layers(layers)
    x, blocks = buffer(table[0, DEPTH], width), (buffer(widest(table), width), buffer(widest(table), width))
    for j in range(0, width, LANES):
        _write_inputs(scored.queries, left + j, pools, parts, x, j)
        for i in range(len(features)):
            store_whole(x, (len(x) - len(features) + i, j), features[i])
    run_layers(layers, table, 0, x, blocks, (address(logits) + 4 * left, 0))


def find_logits(
    scored: Scored, count: int, partition: np.ndarray, pools: Pools, features: np.ndarray, layers: tuple[Layer, ...]
) -> np.ndarray:
    """The logits of `count` candidates. `partition` is uint8 [N, axes], and `features` ends the MLP's input."""
    columns = scored.queries.shape[1]
    logits = np.empty(columns, np.float32)
    threads = task_count(scored.scores.size * 2 + columns * layers[0].weight.size / 100)
    tasks = min(-(-panel_count(columns) // threads) * threads, columns // LANES)
    parallel(_logits, tasks, scored, partition, pools, features, layers, logits)
    return logits[:count]
