"""The convolution of two neighbouring rows at once on the CPU, with fewer products (Winograd's minimal filtering).

With three taps g, the outputs y₀ and y₁ take four products of the rows d, and not six:

    m₀ = (d₀ − d₂) g₀    m₁ = (d₁ + d₂) (g₀ + g₁ + g₂) / 2    y₀ = m₀ + m₁ + m₂
    m₃ = (d₃ − d₁) g₂    m₂ = (d₂ − d₁) (g₀ − g₁ + g₂) / 2    y₁ = m₁ − m₂ + m₃

Two taps take three, and a longer window is cut into threes and twos. An output's terms hold no row from outside its
window, so a NaN spreads no further than it should. The backward pass convolves the outputs' gradients in the same way.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.conv.cpu_backward import through_relu
from fastrec_kernels.conv.cpu_dropout import Draw, draws, drop
from fastrec_kernels.conv.cpu_forward import activate, first_column
from fastrec_kernels.conv.dropout import Dropout, scale
from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.matmul import accumulate, matmul, product_nanoseconds, row_step
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.cpu.panels import pack_taps
from fastrec_kernels.cpu.tile import BLOCK
from fastrec_kernels.cpu.vector import buffer, load, load_whole, padded, splat, store, store_whole
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_INDEX, NO_ROWS, array_or, floats, source_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient

# What pairing adds: multiply-adds to mix one float of a term, and to start; and rows' worth of work to mix the filters.
MIXING, START, FILTER_ROWS = 12, 2e6, 110

# For each term: its rows, its taps, and what it gives to the two outputs.
_TERMS: dict[int, list[tuple[list[float], ...]]] = {
    2: [([1, -1, 0], [1, 0], [1, 0]), ([0, 1, 0], [1, 1], [1, 1]), ([0, -1, 1], [0, 1], [0, 1])],
    3: [
        ([1, 0, -1, 0], [1, 0, 0], [1, 0]),
        ([0, 1, 1, 0], [0.5, 0.5, 0.5], [1, 1]),
        ([0, -1, 1, 0], [0.5, -0.5, 0.5], [1, -1]),
        ([0, -1, 0, 1], [0, 0, 1], [0, 1]),
    ],
}


class Scheme(NamedTuple):
    """outputs @ ((rows @ d) * (taps @ g)) is a pair's convolution."""

    rows: np.ndarray  # [terms, window + 1]
    taps: np.ndarray  # [terms, window]
    outputs: np.ndarray  # [2, terms]
    inputs: np.ndarray  # its transpose, which mixes a pair's own rows for the filters' gradient


@cache
def scheme_for(window: int) -> Scheme:
    terms, done = [], 0
    while done < window:
        size = 2 if window - done in (2, 4) else 3
        gaps = done, window - done - size
        terms += [(np.pad(rows, gaps), np.pad(taps, gaps), outputs) for rows, taps, outputs in _TERMS[size]]
        done += size
    rows, taps, inputs = (np.array(part, np.float32) for part in zip(*terms, strict=True))
    return Scheme(rows, taps, inputs.T.copy(), inputs)


@jit
def _pair_rows(neighbours: np.ndarray, firsts: np.ndarray) -> int:
    pairs, row, following = 0, 0, neighbours.shape[1] // 2 + 1
    while row < len(neighbours):
        firsts[pairs] = row
        pairs, row = pairs + 1, row + 1 + (neighbours[row, following] >= 0)
    firsts[pairs] = row
    return pairs


def find_pairs(neighbours: Tensor, weight: Tensor, products: int) -> np.ndarray | None:
    """Offsets that cut the rows into pairs, some of them single rows.

    None if it would be faster to multiply so many rows or words by every tap.
    """
    size, (filters, dim, window) = neighbours.shape[0], weight.shape
    budget = (products - FILTER_ROWS) * window * dim * filters - START
    if window == 1 or budget <= 0:
        return None
    most = budget / (len(scheme_for(window).taps) * (dim * filters + MIXING * (dim + filters)))
    if most <= size / 2:
        return None
    firsts = np.empty(size + 1, np.int64)
    pairs = _pair_rows(neighbours.numpy(), firsts)
    return firsts[: pairs + 1] if pairs < most else None


