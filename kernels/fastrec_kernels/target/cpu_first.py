"""The first layer, on a block of pairs: z = base + (key + product * query) @ k.

Folding a run's query into the weights halves the work for each key, and costs as much as a few keys do, so blocks of
short runs are not folded. Several runs are folded at once, a strip at a time, while the weights' strip is cached.
"""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.vector import load, load_whole, splat, store, store_whole
from fastrec_kernels.target.cpu_blocks import (
    NOTHING,
    both_ways,
    by_columns,
    by_rows,
    column_sums,
    multiply,
    new_block,
    one_row,
    rows_from,
)
from fastrec_kernels.target.cpu_runs import AT, CANDIDATE, COUNT, SEQUENCE, SOURCE, Runs

SHORTEST_FOLDED_RUN = 6
STRIP = 16  # rows of the weights
FOLDED_FLOATS = 2**15  # room for the weights of the runs that are folded at once


class First(NamedTuple):
    """The first layer's inputs and buffers within one task."""

    query: np.ndarray  # [B, C, D]
    base: np.ndarray  # [B, C, H]
    plain: tuple  # key, product, and room for their folded sums: [H, D]
    transposed: tuple  # the same as [D, H]. Each folded sum is followed by its base
    group: int  # how many runs are folded at once
    keys: np.ndarray  # [pairs, D]
    products: np.ndarray  # [pairs, D] of the keys and their queries
    ahead: np.ndarray


