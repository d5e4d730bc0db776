"""The score of every key for every candidate. The keys of one category are scored in a row."""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.vector import buffer, load_whole, store_whole
from fastrec_kernels.serving import cpu_pairing
from fastrec_kernels.serving.cpu_first import CATEGORY, ITEM, SECOND, Parts, prepare
from fastrec_kernels.serving.cpu_layers import (
    BIAS,
    FACTOR,
    GATED,
    NONE,
    PANEL,
    SLOPE,
    WEIGHT,
    address,
    corner,
    list_layers,
    multiply,
    multiply_wide,
    panel_count,
    panel_of,
    pass_gate,
    run_layers,
    whole,
    widest,
)
from fastrec_kernels.serving.inputs import Context, Ids, Layer

TASK_KEYS = 64  # few, so that a thread that is held up leaves its share to the others
MARGIN = 32  # unused rows around a task's blocks. Another core that reads weights beside them would prefetch them away
PAIR_NANOSECONDS = 40  # with the usual sizes


class Scored(NamedTuple):
    order: np.ndarray  # [N]: which of the given keys each row of the next two is
    keys: np.ndarray  # [N, D]
    scores: np.ndarray  # [N, padded(C)]
    queries: np.ndarray  # [D, padded(C)]


@helper
def _factor(parts: Parts, which: int) -> np.intp:
    return address(parts.factors) + 4 * which if parts.factors[which] else NONE


@helper
def _products(queries: np.ndarray, keys: np.ndarray, n: int, low: int, high: int, out: np.ndarray) -> None:
    """Rows `low:high` of q ⊙ k."""
    for d in range(low, high):
        k = keys[np.uintp(n), np.uintp(d)]
        for j in range(0, PANEL, LANES):  # a constant bound, so that it is unrolled
            if j < out.shape[1]:
                store_whole(out, (d - low, j), load_whole(queries, (d, j)) * k)


@borrowing
def _score_panel(
    scored: Scored,
    low: int,
    left: int,
    category_row: np.ndarray,
    own: np.ndarray,
    zeros: np.ndarray,
    parts: Parts,
    layers: tuple,
    table: np.ndarray,
    blocks: tuple,
) -> None:
    """Rows from `low` and columns from `left` of the scores. `own` holds those keys' terms of the first layer."""
    (order, keys, scores, _), (queries, shared, z, products) = scored, blocks
    (dim, width), split, category = queries.shape, parts.for_item.shape[1], -1
    for d in range(dim):
        for j in range(0, width, LANES):
            store_whole(queries, (d, j), load_whole(scored.queries, (d, left + j)))
    for n in range(low, low + len(own)):
        if category_row[order[n]] != category:
            category, columns = category_row[order[n]], (address(zeros), NONE, _factor(parts, CATEGORY))
            _products(queries, keys, n, split, dim, products)
            multiply(parts.for_category, whole(products), whole(shared), corner(parts.bases, 0, left), columns, width)
        _products(queries, keys, n, 0, split, products)
        score, columns = corner(scores, n, left), (corner(own, n - low, 0)[0], table[0, SLOPE], _factor(parts, ITEM))
        out = whole(z) if len(table) > 1 else score
        multiply(parts.for_item, whole(products), out, whole(shared), columns, width)
        if table[0, GATED]:
            pass_gate(layers[0], z)
        run_layers(layers, table, 1, z, (products, z), score)


@borrowing
def _add_context(context: Context, ids: Ids, key: int, theta: np.ndarray, candidates: Ids, scores: np.ndarray) -> None:
    added = zero = np.float32(0)
    for k in range(len(context.bias)):
        described = context.by_category[ids.category_row[key], k] if len(context.by_category) else zero
        for term in range(len(context.buckets)):
            described += context.by_bucket[context.buckets[term, key], k]
        added += (theta[k] + context.bias[k]) * described
    item, category, item_bonus, category_bonus = ids.item[key], ids.category[key], context.bonus[0], context.bonus[1]
    for c in range(len(candidates.item)):
        bonus = item_bonus if candidates.item[c] == item else zero
        scores[c] += added + bonus + (category_bonus if candidates.category[c] == category else zero)


@jit
def _score(
    task: int, tasks: int, ids: Ids, candidates: Ids, layers: tuple, context: Context, parts: Parts, scored: Scored
) -> None:
    (low, high), (dim, columns), units = share(len(scored.order), task, tasks), scored.queries.shape, len(parts.bases)
    own, zeros = buffer(high - low, parts.for_key.shape[1]), np.zeros(max(units, TASK_KEYS), np.float32)
    multiply_wide(scored.keys[low:high], parts.for_key, own, zeros)
    table, panels = list_layers(layers), panel_count(columns)
    tallest = max(widest(table), dim)
    if len(table) > 1:
        table[1, WEIGHT], table[1, BIAS] = address(parts.second), address(parts.second_bias)
        table[1, FACTOR] = _factor(parts, SECOND)
    for panel in range(panels):
        left, width = panel_of(columns, panel, panels)
        room = buffer(2 * MARGIN + dim + units + 2 * tallest, width)[MARGIN:]
        edge = dim + units + tallest
        blocks = room[:dim], room[dim : dim + units], room[dim + units : edge], room[edge : edge + tallest]
        _score_panel(scored, low, left, ids.category_row, own, zeros, parts, layers, table, blocks)
    for n in range(low, high):
        _add_context(context, ids, scored.order[n], own[n - low, units:], candidates, scored.scores[n])


def find_scores(
    tables: tuple[np.ndarray, np.ndarray], ids: Ids, candidates: Ids, layers: tuple[Layer, ...], context: Context
) -> Scored:
    """`tables` are the embeddings of items and of categories. Rows are not checked."""
    order = ids.category_row.argsort()
    *arrays, parts = prepare(tables, ids, order, candidates, *layers[:2], context.weight, cpu_pairing.PAYS)
    scored = Scored(order, *arrays)
    threads = task_count(scored.scores.size * PAIR_NANOSECONDS)
    tasks = -(-len(order) // (threads * TASK_KEYS)) * threads
    parallel(_score, tasks, ids, candidates, layers, context, parts, scored)
    return scored