@borrowing
def _mix(matrix: np.ndarray, source: np.ndarray, target: np.ndarray, rows: tuple, width: int) -> None:
    """target[top + i * step] = Σₖ matrix[i, k] source[first + k * gap]. Zeros are skipped, since 0 × NaN is NaN."""
    first, gap, top, step = rows
    for i in range(len(matrix)):
        place, begun = top + i * step, False
        for k in range(matrix.shape[1]):
            factor, row = matrix[i, k], first + k * gap
            for j in range(0, width if factor else 0, LANES):
                term = factor * load_whole(source, (row, j))
                store_whole(target, (place, j), load_whole(target, (place, j)) + term if begun else term)
            begun |= factor != 0


@jit
def _mixed(matrix: np.ndarray, source: np.ndarray) -> np.ndarray:
    """`matrix @ source`, whose rows are whole vectors."""
    target, zero, one = buffer(len(matrix), source.shape[1]), np.intp(0), np.intp(1)
    _mix(matrix, source, target, (zero, one, zero, one), source.shape[1])
    return target


@helper
def _row_read(neighbours: np.ndarray, firsts: np.ndarray, pair: int, column: int, place: int, window: int) -> int:
    """Which of the `window + 1` rows that a pair reads lies at this place, or -1."""
    row = firsts[pair]
    if place < window:
        return neighbours[row, column + place]
    return neighbours[row + 1, column + window - 1] if firsts[pair + 1] > row + 1 else -1


@jit
def _convolve(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    neighbours: np.ndarray,
    firsts: np.ndarray,
    scheme: Scheme,
    weights: np.ndarray,
    bias: np.ndarray,
    before: Draw,
    after: Draw,
    out: np.ndarray,
    out_index: np.ndarray,
) -> None:
    """A block holds each term's rows together."""
    (terms, window), dim, filters, zero, one = scheme.taps.shape, values.shape[1], len(bias), np.intp(0), np.intp(1)
    (first, last), column = share(len(firsts) - 1, task, tasks), first_column(neighbours, window)
    read, sums, most = buffer(window + 1, padded(dim)), buffer(2, padded(filters)), min(BLOCK, last - first)
    mixed, products = buffer(terms * most, row_step(dim)), buffer(terms * most, padded(filters))
    for start in range(first, last, BLOCK):
        count = min(BLOCK, last - start)
        for i in range(count):
            for place in range(window + 1):
                other = _row_read(neighbours, firsts, start + i, column, place, window)
                source = source_of(index, max(other, 0))
                for j in range(0, dim, LANES):
                    x = drop(load(values, (source, j)), before, other, j) if other >= 0 else splat(0)
                    store_whole(read, (place, j), x)
            _mix(scheme.rows, read, mixed, (zero, one, i, count), dim)
        for term in range(terms):
            low, high = term * count, (term + 1) * count
            matmul(mixed[low:high, :dim], weights[term], products[low:high], None)
        for i in range(count):
            _mix(scheme.outputs, products, sums, (i, count, zero, one), filters)
            for j in range(0, filters, LANES):
                for k in range(2):
                    store_whole(sums, (k, j), load_whole(sums, (k, j)) + load(bias, j))
            row = firsts[start + i]
            activate(sums[: firsts[start + i + 1] - row], row, after, out, out_index)