@routine
def new_first(folded: tuple, keys: np.ndarray, ahead: np.ndarray) -> First:
    query, base, key, product = folded
    (width, dim), (key, key_t), (product, product_t) = key.shape, both_ways(key), both_ways(product)
    group = max(1, min(FOLDED_FLOATS // (width * dim + 1), len(keys) // SHORTEST_FOLDED_RUN, 8))
    plain, transposed = (
        (key, product, new_block(group * width, dim)),
        (key_t, product_t, new_block(group * (dim + 1), width)),
    )
    return First(query, base, plain, transposed, group, keys, new_block(len(keys), dim), ahead)


@helper
def is_folded(runs: Runs) -> bool:
    return runs.pairs >= SHORTEST_FOLDED_RUN * runs.size


@helper
def _run(runs: Runs, number: int) -> tuple[int, int, int, int]:
    table = runs.table
    return table[number, SEQUENCE], table[number, CANDIDATE], table[number, AT], table[number, COUNT]


@helper
def _multiply_keys_and_queries(keys: np.ndarray, query: np.ndarray, runs: Runs, products: np.ndarray) -> None:
    for number in range(runs.size):
        b, c, at, count = _run(runs, number)
        for i in range(at, at + count):
            for j in range(0, query.shape[2], LANES):
                store_whole(products, (i, j), load_whole(keys, (i, j)) * load(query, (b, c, j)))


@borrowing
def first_layer(first: First, values: np.ndarray, runs: Runs, slope: tuple, z: np.ndarray) -> None:
    """Folded runs whose keys lie together are read from `values` itself. `slope` is that of `multiply`."""
    query, base, _, (key, product, folded), group, keys, products, ahead = first
    dim, width = query.shape[2], base.shape[2]
    if not is_folded(runs):
        _multiply_keys_and_queries(keys, query, runs, products)
        for number in range(runs.size):
            b, c, at, count = _run(runs, number)
            for i in range(at, at + count):
                for j in range(0, width, LANES):
                    store_whole(z, (i, j), load(base, (b, c, j)))
        sums, shape = rows_from(z, 0), (runs.pairs, dim, width)
        multiply(by_rows(keys, 0), rows_from(key, 0), sums, sums, NOTHING, shape, ahead)
        multiply(by_rows(products, 0), rows_from(product, 0), sums, sums, slope, shape, ahead)
        return

    for low in range(0, runs.size, group):
        high = min(low + group, runs.size)
        for strip in range(0, dim, STRIP):
            for number in range(low, high):
                (b, c, _, _), top = _run(runs, number), (number - low) * (dim + 1)
                for d in range(strip, min(strip + STRIP, dim)):
                    q = query[b, c, d]
                    for j in range(0, width, LANES):
                        store_whole(folded, (top + d, j), load_whole(key, (d, j)) + q * load_whole(product, (d, j)))
        for number in range(low, high):
            (b, c, at, count), top, source = _run(runs, number), (number - low) * (dim + 1), runs.table[number, SOURCE]
            for j in range(0, width, LANES):
                store_whole(folded, (top + dim, j), load(base, (b, c, j)))
            own, start = by_rows(values, source) if source >= 0 else by_rows(keys, at), one_row(folded, top + dim)
            multiply(own, rows_from(folded, top), rows_from(z, at), start, slope, (count, dim, width), ahead)


@helper
def _own_row(b: int, shared: tuple[int, int]) -> int:
    """Where a sequence's gradients go. `shared` is the one that an earlier task may hold part of, and a spare row."""
    return shared[1] if b == shared[0] else b


@helper
def _unfolded_backward(first: First, runs: Runs, d_z: np.ndarray, gradients: tuple, want_keys: bool) -> None:
    query, base, (key, product, _), _, _, keys, products, ahead = first
    d_query, _, shared, d_key, d_product = gradients
    across, back = (base.shape[2], runs.pairs, query.shape[2]), (runs.pairs, base.shape[2], query.shape[2])
    _multiply_keys_and_queries(keys, query, runs, products)
    for inputs, d_weight in (keys, d_key), (products, d_product):
        sums = rows_from(d_weight, 0)
        multiply(by_columns(d_z, 0), rows_from(inputs, 0), sums, sums, NOTHING, across, ahead)
    multiply(by_rows(d_z, 0), rows_from(product, 0), rows_from(products, 0), NOTHING, NOTHING, back, ahead)
    for number in range(runs.size):
        b, c, at, count = _run(runs, number)
        for j in range(0, query.shape[2], LANES):
            q, d_q = load(query, (b, c, j)), load(d_query, (_own_row(b, shared), c, j))
            for i in range(at, at + count):
                d_products = load_whole(products, (i, j))
                d_q += d_products * load_whole(keys, (i, j))
                store_whole(keys, (i, j), d_products * q)
            store(d_query, (_own_row(b, shared), c, j), d_q)
    if want_keys:
        multiply(by_rows(d_z, 0), rows_from(key, 0), rows_from(keys, 0), rows_from(keys, 0), NOTHING, back, ahead)


@helper
def _folded_backward(first: First, runs: Runs, d_z: np.ndarray, gradients: tuple, want_keys: bool) -> None:
    query, base, (key, product, folded), _, group, keys, _, ahead = first
    d_query, _, shared, d_key, d_product = gradients
    dim, width = query.shape[2], base.shape[2]
    for low in range(0, runs.size, group):
        high = min(low + group, runs.size)
        for number in range(low, high):
            (_, _, at, count), d_folded = _run(runs, number), rows_from(folded, (number - low) * width)
            multiply(by_columns(d_z, at), rows_from(keys, at), d_folded, NOTHING, NOTHING, (width, count, dim), ahead)
        for strip in range(0, width, STRIP):
            for number in range(low, high):
                (b, c, _, _), top = _run(runs, number), (number - low) * width
                for j in range(0, dim, LANES):
                    q, d_q = load(query, (b, c, j)), splat(0.0)
                    for h in range(strip, min(strip + STRIP, width)):
                        gradient, weight = load_whole(folded, (top + h, j)), load_whole(product, (h, j))
                        d_q += gradient * weight
                        store_whole(d_key, (h, j), load_whole(d_key, (h, j)) + gradient)
                        store_whole(d_product, (h, j), load_whole(d_product, (h, j)) + gradient * q)
                        # The folded weights take the place of their gradient.
                        store_whole(folded, (top + h, j), load_whole(key, (h, j)) + weight * q)
                    store(d_query, (_own_row(b, shared), c, j), load(d_query, (_own_row(b, shared), c, j)) + d_q)
        for number in range(low, high if want_keys else low):
            (_, _, at, count), weights = _run(runs, number), rows_from(folded, (number - low) * width)
            multiply(by_rows(d_z, at), weights, rows_from(keys, at), NOTHING, NOTHING, (count, width, dim), ahead)


@borrowing
def first_layer_backward(first: First, runs: Runs, d_z: np.ndarray, gradients: tuple, want_keys: bool) -> None:
    """Add to `gradients`, and replace the keys with their gradient if that is wanted.

    `gradients` holds d_query, d_base, `shared`, d_key and d_product.
    """
    _, d_base, shared, _, _ = gradients
    for number in range(runs.size):
        b, c, at, count = _run(runs, number)
        for j in range(0, d_base.shape[2], LANES):
            store(
                d_base,
                (_own_row(b, shared), c, j),
                load(d_base, (_own_row(b, shared), c, j)) + column_sums(d_z, at, at + count, j),
            )
    if is_folded(runs):
        _folded_backward(first, runs, d_z, gradients, want_keys)
    else:
        _unfolded_backward(first, runs, d_z, gradients, want_keys)
