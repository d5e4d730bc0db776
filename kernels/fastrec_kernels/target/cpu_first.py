"""The first layer, on a block of pairs: z = base + (key + product * query) @ k, as in `weights.fold`.

Folding a run's query into the weights halves the work for each key, and costs as much as some keys do, so blocks of
short runs are not folded. Several runs are folded at once, a strip at a time, while the weights' strip is cached.
"""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.vector import lane_numbers, load, load_whole, store_whole, where
from fastrec_kernels.target.cpu_blocks import NOTHING, by_rows, multiply, new_block, one_row, rows_from, transposed
from fastrec_kernels.target.cpu_runs import AT, COUNT, QUERY, SOURCE, Runs

SHORTEST_FOLDED_RUN = 7  # in a forward pass. A backward pass needs twice that, and weights beyond the cache thrice
CACHED_FLOATS = 2**15  # of the weights of the runs that are folded at once
STRIP = 16  # rows of the weights


class Weights(NamedTuple):
    query: np.ndarray
    key: np.ndarray
    product: np.ndarray
    folded: np.ndarray  # room for those of several runs


class First(NamedTuple):
    """The first layer's inputs and buffers within one task."""

    dim: int
    width: int
    origin: int  # the number of the task's first query
    shortest: int  # the mean length from which a block's runs are folded
    group: int  # how many are folded at once
    plain: Weights  # [H, D]
    transposed: Weights  # [D, H]
    queries: np.ndarray  # [queries, D]
    bases: np.ndarray  # [queries + 1, H]. The last row is the bias
    keys: np.ndarray  # [pairs, D]
    products: np.ndarray  # [pairs, D] of the keys and their queries
    ahead: np.ndarray


@borrowing
def _split_weight(weight: np.ndarray, for_query: np.ndarray, key: np.ndarray, product: np.ndarray) -> None:
    dim = weight.shape[1] // 4
    for h in range(len(weight)):
        for j in range(0, dim, LANES):
            inside, difference = lane_numbers() < dim - j, load(weight, (h, 2 * dim + j))
            store_whole(for_query, (h, j), where(inside, load(weight, (h, j)) + difference, 0.0))
            store_whole(key, (h, j), where(inside, load(weight, (h, dim + j)) - difference, 0.0))
            store_whole(product, (h, j), load(weight, (h, 3 * dim + j)))


@borrowing
def _read_queries(query: np.ndarray, bias: np.ndarray, with_bases: bool, first: First) -> None:
    queries, bases, count = first.queries, first.bases, len(first.queries)
    for i in range(count):
        for j in range(0, first.dim, LANES):
            store_whole(queries, (i, j), load(query, (first.origin + i, j)))
    if not with_bases:
        return
    for j in range(0, first.width, LANES):
        store_whole(bases, (count, j), load(bias, j))
    factors, shape = (by_rows(queries, 0), rows_from(first.transposed.query, 0)), (count, first.dim, first.width)
    multiply(*factors, rows_from(bases, 0), one_row(bases, count), NOTHING, shape, first.ahead)


@routine
def new_first(
    given: tuple, own: tuple[int, int], keys: np.ndarray, for_backward: bool, multiplies: bool, ahead: np.ndarray
) -> First:
    """`given` holds the queries [B * C, D], the weight and the bias; `own` the start and stop of the task's queries.

    `multiplies` says whether the layer's output is needed: a backward pass may have been given it.
    """
    (query, weight, bias), width, dim = given, len(given[1]), given[1].shape[1] // 4
    count = own[1] - own[0] if width else 0
    shortest = SHORTEST_FOLDED_RUN * (1 + for_backward) * (1 if width * dim <= CACHED_FLOATS else 3)
    group = max(1, min(CACHED_FLOATS // (width * dim + 1), len(keys) // shortest, 8))
    for_query, key, product = new_block(width, dim), new_block(width, dim), new_block(width, dim)
    _split_weight(weight, for_query, key, product)
    plain = Weights(for_query, key, product, new_block(group * width * for_backward, dim))
    turned = plain
    if multiplies:
        turned = Weights(
            transposed(for_query, dim), transposed(key, dim), transposed(product, dim), new_block(group * dim, width)
        )
    buffers = new_block(count, dim), new_block(count + 1, width), keys, new_block(len(keys), dim)
    first = First(dim, width, own[0], shortest, group, plain, turned, *buffers, ahead)
    _read_queries(query, bias, multiplies, first)
    return first


@helper
def is_folded(runs: Runs, shortest: int) -> bool:
    return runs.pairs >= shortest * runs.size


@helper
def run_of(runs: Runs, number: int, origin: int) -> tuple[int, int, int]:
    """A run's query among those of the task, its place in the block, and its length."""
    return runs.table[number, QUERY] - origin, runs.table[number, AT], runs.table[number, COUNT]


@borrowing
def multiply_keys_and_queries(first: First, runs: Runs) -> None:
    for number in range(runs.size):
        query, at, count = run_of(runs, number, first.origin)
        for i in range(at, at + count):
            for j in range(0, first.dim, LANES):
                store_whole(
                    first.products, (i, j), load_whole(first.keys, (i, j)) * load_whole(first.queries, (query, j))
                )


@borrowing
def first_layer(first: First, values: np.ndarray, runs: Runs, slope: tuple, z: np.ndarray) -> None:
    """Folded runs whose keys lie together are read from `values` itself. `slope` is that of `multiply`."""
    dim, width, origin, shortest, group, _, (_, key, product, folded), queries, bases, keys, products, ahead = first
    if not is_folded(runs, shortest):
        multiply_keys_and_queries(first, runs)
        for number in range(runs.size):
            query, at, count = run_of(runs, number, origin)
            for i in range(at, at + count):
                for j in range(0, width, LANES):
                    store_whole(z, (i, j), load_whole(bases, (query, j)))
        sums, shape = rows_from(z, 0), (runs.pairs, dim, width)
        multiply(by_rows(keys, 0), rows_from(key, 0), sums, sums, NOTHING, shape, ahead)
        multiply(by_rows(products, 0), rows_from(product, 0), sums, sums, slope, shape, ahead)
        return

    for low in range(0, runs.size, group):
        high = min(low + group, runs.size)
        for strip in range(0, dim, STRIP):
            for number in range(low, high):
                query, top = run_of(runs, number, origin)[0], (number - low) * dim
                for d in range(strip, min(strip + STRIP, dim)):
                    q = queries[query, d]
                    for j in range(0, width, LANES):
                        store_whole(folded, (top + d, j), load_whole(key, (d, j)) + q * load_whole(product, (d, j)))
        for number in range(low, high):
            (query, at, count), source = run_of(runs, number, origin), runs.table[number, SOURCE]
            own = by_rows(values, source) if source >= 0 else by_rows(keys, at)
            weights = rows_from(folded, (number - low) * dim)
            multiply(own, weights, rows_from(z, at), one_row(bases, query), slope, (count, dim, width), ahead)