@jit
def _backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    neighbours: np.ndarray,
    firsts: np.ndarray,
    scheme: Scheme,
    weights: np.ndarray,
    before: Draw,
    gain: float,
    out: np.ndarray,
    d_out: np.ndarray,
    out_index: np.ndarray,
    d_values: np.ndarray,
    d_index: np.ndarray,
    d_weights: np.ndarray,
    d_biases: np.ndarray,
) -> None:
    """The taps of `weights` and `d_weights` [tasks, terms, E, F] run backwards. Each task sums its own parameters."""
    (terms, window), dim, filters = scheme.taps.shape, values.shape[1], out.shape[1]
    (first, last), zero, one = share(len(firsts) - 1, task, tasks), np.intp(0), np.intp(1)
    column, itself = neighbours.shape[1] - window - first_column(neighbours, window), neighbours.shape[1] // 2
    read, own, most = buffer(window + 1, padded(filters)), buffer(2, padded(dim)), min(BLOCK, last - first)
    mixed, x, d_bias = buffer(terms * most, row_step(filters)), buffer(terms * most, row_step(dim)), buffer(1, filters)
    for start in range(first, max(last, first + 1), BLOCK):  # at least once, to set `d_weights`
        count = min(BLOCK, last - start)
        for j in range(0, filters, LANES):
            store(d_bias, (0, j), 0.0)
        for i in range(count):
            for place in range(window + 1):
                other = _row_read(neighbours, firsts, start + i, column, place, window)
                at = source_of(out_index, max(other, 0))
                for j in range(0, filters, LANES):
                    store_whole(read, (place, j), gain * through_relu(out, d_out, at, j) if other >= 0 else splat(0))
            _mix(scheme.rows, read, mixed, (zero, one, i, count), filters)
            for k in range(2):
                row = firsts[start + i] + k
                exists = row < firsts[start + i + 1]
                for j in range(0, filters if exists else 0, LANES):
                    store(d_bias, (0, j), load(d_bias, (0, j)) + through_relu(out, d_out, source_of(out_index, row), j))
                is_read = exists and neighbours[row, itself] >= 0  # padding that nothing reads may hold NaN
                for j in range(0, dim, LANES):
                    value = drop(load(values, (source_of(index, row), j)), before, row, j) if is_read else splat(0)
                    store_whole(own, (k, j), value)
            _mix(scheme.inputs, own, x, (zero, one, i, count), dim)
        for j in range(0, filters, LANES):
            store(d_biases, (task, j), load(d_biases, (task, j)) + gain * load(d_bias, (0, j)))
        for term in range(terms):
            low, high = term * count, (term + 1) * count
            if len(d_weights):
                accumulate(x[low:high, :dim].T, mixed[low:high], d_weights[task, term], start > first)
            if len(d_values):
                matmul(mixed[low:high, :filters], weights[term], x[low:high, : padded(dim)], None)
        for i in range(count if len(d_values) else 0):
            _mix(scheme.outputs, x, own, (i, count, zero, one), dim)
            for row in range(firsts[start + i], firsts[start + i + 1]):
                for j in range(0, dim, LANES):
                    value = drop(load_whole(own, (row - firsts[start + i], j)), before, row, j)
                    store(d_values, (source_of(d_index, row), j), value)


def conv(
    firsts: np.ndarray, rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, dropout: Dropout, out: Rows
) -> None:
    filters, dim, window = weight.shape
    scheme = scheme_for(window)
    tasks = task_count(product_nanoseconds(len(firsts), len(scheme.taps) * dim, filters))
    source = rows.values.numpy(), array_or(rows.index, NO_INDEX), neighbours.numpy(), firsts, scheme
    weights = _mixed(scheme.taps, pack_taps(weight.numpy(), stacked=False))
    target = out.values.numpy(), array_or(out.index, NO_INDEX)
    parallel(_convolve, tasks, *source, weights, bias.numpy(), *draws(dropout), *target)


def conv_backward(
    firsts: np.ndarray,
    rows: Rows,
    neighbours: Tensor,
    weight: Tensor,
    dropout: Dropout,
    out: Rows,
    d_out: Tensor,
    want_values: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    (filters, dim, window), d_values, d_weight = weight.shape, None, None
    scheme = scheme_for(window)
    terms, backwards = len(scheme.taps), scheme.taps[:, ::-1].copy()
    tasks = task_count(2 * product_nanoseconds(len(firsts), terms * dim, filters))
    weights, places = NO_ROWS, (NO_ROWS, NO_INDEX)
    if want_values:
        d_rows = new_gradient(rows, "numba")
        weights = _mixed(backwards, pack_taps(weight.transpose(0, 1).contiguous().numpy(), stacked=False))
        places = on_huge_pages(d_rows.values).numpy(), array_or(d_rows.index, NO_INDEX)
    d_weights = floats(tasks if want_weight else 0, terms, dim, padded(filters)).numpy()
    d_biases = np.zeros((tasks, filters), np.float32)
    source = rows.values.numpy(), array_or(rows.index, NO_INDEX), neighbours.numpy(), firsts, scheme, weights
    given = draws(dropout)[0], scale(dropout.after), out.values.numpy(), d_out.numpy(), array_or(out.index, NO_INDEX)
    parallel(_backward, tasks, *source, *given, *places, d_weights, d_biases)
    if want_values:
        d_values = collect_gradient(rows, d_rows, "numba")
    if want_weight:
        d_taps = _mixed(np.tile(backwards.T, tasks), d_weights.reshape(tasks * terms, -1))
        d_weight = torch.from_numpy(d_taps).view(window, dim, -1)[:, :, :filters].permute(2, 1, 0)
    return d_values, d_weight, torch.from_numpy(d_biases.sum(0))
