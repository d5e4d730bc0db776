"""The first layer, on a block of pairs: z = base + (key + product * query) @ k.

A block is made of runs, each some consecutive keys of one sequence with one candidate. Folding the query into the
weights halves the work for each key, and costs as much as a few keys do, so blocks of short runs are not folded.
"""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.vector import load, load_whole, splat, store, store_whole
from fastrec_kernels.target.cpu_blocks import (
    NOTHING,
    both_ways,
    by_columns,
    by_rows,
    multiply,
    new_block,
    rows_from,
    whole,
)

SEQUENCE, CANDIDATE, ROW, COUNT, AT = range(5)  # columns of the table of runs. AT is the run's place in the block
SHORTEST_FOLDED_RUN = 6


class Weights(NamedTuple):
    key: np.ndarray
    product: np.ndarray
    folded: np.ndarray  # room for one query's sum of the two


class First(NamedTuple):
    """The first layer's inputs and buffers within one task."""

    query: np.ndarray  # [B, C, D]
    base: np.ndarray  # [B, C, H]
    plain: Weights  # [H, D]
    transposed: Weights  # [D, H]
    keys: np.ndarray  # [pairs, D]
    products: np.ndarray  # [pairs, D] of the keys and their queries


@routine
def new_first(folded: tuple, keys: np.ndarray) -> First:
    query, base, key, product = folded
    (width, dim), (key, key_t), (product, product_t) = key.shape, both_ways(key), both_ways(product)
    plain = Weights(key, product, new_block(width, dim))
    transposed = Weights(key_t, product_t, new_block(dim + 1, width))  # the last row holds the base
    return First(query, base, plain, transposed, keys, new_block(len(keys), dim))


@helper
def _run(runs: np.ndarray, number: int) -> tuple[int, int, int, int]:
    return runs[number, SEQUENCE], runs[number, CANDIDATE], runs[number, AT], runs[number, COUNT]


@routine
def _multiply_keys_and_queries(
    keys: np.ndarray, query: np.ndarray, runs: np.ndarray, run_count: int, products: np.ndarray
) -> None:
    for number in range(run_count):
        b, c, at, count = _run(runs, number)
        for i in range(at, at + count):
            for j in range(0, query.shape[2], LANES):
                store_whole(products, (i, j), load_whole(keys, (i, j)) * load(query, (b, c, j)))


@routine
def first_layer(first: First, runs: np.ndarray, run_count: int, pairs: int, z: np.ndarray) -> None:
    query, base, _, (key, product, folded), keys, products = first
    dim, width = query.shape[2], whole(base.shape[2])
    folds = pairs >= SHORTEST_FOLDED_RUN * run_count
    for number in range(run_count):
        b, c, at, count = _run(runs, number)
        if not folds:
            for i in range(at, at + count):
                for j in range(0, width, LANES):
                    store_whole(z, (i, j), load(base, (b, c, j)))
            continue
        for d in range(dim):
            q = query[b, c, d]
            for j in range(0, width, LANES):
                store_whole(folded, (d, j), load_whole(key, (d, j)) + q * load_whole(product, (d, j)))
        for j in range(0, width, LANES):
            store_whole(folded, (dim, j), load(base, (b, c, j)))
        start = rows_from(folded, dim)[0], np.intp(0)
        multiply(by_rows(keys, at), rows_from(folded, 0), rows_from(z, at), start, count, dim, width)
    if not folds:
        _multiply_keys_and_queries(keys, query, runs, run_count, products)
        multiply(by_rows(keys, 0), rows_from(key, 0), rows_from(z, 0), rows_from(z, 0), pairs, dim, width)
        multiply(by_rows(products, 0), rows_from(product, 0), rows_from(z, 0), rows_from(z, 0), pairs, dim, width)


@routine
def first_layer_backward(
    first: First, runs: np.ndarray, run_count: int, pairs: int, d_z: np.ndarray, gradients: tuple, want_keys: bool
) -> None:
    """Add to the gradients of the layer's inputs, and replace the keys with theirs if that is wanted.

    The gradients of sequence b go to row b + skip of d_query and d_base.
    """
    query, base, (key, product, folded), _, keys, products = first
    d_query, d_base, skip, d_key, d_product = gradients
    dim, width = whole(query.shape[2]), base.shape[2]
    folds = pairs >= SHORTEST_FOLDED_RUN * run_count
    if not folds:
        _multiply_keys_and_queries(keys, query, runs, run_count, products)
        to_key, to_product = rows_from(d_key, 0), rows_from(d_product, 0)
        multiply(by_columns(d_z, 0), rows_from(keys, 0), to_key, to_key, width, pairs, dim)
        multiply(by_columns(d_z, 0), rows_from(products, 0), to_product, to_product, width, pairs, dim)
        multiply(by_rows(d_z, 0), rows_from(product, 0), rows_from(products, 0), NOTHING, pairs, width, dim)
    for number in range(run_count):
        b, c, at, count = _run(runs, number)
        for j in range(0, width, LANES):
            sums = splat(0.0)
            for i in range(at, at + count):
                sums += load_whole(d_z, (i, j))
            store(d_base, (b + skip, c, j), load(d_base, (b + skip, c, j)) + sums)
        if folds:
            multiply(by_columns(d_z, at), rows_from(keys, at), rows_from(folded, 0), NOTHING, width, count, dim)
        for j in range(0, dim, LANES):
            q, d_q = load(query, (b, c, j)), splat(0.0)
            if folds:
                for h in range(width):  # the folded weights take the place of their gradient
                    d_folded, weight = load_whole(folded, (h, j)), load_whole(product, (h, j))
                    store_whole(d_key, (h, j), load_whole(d_key, (h, j)) + d_folded)
                    store_whole(d_product, (h, j), load_whole(d_product, (h, j)) + d_folded * q)
                    store_whole(folded, (h, j), load_whole(key, (h, j)) + weight * q)
                    d_q += d_folded * weight
            else:
                for i in range(at, at + count):
                    d_products = load_whole(products, (i, j))
                    d_q += d_products * load_whole(keys, (i, j))
                    store_whole(keys, (i, j), d_products * q)
            store(d_query, (b + skip, c, j), load(d_query, (b + skip, c, j)) + d_q)
        if folds and want_keys:
            multiply(by_rows(d_z, at), rows_from(folded, 0), rows_from(keys, at), NOTHING, count, width, dim)
    if want_keys and not folds:
        multiply(by_rows(d_z, 0), rows_from(key, 0), rows_from(keys, 0), rows_from(keys, 0), pairs, width, dim)
