"""Additive attention pooling in Triton. Tiles run across sequences, so short ones waste nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, card, cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.gpu.spans import Spans, enter_span, merge, new_pieces
from fastrec_kernels.gpu.tiles import (
    exp_below,
    load_tile,
    load_vector,
    own_columns,
    own_tile,
    places,
    reciprocal,
    sequence_of,
    store_tile,
)
from fastrec_kernels.pool.gpu import softmax_level
from fastrec_kernels.rows import Rows


@triton.jit
def _tanh(z: tl.tensor, dtype: tl.constexpr, NVIDIA: tl.constexpr) -> tl.tensor:
    """As exact as `dtype` can hold."""
    if NVIDIA and dtype == tl.bfloat16:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [z], tl.float32, is_pure=True, pack=1)
    elif dtype == tl.float32:
        small = tl.exp(-2.0 * tl.abs(z))
        tanh = 1.0 - 2.0 * small / (1.0 + small)
        series = z + z * z * z * (z * z * (2.0 / 15.0 - z * z * (17.0 / 315.0)) - 1.0 / 3.0)  # near 0, that cancels
        tanh = tl.where(tl.abs(z) < 0.2, series, tl.where(z < 0.0, -tanh, tanh))
    else:
        tanh = 2.0 * tl.sigmoid(2.0 * z) - 1.0
    return tanh


@triton.jit(do_not_specialize=["batch"])
def _additive_pool(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    query_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    batch: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    H_STORED: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    NVIDIA: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    start, end, sequence = enter_span(offsets_ptr, batch, program, ROWS)
    rows = start + tl.arange(0, ROWS)
    valid = rows < end
    at = places(index_ptr, rows, valid)

    scores = tl.zeros([ROWS], tl.float32)
    for lowest in tl.range(0, H, UNITS, disable_licm=True):
        units = lowest + tl.arange(0, UNITS)
        z = tl.zeros([ROWS, UNITS], tl.float32)
        for left in range(0, D, DEPTH):
            depth = left + tl.arange(0, DEPTH)
            weight = load_tile(weight_ptr, units, units < H, depth, D)
            z = tl.dot(load_tile(x_ptr, at, valid, depth, D), tl.trans(weight), z, input_precision=PRECISION)
        hidden = _tanh(z + load_vector(bias_ptr, units, H)[None, :], x_ptr.dtype.element_ty, NVIDIA)
        # 0 * z turns an infinite row's score into NaN, by which it is known below.
        hidden += 0.0 * z
        scores += tl.sum(hidden * load_vector(query_ptr, units, H)[None, :], 1)
        if hidden_ptr is not None:
            store_tile(hidden_ptr, rows, valid, units, H_STORED, hidden)
    if keep_ptr is not None:
        scores = tl.where(tl.load(keep_ptr + rows, mask=valid, other=0) != 0, scores, -float("inf"))
    tl.store(scores_ptr + rows, scores, mask=valid)

    # Sixteen sequences share one product, so a row that is not finite stays out of it: 0 * NaN would reach them all.
    finite = valid & (scores == scores)
    while start < end:
        sequences = sequence + tl.arange(0, 16)
        begins = tl.load(offsets_ptr + tl.minimum(sequences, batch)).to(tl.int32)
        ends = tl.minimum(tl.load(offsets_ptr + tl.minimum(sequences + 1, batch)).to(tl.int32), end)
        present = ends > begins
        own = tl.where(
            (rows[None, :] >= begins[:, None]) & (rows[None, :] < ends[:, None]), scores[None, :], -float("inf")
        )
        peak = tl.max(own, 1)
        weights = exp_below(own, peak[:, None])
        total = tl.sum(weights, 1)
        tl.store(lse_ptr + sequences + program, peak + tl.log(total), mask=present)
        for left in range(0, D, COLUMNS):
            columns = left + tl.arange(0, COLUMNS)
            x = load_tile(x_ptr, at, finite, columns, D)
            pooled = tl.dot(weights.to(x.dtype), x, input_precision=PRECISION) * reciprocal(total)[:, None]
            store_tile(pieces_ptr, sequences + program, present, columns, D, pooled)
        start, sequence = tl.max(ends), sequence + 16


def additive_pool(
    rows: Rows, weight: Tensor, bias: Tensor, query: Tensor, keep: Tensor | None, hidden: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    shape, width = tile("additive", rows.values), weight.shape[0]
    spans = Spans(shape.rows, blocks(rows.size, shape.rows))
    pieces, lse = new_pieces(rows, spans, rows.dim), new_pieces(rows, spans)
    scores = lse.new_empty(rows.size)
    launch(
        _additive_pool,
        (spans.programs,),
        *(*rows[:3], weight.to(rows.values.dtype), bias, query, keep, hidden, scores, pieces, lse, rows.batch),
        *(rows.dim, width, width if hidden is None else hidden.shape[1]),
        *(shape.rows, cover(width, shape.columns), cover(rows.dim, shape.depth), cover(rows.dim, 64)),
        *(precision(rows.values), card(scores.device).is_nvidia),
        **shape.options,
    )
    pooled, lse = merge(rows, spans, pieces, lse, softmax=True)
    return pooled, lse, scores


@triton.jit(do_not_specialize=["batch", "size"])
def _additive_scores_backward(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    d_pooled_ptr: tl.tensor,
    level_ptr: tl.tensor,
    d_scores_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    sequence_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    d_z_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    H_STORED: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Back to the hidden layer's input z, with this tile's share of the gradients of bias and query."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    valid = rows < size
    at, sequence = places(index_ptr, rows, valid), sequence_of(offsets_ptr, batch, rows)
    weights = exp_below(tl.load(scores_ptr + rows, mask=valid, other=-float("inf")), tl.load(lse_ptr + sequence))
    tl.store(sequence_ptr + rows, sequence, mask=valid)
    tl.store(weights_ptr + rows, weights, mask=valid)

    d_weights = tl.zeros([ROWS, DEPTH], tl.float32)
    for left in range(0, D, DEPTH):
        depth = left + tl.arange(0, DEPTH)
        x = load_tile(x_ptr, at, valid, depth, D)
        if packed_ptr is not None:
            store_tile(packed_ptr, rows, valid, depth, D, x)
        d_weights += x.to(tl.float32) * load_tile(d_pooled_ptr, sequence, valid, depth, D)
    d_scores = weights * (tl.sum(d_weights, 1) - tl.load(level_ptr + sequence))
    if d_scores_ptr is not None:
        d_scores += tl.load(d_scores_ptr + rows, mask=valid, other=0.0)

    sums_ptr += tl.program_id(0).to(tl.int64) * 2 * H
    for lowest in range(0, H, UNITS):
        units = lowest + tl.arange(0, UNITS)
        hidden = load_tile(hidden_ptr, rows, valid, units, H_STORED).to(tl.float32)
        d_z = d_scores[:, None] * load_vector(query_ptr, units, H)[None, :] * (1.0 - hidden * hidden)
        store_tile(d_z_ptr, rows, valid, units, H_STORED, d_z)
        tl.store(sums_ptr + units, tl.sum(d_z, 0), mask=units < H)
        tl.store(sums_ptr + H + units, tl.sum(d_scores[:, None] * hidden, 0), mask=units < H)


@triton.jit(do_not_specialize=["size"])
def _additive_rows_backward(
    d_z_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sequence_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    d_pooled_ptr: tl.tensor,
    d_x_ptr: tl.tensor,
    d_index_ptr: tl.tensor,
    size: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    H_STORED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAST: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """d_x = d_z @ weight + the row's softmax weight * d_pooled"""
    rows, _ = own_tile(D, ROWS, COLUMNS)
    valid = rows < size
    sequence, weights = places(sequence_ptr, rows, valid), tl.load(weights_ptr + rows, mask=valid, other=0.0)
    for narrow in tl.static_range(1 + (LAST < COLUMNS)):
        mine, columns = own_columns(D, COLUMNS, LAST if narrow else COLUMNS)
        if mine:
            d_x = tl.zeros([ROWS, columns.shape[0]], tl.float32)
            for lowest in range(0, H, DEPTH):
                units = lowest + tl.arange(0, DEPTH)
                d_z = load_tile(d_z_ptr, rows, valid, units, H_STORED)
                d_x = tl.dot(d_z, load_tile(weight_ptr, units, units < H, columns, D), d_x, input_precision=PRECISION)
            d_x += weights[:, None] * load_tile(d_pooled_ptr, sequence, valid, columns, D)
            store_tile(d_x_ptr, places(d_index_ptr, rows, valid), valid, columns, D, d_x)


