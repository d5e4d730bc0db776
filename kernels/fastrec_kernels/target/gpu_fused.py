"""`mlp_score` in Triton: a tile of keys stays in registers through the whole MLP, and backward computes it again.

Tiles are [units, rows]. A thread then holds two entries of each per-unit vector, not dozens, and sums over rows, of
which the backward pass has five, stay within a warp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.gpu.spans import enter_span, merge, new_pieces, piece_end, split
from fastrec_kernels.gpu.tiles import add_tile, load_tile, load_vector, places, store_tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.target import gpu_activation
from fastrec_kernels.target.gpu_activation import activate, activate_backward, load_parameters, new_sums, store_sums
from fastrec_kernels.target.mlp import Activation, Dense, DenseGradient, Folded


@triton.jit
def fold_tile(
    key_ptr: tl.tensor,
    product_ptr: tl.tensor,
    query: tl.tensor,
    units: tl.tensor,
    columns: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """[units, columns] of the first layer's weight for one query."""
    key = load_tile(key_ptr, units, units < H, columns, D)
    return key + load_tile(product_ptr, units, units < H, columns, D) * query[None, :]


@triton.jit
def _afresh(units: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """`units` plus a zero that the compiler cannot foresee. Otherwise it keeps whole tiles of addresses in registers."""
    return units + tl.minimum(counter, 0).to(tl.int32)


@triton.jit(do_not_specialize=["batch", "span", "candidates"])
def _mlp_score(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    base_ptr: tl.tensor,
    key_ptr: tl.tensor,
    product_ptr: tl.tensor,
    alpha1_ptr: tl.tensor,
    scale1_ptr: tl.tensor,
    shift1_ptr: tl.tensor,
    KIND1: tl.constexpr,
    SHARED1: tl.constexpr,
    middle_ptr: tl.tensor,
    middle_bias_ptr: tl.tensor,
    alpha2_ptr: tl.tensor,
    scale2_ptr: tl.tensor,
    shift2_ptr: tl.tensor,
    KIND2: tl.constexpr,
    SHARED2: tl.constexpr,
    last_ptr: tl.tensor,
    D: tl.constexpr,
    H1: tl.constexpr,
    H2: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS1: tl.constexpr,
    UNITS2: tl.constexpr,
    PRECISION: tl.constexpr,
    last_bias_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    columns, units1, units2 = tl.arange(0, COLUMNS), tl.arange(0, UNITS1), tl.arange(0, UNITS2)
    first_activation = load_parameters(alpha1_ptr, scale1_ptr, shift1_ptr, SHARED1, units1, H1)
    if middle_ptr is not None:
        middle = load_tile(middle_ptr, units2, units2 < H2, units1, H1).to(dtype)
        middle_bias = load_vector(middle_bias_ptr, units2, H2)[:, None]
        second_activation = load_parameters(alpha2_ptr, scale2_ptr, shift2_ptr, SHARED2, units2, H2)
    last, last_bias = load_vector(last_ptr, units2, H2)[:, None], tl.load(last_bias_ptr).to(tl.float32)

    candidate = tl.program_id(0) % candidates
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0) // candidates, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        if stop > start:
            sample = sequence.to(tl.int64) * candidates + candidate
            query, base = (
                load_vector(query_ptr + sample * D, columns, D),
                load_vector(base_ptr + sample * H1, units1, H1),
            )
            weight = fold_tile(key_ptr, product_ptr, query, _afresh(units1, sample), columns, H1, D).to(dtype)
            for first in range(start, stop, ROWS):
                rows = first + tl.arange(0, ROWS)
                valid = rows < stop
                keys = load_tile(x_ptr, places(index_ptr, rows, valid), valid, columns, D)
                z1 = tl.dot(weight, tl.trans(keys), input_precision=PRECISION) + base[:, None]
                hidden = activate(z1, first_activation, KIND1, H1)
                if middle_ptr is not None:
                    z2 = tl.dot(middle, hidden.to(dtype), input_precision=PRECISION) + middle_bias
                    hidden = activate(z2, second_activation, KIND2, H2)
                scores = tl.sum(hidden * last, 0) + last_bias
                tl.store(scores_ptr + rows.to(tl.int64) * candidates + candidate, scores, mask=valid)
        start, sequence = stop, sequence + 1


@triton.jit(do_not_specialize=["batch", "span", "candidates"])
def _mlp_score_backward(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    base_ptr: tl.tensor,
    key_ptr: tl.tensor,
    product_ptr: tl.tensor,
    alpha1_ptr: tl.tensor,
    scale1_ptr: tl.tensor,
    shift1_ptr: tl.tensor,
    KIND1: tl.constexpr,
    SHARED1: tl.constexpr,
    middle_ptr: tl.tensor,
    middle_bias_ptr: tl.tensor,
    alpha2_ptr: tl.tensor,
    scale2_ptr: tl.tensor,
    shift2_ptr: tl.tensor,
    KIND2: tl.constexpr,
    SHARED2: tl.constexpr,
    last_ptr: tl.tensor,
    D: tl.constexpr,
    H1: tl.constexpr,
    H2: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS1: tl.constexpr,
    UNITS2: tl.constexpr,
    PRECISION: tl.constexpr,
    d_scores_ptr: tl.tensor,
    d_x_ptr: tl.tensor,
    d_index_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    share_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program adds up its share of the parameters' gradients in a row of its own, laid out by `_share_sizes`."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    columns, units1, units2 = tl.arange(0, COLUMNS), tl.arange(0, UNITS1), tl.arange(0, UNITS2)
    first_activation = load_parameters(alpha1_ptr, scale1_ptr, shift1_ptr, SHARED1, units1, H1)
    if middle_ptr is not None:
        middle = load_tile(middle_ptr, units2, units2 < H2, units1, H1).to(dtype)
        middle_bias = load_vector(middle_bias_ptr, units2, H2)[:, None]
        second_activation = load_parameters(alpha2_ptr, scale2_ptr, shift2_ptr, SHARED2, units2, H2)
        d_middle, d_middle_bias = tl.zeros([UNITS1, UNITS2], tl.float32), tl.zeros([UNITS2], tl.float32)
        d_second_activation = new_sums(UNITS2)
    last = load_vector(last_ptr, units2, H2)[:, None]
    d_first_activation, d_last = new_sums(UNITS1), tl.zeros([UNITS2], tl.float32)

    program = tl.program_id(0)
    share_ptr += program.to(tl.int64) * SHARE
    start, end, sequence = enter_span(offsets_ptr, batch, program, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        for candidate in range(tl.where(stop > start, candidates, 0)):
            sample = sequence.to(tl.int64) * candidates + candidate
            query, base = (
                load_vector(query_ptr + sample * D, columns, D),
                load_vector(base_ptr + sample * H1, units1, H1),
            )
            weight = fold_tile(key_ptr, product_ptr, query, _afresh(units1, sample), columns, H1, D).to(dtype)
            d_weight, d_base = tl.zeros([UNITS1, COLUMNS], tl.float32), tl.zeros([UNITS1], tl.float32)
            for first in range(start, stop, ROWS):
                rows = first + tl.arange(0, ROWS)
                valid = rows < stop
                keys = load_tile(x_ptr, places(index_ptr, rows, valid), valid, columns, D)
                d_at = places(d_index_ptr, rows, valid)
                d_keys = load_tile(d_x_ptr, d_at, valid, columns, D)
                d_scores = tl.load(d_scores_ptr + rows.to(tl.int64) * candidates + candidate, mask=valid, other=0.0)

                z1 = tl.dot(weight, tl.trans(keys), input_precision=PRECISION) + base[:, None]
                hidden = activate(z1, first_activation, KIND1, H1)
                d_hidden = last * d_scores[None, :]
                if middle_ptr is not None:
                    below = hidden.to(dtype)
                    z2 = tl.dot(middle, below, input_precision=PRECISION) + middle_bias
                    hidden = activate(z2, second_activation, KIND2, H2)
                d_last += tl.sum(hidden * d_scores[None, :], 1)
                if middle_ptr is not None:
                    d_z2, d_second_activation = activate_backward(
                        z2, d_hidden, second_activation, d_second_activation, KIND2, H2
                    )
                    d_middle_bias += tl.sum(d_z2, 1)
                    d_middle = tl.dot(below, tl.trans(d_z2.to(dtype)), d_middle, input_precision=PRECISION)
                    d_hidden = tl.dot(tl.trans(middle), d_z2.to(dtype), input_precision=PRECISION)
                d_z1, d_first_activation = activate_backward(
                    z1, d_hidden, first_activation, d_first_activation, KIND1, H1
                )
                d_base += tl.sum(d_z1, 1)
                d_weight = tl.dot(d_z1.to(dtype), keys, d_weight, input_precision=PRECISION)
                through = tl.dot(tl.trans(d_z1.to(dtype)), weight, input_precision=PRECISION)
                store_tile(d_x_ptr, d_at, valid, columns, D, d_keys.to(tl.float32) + through)

            piece_ptr = pieces_ptr + ((sequence + program).to(tl.int64) * candidates + candidate) * (D + H1)
            units = _afresh(units1, sample + 1)
            d_query = tl.sum(d_weight * load_tile(product_ptr, units, units < H1, columns, D), 0)
            tl.store(piece_ptr + columns, d_query, mask=columns < D)
            tl.store(piece_ptr + D + units, d_base, mask=units < H1)
            add_tile(share_ptr, units, units < H1, columns, D, d_weight)
            add_tile(share_ptr + H1 * D, units, units < H1, columns, D, d_weight * query[None, :])
            tl.debug_barrier()  # the next candidate reads the d_x that this one wrote
        start, sequence = stop, sequence + 1

    share_ptr += 2 * H1 * D
    store_sums(share_ptr, d_first_activation, units1, H1)
    tl.store(share_ptr + 3 * H1 + units2, d_last, mask=units2 < H2)
    if middle_ptr is not None:
        share_ptr += 3 * H1 + H2
        store_sums(share_ptr, d_second_activation, units2, H2)
        tl.store(share_ptr + 3 * H2 + units2, d_middle_bias, mask=units2 < H2)
        store_tile(share_ptr + 4 * H2, units2, units2 < H2, units1, H1, tl.trans(d_middle))


def _share_sizes(dim: int, first: int, second: int) -> list[int]:
    """key, product, first activation, last weight; second activation, middle bias, middle weight; padding."""
    sizes = [first * dim, first * dim, 3 * first, second, 3 * second, second, second * first]
    return [*sizes, -sum(sizes) % 16]


def _mlp_arguments(rows: Rows, folded: Folded, layers: list[Dense]) -> tuple:
    """What both kernels begin with. With one hidden layer, there is no middle one and H2 is H1."""
    sizes = rows.dim, layers[0].weight.shape[1], layers[-1].weight.shape[1]
    middle = (*layers[0][1:], layers[1].activation) if len(layers) == 2 else (None, None, Activation("leaky"))
    return (
        *(*rows[:3], *folded, *gpu_activation.arguments(layers[0].activation)),
        *(*middle[:2], *gpu_activation.arguments(middle[2]), layers[-1].weight),
        *(*sizes, *map(cover, sizes), precision(rows.values)),
    )


def mlp_score(rows: Rows, folded: Folded, layers: list[Dense]) -> Tensor:
    shape, candidates = tile("mlp", rows.values), folded.query.shape[1]
    spans, scores = (
        split(rows, shape.rows, shape.waves / max(candidates, 1)),
        folded.query.new_empty(rows.size, candidates),
    )
    launch(
        _mlp_score,
        (spans.programs * candidates,),
        *_mlp_arguments(rows, folded, layers),
        *(layers[-1].bias, scores, rows.batch, spans.rows, candidates, shape.rows),
        **shape.options,
    )
    return scores


def mlp_score_backward(
    rows: Rows, folded: Folded, layers: list[Dense], d_scores: Tensor, d_rows: Rows
) -> tuple[Folded, list[DenseGradient]]:
    shape, candidates = tile("mlp_backward", rows.values), d_scores.shape[1]
    first, second = layers[0].weight.shape[1], layers[-1].weight.shape[1]
    spans, sizes = split(rows, shape.rows, shape.waves), _share_sizes(rows.dim, first, second)
    pieces = new_pieces(rows, spans, candidates, rows.dim + first)
    shares = pieces.new_zeros(spans.programs, sum(sizes), dtype=torch.float32)
    launch(
        _mlp_score_backward,
        (spans.programs,),
        *_mlp_arguments(rows, folded, layers),
        *(d_scores, *d_rows[:2], pieces, shares, rows.batch, spans.rows, candidates, shares.shape[1], shape.rows),
        **shape.options,
    )
    d_query, d_base = merge(rows, spans, pieces)[0].split([rows.dim, first], -1)
    d_key, d_product, d_first, d_last, d_second, d_middle_bias, d_middle, _ = shares.sum(0).split(sizes)
    d_folded = Folded(d_query, d_base, d_key.view(first, rows.dim), d_product.view(first, rows.dim))
    last = d_last[None], d_scores.sum()[None]
    if len(layers) == 1:
        return d_folded, [DenseGradient(d_first.view(3, first), *last)]
    middle = DenseGradient(d_first.view(3, first), d_middle.view(second, first), d_middle_bias)
    return d_folded, [middle, DenseGradient(d_second.view(3, second), *last)]
