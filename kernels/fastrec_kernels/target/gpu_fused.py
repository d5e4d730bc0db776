"""`mlp_score` in Triton: a tile of keys stays in registers through the whole MLP, and backward computes it again.

Tiles are [units, rows]. A thread then holds two entries of each per-unit vector, not dozens, and sums over rows, of
which the backward pass has many, stay within a warp. The backward pass stops at the first layer's output and leaves
the rest to `folded_linear`'s: that layer's gradients would not fit in the registers too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.gpu.spans import enter_span, piece_end, split
from fastrec_kernels.gpu.tiles import afresh, load_tile, load_vector, places, store_tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.target import gpu_activation
from fastrec_kernels.target.gpu_activation import activate, activate_backward, load_parameters, new_sums, store_sums
from fastrec_kernels.target.gpu_folded import fold_tile, folded_linear_backward
from fastrec_kernels.target.mlp import Activation, Dense, DenseGradient, First


@triton.jit(do_not_specialize=["batch", "span"])
def _mlp_score(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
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
    d_z_ptr: tl.tensor,
    share_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Writes the scores. Given `d_z`, it reads their gradient from `scores` instead, and writes that of the first
    layer's output, and this program's share of the later parameters' gradients, laid out by `_share_sizes`.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    columns, units1, units2 = tl.arange(0, COLUMNS), tl.arange(0, UNITS1), tl.arange(0, UNITS2)
    activation1 = load_parameters(alpha1_ptr, scale1_ptr, shift1_ptr, SHARED1, units1, H1)
    if middle_ptr is not None:
        middle = load_tile(middle_ptr, units2, units2 < H2, units1, H1).to(dtype)
        middle_bias = load_vector(middle_bias_ptr, units2, H2)[:, None]
        activation2 = load_parameters(alpha2_ptr, scale2_ptr, shift2_ptr, SHARED2, units2, H2)
    last, last_bias = load_vector(last_ptr, units2, H2)[:, None], tl.load(last_bias_ptr).to(tl.float32)
    d_activation1, d_activation2, d_last = new_sums(UNITS1), new_sums(UNITS2), tl.zeros([UNITS2], tl.float32)
    d_middle, d_middle_bias = tl.zeros([UNITS2, UNITS1], tl.float32), tl.zeros([UNITS2], tl.float32)

    candidate = tl.program_id(0) % candidates
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0) // candidates, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        if stop > start:
            query = load_vector(query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D, columns, D)
            units = units1 if d_z_ptr is None else afresh(units1, start)
            weight, base = fold_tile(weight_ptr, query, units, columns, H1, D)
            weight, base = weight.to(dtype), (base + load_vector(bias_ptr, units, H1))[:, None]
            # Addresses that were hoisted out of this loop would take the registers that its tiles need.
            for first in tl.range(start, stop, ROWS, disable_licm=True):
                rows = first + tl.arange(0, ROWS)
                valid, pairs = rows < stop, rows.to(tl.int64) * candidates + candidate
                keys = load_tile(x_ptr, places(index_ptr, rows, valid), valid, columns, D)
                if d_z_ptr is not None:
                    d_scores = tl.load(scores_ptr + pairs, mask=valid, other=0.0)[None, :]
                z1 = tl.dot(weight, tl.trans(keys), input_precision=PRECISION) + base
                hidden = activate(z1, activation1, KIND1, H1)
                if middle_ptr is not None:
                    below = hidden.to(dtype)
                    z2 = tl.dot(middle, below, input_precision=PRECISION) + middle_bias
                    hidden = activate(z2, activation2, KIND2, H2)
                if d_z_ptr is None:
                    tl.store(scores_ptr + pairs, tl.sum(hidden * last, 0) + last_bias, mask=valid)
                else:
                    d_last += tl.sum(hidden * d_scores, 1)
                    d_hidden = last * d_scores
                    if middle_ptr is not None:
                        d_z2, d_activation2 = activate_backward(z2, d_hidden, activation2, d_activation2, KIND2, H2)
                        d_middle_bias += tl.sum(d_z2, 1)
                        d_middle = tl.dot(d_z2.to(dtype), tl.trans(below), d_middle, input_precision=PRECISION)
                        d_hidden = tl.dot(tl.trans(middle), d_z2.to(dtype), input_precision=PRECISION)
                    d_z1, d_activation1 = activate_backward(z1, d_hidden, activation1, d_activation1, KIND1, H1)
                    store_tile(d_z_ptr, pairs, valid, units1, H1, tl.trans(d_z1.to(dtype)))
        start, sequence = stop, sequence + 1

    if d_z_ptr is not None:
        share_ptr += tl.program_id(0).to(tl.int64) * (3 * H1 + 5 * H2 + H2 * H1)
        store_sums(share_ptr, d_activation1, units1, H1)
        store_sums(share_ptr + 3 * H1, d_activation2, units2, H2)
        share_ptr += 3 * H1 + 3 * H2
        tl.store(share_ptr + units2, d_last, mask=units2 < H2)
        tl.store(share_ptr + H2 + units2, d_middle_bias, mask=units2 < H2)
        if middle_ptr is not None:
            store_tile(share_ptr + 2 * H2, units2, units2 < H2, units1, H1, d_middle)


def _share_sizes(first: int, second: int) -> list[int]:
    """Both activations, the last weight, the middle bias, the middle weight."""
    return [3 * first, 3 * second, second, second, second * first]


def _run(rows: Rows, first: First, layers: list[Dense], scores: Tensor, d_z: Tensor | None) -> Tensor | None:
    """Returns the programs' shares, in the backward pass. With one hidden layer there is no middle, and H2 is H1."""
    sizes, candidates = (rows.dim, layers[0].weight.shape[1], layers[-1].weight.shape[1]), scores.shape[1]
    middle = (*layers[0][1:], layers[1].activation) if len(layers) == 2 else (None, None, Activation("leaky"))
    shape = tile("mlp" if d_z is None else "mlp_backward", rows.values)
    spans = split(rows, shape.rows, shape.waves / max(candidates, 1))
    programs = spans.programs * candidates
    shares = None if d_z is None else scores.new_empty(programs, sum(_share_sizes(*sizes[1:])))
    launch(
        _mlp_score,
        (programs,),
        *(*rows[:3], *first, *gpu_activation.arguments(layers[0].activation)),
        *(*middle[:2], *gpu_activation.arguments(middle[2]), layers[-1].weight),
        *(*sizes, *map(cover, sizes), precision(rows.values)),
        *(layers[-1].bias, scores, d_z, shares, rows.batch, spans.rows, candidates, shape.rows),
        **shape.options,
    )
    return shares


def mlp_score(rows: Rows, first: First, layers: list[Dense]) -> Tensor:
    scores = rows.values.new_empty(rows.size, first.query.shape[1], dtype=torch.float32)
    _run(rows, first, layers, scores, None)
    return scores


def mlp_score_backward(
    rows: Rows, first: First, layers: list[Dense], d_scores: Tensor, d_rows: Rows
) -> tuple[First, list[DenseGradient]]:
    width1, width2 = layers[0].weight.shape[1], layers[-1].weight.shape[1]
    d_z = rows.values.new_empty(d_scores.numel(), width1)
    shares = _run(rows, first, layers, d_scores, d_z)
    assert shares is not None
    d_first = folded_linear_backward(rows, first, d_z, None, d_rows, adds=True)
    d_activation1, d_activation2, d_last, d_middle_bias, d_middle = shares.sum(0).split(_share_sizes(width1, width2))
    last = d_last[None], d_scores.sum()[None]
    if len(layers) == 1:
        return d_first, [DenseGradient(d_activation1.view(3, width1), *last)]
    middle = DenseGradient(d_activation1.view(3, width1), d_middle.view(width2, width1), d_middle_bias)
    return d_first, [middle, DenseGradient(d_activation2.view(3, width2), *last)]
