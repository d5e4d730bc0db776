"""`folded_linear` in Triton: the first layer alone, at any size.

W [q, k, q − k, q ⊙ k] = (W_q + W_d) q + (W_k − W_d + W_m diag(q)) k
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, cover, launch, precision, settle_keys
from fastrec_kernels.gpu.settings import Tile, tile
from fastrec_kernels.gpu.spans import enter_span, merge, new_pieces, piece_end, split
from fastrec_kernels.gpu.tiles import load_tile, load_vector, places, store_tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.target.gpu_layers import moments, with_drift
from fastrec_kernels.target.mlp import Drift, First

W_Q, W_K, W_D, W_M = map(tl.constexpr, range(4))


@triton.jit
def _quarter(
    weight_ptr: tl.tensor, PART: tl.constexpr, units: tl.tensor, columns: tl.tensor, H: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    return load_tile(weight_ptr, 4 * units + PART, units < H, columns, D).to(tl.float32)


@triton.jit
def fold_tile(
    weight_ptr: tl.tensor, query: tl.tensor, units: tl.tensor, columns: tl.tensor, H: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For one query: [units, columns] of the weight on the keys, and what these columns of it add to each unit."""
    w_d = _quarter(weight_ptr, W_D, units, columns, H, D)
    base = tl.sum((_quarter(weight_ptr, W_Q, units, columns, H, D) + w_d) * query[None, :], 1)
    weight = _quarter(weight_ptr, W_K, units, columns, H, D) - w_d
    return weight + _quarter(weight_ptr, W_M, units, columns, H, D) * query[None, :], base


settle_keys(fold_tile)


@triton.jit(do_not_specialize=["batch", "span"])
def _folded_linear(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    z_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The first block of columns, which is usually the only one, is folded once a piece."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    candidate, units = tl.program_id(0) % candidates, tl.program_id(1) * UNITS + tl.arange(0, UNITS)
    columns = tl.arange(0, COLUMNS)
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0) // candidates, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        if stop > start:
            own_query_ptr = query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D
            weight, base = fold_tile(weight_ptr, load_vector(own_query_ptr, columns, D), units, columns, H, D)
            weight, base = tl.trans(weight.to(dtype)), base + load_vector(bias_ptr, units, H)
            for first in range(start, stop, ROWS):
                rows = first + tl.arange(0, ROWS)
                valid = rows < stop
                at = places(index_ptr, rows, valid)
                z = tl.dot(load_tile(x_ptr, at, valid, columns, D), weight, input_precision=PRECISION) + base[None, :]
                for left in range(COLUMNS, D, COLUMNS):
                    query = load_vector(own_query_ptr, left + columns, D)
                    more_weight, more_base = fold_tile(weight_ptr, query, units, left + columns, H, D)
                    keys = load_tile(x_ptr, at, valid, left + columns, D)
                    z = tl.dot(keys, tl.trans(more_weight.to(dtype)), z + more_base[None, :], input_precision=PRECISION)
                store_tile(z_ptr, rows.to(tl.int64) * candidates + candidate, valid, units, H, z)
        start, sequence = stop, sequence + 1