def additive_pool_backward(
    rows: Rows,
    weight: Tensor,
    query: Tensor,
    pooled: Tensor,
    lse: Tensor,
    scores: Tensor,
    hidden: Tensor,
    d_pooled: Tensor,
    d_lse: Tensor | None,
    d_scores: Tensor | None,
    d_rows: Rows | None,
) -> tuple[Tensor, Tensor, Tensor]:
    x, width, shape = rows.values, weight.shape[0], tile("additive_scores", rows.values)
    sizes, programs = (rows.dim, width, hidden.shape[1]), blocks(rows.size, shape.rows)
    packed = None if rows.index is None else x.new_empty(rows.size, rows.dim)  # for cuBLAS
    sequence, weights = torch.empty_like(scores, dtype=torch.int32), torch.empty_like(scores)
    d_z, sums = torch.empty_like(hidden), scores.new_empty(programs, 2, width)
    launch(
        _additive_scores_backward,
        (programs,),
        *(*rows[:3], query, lse, scores, hidden, d_pooled, softmax_level(pooled, d_pooled, d_lse), d_scores),
        *(packed, sequence, weights, d_z, sums, rows.batch, rows.size, *sizes),
        *(shape.rows, cover(width, shape.columns), cover(rows.dim, shape.depth)),
        **shape.options,
    )
    if d_rows is not None:
        shape = tile("additive_rows", x)
        launch(
            _additive_rows_backward,
            shape.over(rows.size, rows.dim)[0],
            *(d_z, weight.to(x.dtype), sequence, weights, d_pooled, *d_rows[:2], rows.size, *sizes),
            *(shape.rows, *shape.sides(rows.dim), cover(width, shape.depth), precision(x)),
            **shape.options,
        )
    d_bias, d_query = sums.sum(0)
    return (d_z.T @ (x if packed is None else packed))[:width], d_bias, d_query
