"""The gradients of the first layer, on a block of pairs."""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper
from fastrec_kernels.cpu.vector import load_whole, splat, store, store_whole
from fastrec_kernels.target.cpu_blocks import NOTHING, by_columns, by_rows, column_sums, multiply, rows_from, zero_block
from fastrec_kernels.target.cpu_first import STRIP, First, is_folded, multiply_keys_and_queries, run_of
from fastrec_kernels.target.cpu_runs import Runs


class Sums(NamedTuple):
    """The gradients of a task's `First`, so far."""

    queries: np.ndarray  # the part that comes through the products
    bases: np.ndarray
    key: np.ndarray
    product: np.ndarray


@helper
def new_sums(count: int, dim: int, width: int) -> Sums:
    return Sums(zero_block(count, dim), zero_block(count, width), zero_block(width, dim), zero_block(width, dim))


@helper
def _unfolded_backward(first: First, runs: Runs, d_z: np.ndarray, sums: Sums, want_keys: bool) -> None:
    dim, width, origin, _, _, (_, key, product, _), _, queries, _, keys, products, ahead = first
    across, back = (width, runs.pairs, dim), (runs.pairs, width, dim)
    multiply_keys_and_queries(first, runs)
    for inputs, d_weight in (keys, rows_from(sums.key, 0)), (products, rows_from(sums.product, 0)):
        multiply(by_columns(d_z, 0), rows_from(inputs, 0), d_weight, d_weight, NOTHING, across, ahead)
    multiply(by_rows(d_z, 0), rows_from(product, 0), rows_from(products, 0), NOTHING, NOTHING, back, ahead)
    for number in range(runs.size):
        query, at, count = run_of(runs, number, origin)
        for j in range(0, dim, LANES):
            q, d_q = load_whole(queries, (query, j)), load_whole(sums.queries, (query, j))
            for i in range(at, at + count):
                d_products = load_whole(products, (i, j))
                d_q += d_products * load_whole(keys, (i, j))
                store_whole(keys, (i, j), d_products * q)
            store_whole(sums.queries, (query, j), d_q)
    if want_keys:
        multiply(by_rows(d_z, 0), rows_from(key, 0), rows_from(keys, 0), rows_from(keys, 0), NOTHING, back, ahead)


@helper
def _folded_backward(first: First, runs: Runs, d_z: np.ndarray, sums: Sums, want_keys: bool) -> None:
    dim, width, origin, _, group, (_, key, product, folded), _, queries, _, keys, _, ahead = first
    d_queries, _, d_key, d_product = sums
    for low in range(0, runs.size, group):
        high = min(low + group, runs.size)
        for number in range(low, high):
            (_, at, count), d_folded = run_of(runs, number, origin), rows_from(folded, (number - low) * width)
            multiply(by_columns(d_z, at), rows_from(keys, at), d_folded, NOTHING, NOTHING, (width, count, dim), ahead)
        for strip in range(0, width, STRIP):
            for number in range(low, high):
                query, top = run_of(runs, number, origin)[0], (number - low) * width
                for j in range(0, dim, LANES):
                    q, d_q = load_whole(queries, (query, j)), splat(0.0)
                    for h in range(strip, min(strip + STRIP, width)):
                        gradient, weight = load_whole(folded, (top + h, j)), load_whole(product, (h, j))
                        key_sum, product_sum = load_whole(d_key, (h, j)), load_whole(d_product, (h, j))
                        d_q += gradient * weight
                        # The folded weights take the place of their gradient.
                        store_whole(folded, (top + h, j), load_whole(key, (h, j)) + weight * q)
                        store_whole(d_key, (h, j), key_sum + gradient)
                        store_whole(d_product, (h, j), product_sum + gradient * q)
                    store_whole(d_queries, (query, j), load_whole(d_queries, (query, j)) + d_q)
        for number in range(low, high if want_keys else low):
            (_, at, count), weights = run_of(runs, number, origin), rows_from(folded, (number - low) * width)
            multiply(by_rows(d_z, at), weights, rows_from(keys, at), NOTHING, NOTHING, (count, width, dim), ahead)


@borrowing
def first_layer_backward(first: First, runs: Runs, d_z: np.ndarray, sums: Sums, want_keys: bool) -> None:
    """Add to `sums`, and replace the keys with their gradient if that is wanted."""
    for number in range(runs.size):
        query, at, count = run_of(runs, number, first.origin)
        for j in range(0, first.width, LANES):
            store_whole(
                sums.bases, (query, j), load_whole(sums.bases, (query, j)) + column_sums(d_z, at, at + count, j)
            )
    if is_folded(runs, first.shortest):
        _folded_backward(first, runs, d_z, sums, want_keys)
    else:
        _unfolded_backward(first, runs, d_z, sums, want_keys)


@borrowing
def unfold(first: First, sums: Sums, task: int, spare: tuple[int, int], gradients: tuple) -> None:
    """Write the task's part of d_query [queries, D], d_weight [tasks, H, 4, D] and d_bias [tasks, H].

    An earlier task may hold part of the first sequence, so its queries go to the `spare` range of rows, if any.
    """
    (d_query, d_weight, d_bias), dim, width, count = gradients, first.dim, first.width, len(first.queries)
    d_queries, for_query, ahead = rows_from(sums.queries, 0), first.plain.query, first.ahead
    weights = rows_from(for_query, 0)
    multiply(by_rows(sums.bases, 0), weights, d_queries, d_queries, NOTHING, (count, width, dim), ahead)
    multiply(
        by_columns(sums.bases, 0), rows_from(first.queries, 0), weights, NOTHING, NOTHING, (width, count, dim), ahead
    )
    for i in range(count):
        row = spare[0] + i if spare[0] + i < spare[1] else first.origin + i
        for j in range(0, dim, LANES):
            store(d_query, (row, j), load_whole(sums.queries, (i, j)))
    for h in range(width):
        for j in range(0, dim, LANES):
            d_for_query, d_key = load_whole(for_query, (h, j)), load_whole(sums.key, (h, j))
            store(d_weight, (task, h, 0, j), d_for_query)
            store(d_weight, (task, h, 1, j), d_key)
            store(d_weight, (task, h, 2, j), d_for_query - d_key)
            store(d_weight, (task, h, 3, j), load_whole(sums.product, (h, j)))
    for j in range(0, width, LANES):
        store(d_bias, (task, j), column_sums(sums.bases, np.intp(0), count, j))