@triton.jit(do_not_specialize=["batch", "span"])
def _folded_backward(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    d_z_ptr: tl.tensor,
    d_x_ptr: tl.tensor,
    d_index_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    share_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    ADDS: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    Z_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For one block of H units: d_x, each piece's d_query, and this program's share of d_weight, then of d_bias."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    program, units, columns = tl.program_id(0), tl.arange(0, UNITS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    d_w_q, d_bias = tl.zeros([UNITS, COLUMNS], tl.float32), tl.zeros([UNITS], tl.float32)
    d_w_k, d_w_m = d_w_q, d_w_q
    ones = tl.full([ROWS, 16], 1.0, tl.float32).to(dtype)  # a product sums over rows with no exchange between warps
    start, end, sequence = enter_span(offsets_ptr, batch, program, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        for candidate in tl.range(tl.where(stop > start, candidates, 0), disable_licm=True):
            query = load_vector(query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D, columns, D)
            weight = fold_tile(weight_ptr, query, units, columns, H, D)[0].to(dtype)
            d_weight, d_bases = tl.zeros([UNITS, COLUMNS], tl.float32), tl.zeros([UNITS, 16], tl.float32)
            for first in tl.range(start, stop, ROWS, num_stages=STAGES, disable_licm=True):
                rows = first + tl.arange(0, ROWS)
                valid = rows < stop
                d_z = load_tile(d_z_ptr, rows.to(tl.int64) * candidates + candidate, valid, units, H, Z_WIDTH)
                keys = load_tile(x_ptr, places(index_ptr, rows, valid), valid, columns, D)
                d_weight = tl.dot(tl.trans(d_z), keys, d_weight, input_precision=PRECISION)
                d_bases = tl.dot(tl.trans(d_z), ones, d_bases, input_precision=PRECISION)
                if d_x_ptr is not None:
                    at = places(d_index_ptr, rows, valid)
                    so_far = load_tile(d_x_ptr, at, valid if ADDS else valid & (candidate > 0), columns, D).to(
                        tl.float32
                    )
                    store_tile(d_x_ptr, at, valid, columns, D, so_far + tl.dot(d_z, weight, input_precision=PRECISION))
            tl.debug_barrier()  # the next candidate reads what this one wrote
            # Read again, since keeping it through the loop would spill.
            query = load_vector(query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D, columns, D)
            d_base = tl.sum(d_bases, 1)[:, None] / 16
            d_w_q, d_w_k, d_w_m = d_w_q + d_base * query[None, :], d_w_k + d_weight, d_w_m + d_weight * query[None, :]
            d_bias += tl.sum(d_base, 1)
            on_query = _quarter(weight_ptr, W_Q, units, columns, H, D) + _quarter(weight_ptr, W_D, units, columns, H, D)
            d_query = tl.sum(d_base * on_query, 0)
            d_query += tl.sum(d_weight * _quarter(weight_ptr, W_M, units, columns, H, D), 0)
            slot = (sequence + program).to(tl.int64) * candidates + candidate
            tl.store(pieces_ptr + slot * D + columns, d_query, mask=columns < D)
        start, sequence = stop, sequence + 1
    share_ptr += program.to(tl.int64) * (4 * D + 1) * H
    quarters = d_w_q, d_w_k, d_w_q - d_w_k, d_w_m
    for part in tl.static_range(4):
        store_tile(share_ptr, 4 * units + part, units < H, columns, D, quarters[part])
    tl.store(share_ptr + 4 * D * H + units, d_bias, mask=(units < H) & (tl.program_id(1) == 0))


def _tiling(kernel: str, rows: Rows, width: int) -> tuple[Tile, int, int]:
    """The settings, and how many units and how many of the keys' columns a block holds."""
    shape = tile(kernel, rows.values)
    return shape, cover(width, shape.columns), cover(rows.dim, shape.depth)


def folded_linear(rows: Rows, first: First, statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    candidates, width = first.query.shape[1], first.weight.shape[0]
    shape, units, columns = _tiling("folded", rows, width)
    spans, z = split(rows, shape.rows, shape.waves), rows.values.new_empty(rows.size * candidates, width)
    launch(
        _folded_linear,
        (spans.programs * candidates, blocks(width, units)),
        *(*rows[:3], *first, z, rows.batch, spans.rows, candidates),
        *(rows.dim, width, shape.rows, units, columns, precision(z)),
        **shape.options,
    )
    return z, moments(z) if statistics else None


def folded_linear_backward(
    rows: Rows, first: First, d_z: Tensor, drift: Drift | None, d_rows: Rows | None, adds: bool = False
) -> First:
    """With `adds`, `d_rows` already holds a part of the keys' gradient. Each block of units takes one launch."""
    candidates, width, d_z = first.query.shape[1], first.weight.shape[0], with_drift(d_z, drift)
    shape, units, columns = _tiling("folded_backward", rows, width)
    parts = blocks(rows.dim, columns)
    spans = split(rows, shape.rows, shape.waves / parts)
    d_x, d_index = (None, None) if d_rows is None else d_rows[:2]
    if d_x is not None and candidates * blocks(width, units) > 4:  # many turns would lose too much to 16-bit rounding
        d_x = d_x.float()
    if d_x is not None and candidates == 0 and not adds:
        d_x.zero_()
    pieces = new_pieces(rows, spans, candidates, rows.dim)
    found: list[First] = []
    for lowest in range(0, width, units):
        weight = first.weight[lowest : lowest + units]
        shares = pieces.new_empty(spans.programs, weight.numel() + len(weight))
        launch(
            _folded_backward,
            (spans.programs, parts),
            *(*rows[:3], first.query, weight, d_z.view(-1)[lowest:], d_x, d_index, pieces, shares),
            *(rows.batch, spans.rows, candidates, adds or lowest > 0, rows.dim, len(weight), width),
            *(shape.stages, shape.rows, units, columns, precision(d_z)),
            **shape.options,
        )
        d_query = merge(rows, spans, pieces)[0]
        d_weight, d_bias = shares.sum(0).to(weight.dtype).split([weight.numel(), len(weight)])
        found.append(First(found[0].query.add_(d_query) if found else d_query, d_weight.view(weight.shape), d_bias))
    if d_rows is not None and d_x is not None and d_x is not d_rows.values:
        d_rows.values.copy_(d_x)
    if len(found) == 1:
        return found[0]
    return First(found[0].query, torch.cat([each.weight for each in found]), torch.cat([each.bias for each in found]))
