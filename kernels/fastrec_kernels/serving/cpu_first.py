"""The embeddings, and the scorer's first layer in parts.

That layer is (W_q + W_d) q + b + (W_k − W_d) k + W_m (q ⊙ k), and only its last term is of a pair. An embedding is
item ‖ category, so the keys of one category also share the second part of that term.
"""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit
from fastrec_kernels.cpu.vector import buffer, load, padded, prefetch, store
from fastrec_kernels.serving.cpu_layers import SIGMOID, multiply_wide
from fastrec_kernels.serving.cpu_pairing import has_outlier, mean_square, pair_up
from fastrec_kernels.serving.inputs import Ids, Layer

AHEAD = 24  # ids between asking for an embedding and reading it
ITEM, CATEGORY, SECOND = range(3)  # the entries of `Parts.factors`


class Parts(NamedTuple):
    bases: np.ndarray  # [H, padded(C)]: the term of each query, and the bias
    for_key: np.ndarray  # [D, padded(H + K)]: (W_k − W_d)ᵀ, then θᵀ
    for_item: np.ndarray  # [H, item width] of W_m
    for_category: np.ndarray  # [H, category width]
    second: np.ndarray  # a copy of the second layer's weight
    second_bias: np.ndarray
    factors: np.ndarray  # what `pair_up` returned for those three weights


@borrowing
def _embed(tables: tuple, ids: Ids, order: np.ndarray, out: np.ndarray) -> None:
    left = 0
    for table, rows in ((tables[0], ids.item_row), (tables[1], ids.category_row)):
        for n in range(len(order)):
            prefetch(table, (rows[order[min(n + AHEAD, len(order) - 1)]], 0))
            for d in range(0, table.shape[1], LANES):
                store(out, (n, left + d), load(table, (rows[order[n]], d)))
        left += table.shape[1]


@borrowing
def _split(weight: np.ndarray, theta: np.ndarray, for_query: np.ndarray, parts: Parts) -> None:
    (units, dim), split = for_query.shape, parts.for_item.shape[1]
    for h in range(units):
        for d in range(dim):
            for_query[h, d] = weight[h, d] + weight[h, 2 * dim + d]
            parts.for_key[d, h] = weight[h, dim + d] - weight[h, 2 * dim + d]
        for d in range(split):
            parts.for_item[h, d] = weight[h, 3 * dim + d]
        for d in range(dim - split):
            parts.for_category[h, d] = weight[h, 3 * dim + split + d]
    for h in range(units, parts.for_key.shape[1]):
        for d in range(dim):
            parts.for_key[d, h] = theta[h - units, d] if h - units < len(theta) else 0


@helper
def _pair_up_layers(
    parts: Parts, for_query: np.ndarray, bias: np.ndarray, keys: np.ndarray, queries: np.ndarray, kind: int
) -> None:
    """The size of each layer's input is estimated as if its terms were independent."""
    (units, dim), split, zero = for_query.shape, parts.for_item.shape[1], np.intp(0)
    of_keys = mean_square(keys, zero, split), mean_square(keys, split, dim)
    of_queries = mean_square(queries, zero, split), mean_square(queries, split, dim)
    of_item, of_category = of_keys[0] * of_queries[0], of_keys[1] * of_queries[1]
    z_square = (
        mean_square(bias.reshape(1, units), zero, units)
        + mean_square(for_query, zero, dim) * (split * of_queries[0] + (dim - split) * of_queries[1])
        + mean_square(parts.for_key, zero, units) * (split * of_keys[0] + (dim - split) * of_keys[1])
        + mean_square(parts.for_item, zero, split) * split * of_item
        + mean_square(parts.for_category, zero, dim - split) * (dim - split) * of_category
    )
    parts.factors[ITEM] = pair_up(parts.for_item, bias, of_item)
    parts.factors[CATEGORY] = pair_up(parts.for_category, bias, of_category)
    parts.factors[SECOND] = pair_up(parts.second, parts.second_bias, 0.25 if kind == SIGMOID else z_square / 2)


@jit
def prepare(
    tables: tuple,
    ids: Ids,
    order: np.ndarray,
    candidates: Ids,
    first: Layer,
    second: Layer,
    theta: np.ndarray,
    pairs: bool,
) -> tuple:
    """The keys [N, D] in this order, room for the scores, the queries [D, padded(C)], and the layer."""
    units, dim, split, count = len(first.weight), first.weight.shape[1] // 4, tables[0].shape[1], len(candidates.item)
    keys, embedded, queries = buffer(len(order), dim), buffer(count, dim), buffer(dim, padded(count))
    _embed(tables, ids, order, keys)
    _embed(tables, candidates, np.arange(count), embedded)
    for d in range(dim):
        for c in range(padded(count)):
            queries[d, c] = embedded[min(c, count - 1), d]

    for_query, bias = buffer(units, dim), first.bias.copy()
    parts = Parts(
        buffer(units, padded(count)),
        buffer(dim, padded(units + len(theta))),
        buffer(units, split),
        buffer(units, dim - split),
        second.weight.copy(),
        second.bias.copy(),
        np.zeros(SECOND + 1, np.float32),
    )
    _split(first.weight, theta, for_query, parts)
    if pairs and not (has_outlier(keys) or has_outlier(embedded)):
        _pair_up_layers(parts, for_query, bias, keys, embedded, first.kind)
    multiply_wide(for_query, queries, parts.bases, bias)
    return keys, buffer(len(order), padded(count)), queries, parts
