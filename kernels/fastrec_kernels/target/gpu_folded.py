"""`folded_linear` in Triton: the first layer alone, at any size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.gpu.spans import enter_span, merge, new_pieces, piece_end, split
from fastrec_kernels.gpu.tiles import load_tile, load_vector, places, store_tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.target.gpu_fused import fold_tile
from fastrec_kernels.target.gpu_layers import moments, with_drift
from fastrec_kernels.target.mlp import Drift, Folded


@triton.jit(do_not_specialize=["batch", "span", "candidates"])
def _folded_linear(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    base_ptr: tl.tensor,
    key_ptr: tl.tensor,
    product_ptr: tl.tensor,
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
    candidate, units = tl.program_id(0) % candidates, tl.program_id(1) * UNITS + tl.arange(0, UNITS)
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0) // candidates, span)
    while start < end:
        stop, sample = piece_end(offsets_ptr, sequence, end), sequence.to(tl.int64) * candidates + candidate
        for first in range(start, stop, ROWS):
            rows = first + tl.arange(0, ROWS)
            valid = rows < stop
            at, z = places(index_ptr, rows, valid), tl.zeros([ROWS, UNITS], tl.float32)
            for left in range(0, D, COLUMNS):
                columns = left + tl.arange(0, COLUMNS)
                keys, query = load_tile(x_ptr, at, valid, columns, D), load_vector(query_ptr + sample * D, columns, D)
                weight = fold_tile(key_ptr, product_ptr, query, units, columns, H, D).to(keys.dtype)
                z = tl.dot(keys, tl.trans(weight), z, input_precision=PRECISION)
            z += load_vector(base_ptr + sample * H, units, H)[None, :]
            store_tile(z_ptr, rows.to(tl.int64) * candidates + candidate, valid, units, H, z)
        start, sequence = stop, sequence + 1


@triton.jit(do_not_specialize=["batch", "span", "candidates"])
def _folded_keys_backward(
    d_x_ptr: tl.tensor,
    d_index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    product_ptr: tl.tensor,
    d_z_ptr: tl.tensor,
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
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0), span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        for first in range(start, stop, ROWS):
            rows = first + tl.arange(0, ROWS)
            valid = rows < stop
            d_keys = tl.zeros([ROWS, COLUMNS], tl.float32)
            for candidate in range(candidates):
                query = load_vector(query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D, columns, D)
                for lowest in range(0, H, UNITS):
                    units = lowest + tl.arange(0, UNITS)
                    d_z = load_tile(d_z_ptr, rows.to(tl.int64) * candidates + candidate, valid, units, H)
                    weight = fold_tile(key_ptr, product_ptr, query, units, columns, H, D).to(d_z.dtype)
                    d_keys = tl.dot(d_z, weight, d_keys, input_precision=PRECISION)
            store_tile(d_x_ptr, places(d_index_ptr, rows, valid), valid, columns, D, d_keys)
        start, sequence = stop, sequence + 1


@triton.jit(do_not_specialize=["batch", "span", "candidates"])
def _folded_weights_backward(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    query_ptr: tl.tensor,
    product_ptr: tl.tensor,
    d_z_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    share_ptr: tl.tensor,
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
    """A piece holds d_base, then a part of d_query for each block of units."""
    piece_size: tl.constexpr = H + (H + UNITS - 1) // UNITS * D
    program = tl.program_id(0)
    units, columns = tl.program_id(1) * UNITS + tl.arange(0, UNITS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    d_key, d_product = tl.zeros([UNITS, COLUMNS], tl.float32), tl.zeros([UNITS, COLUMNS], tl.float32)
    start, end, sequence = enter_span(offsets_ptr, batch, program, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        for candidate in range(tl.where(stop > start, candidates, 0)):
            d_weight, d_base = tl.zeros([UNITS, COLUMNS], tl.float32), tl.zeros([UNITS], tl.float32)
            for first in range(start, stop, ROWS):
                rows = first + tl.arange(0, ROWS)
                valid = rows < stop
                d_z = load_tile(d_z_ptr, rows.to(tl.int64) * candidates + candidate, valid, units, H)
                keys = load_tile(x_ptr, places(index_ptr, rows, valid), valid, columns, D)
                d_weight = tl.dot(tl.trans(d_z), keys, d_weight, input_precision=PRECISION)
                d_base += tl.sum(d_z.to(tl.float32), 0)
            query = load_vector(query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D, columns, D)
            d_key, d_product = d_key + d_weight, d_product + d_weight * query[None, :]
            d_query = tl.sum(d_weight * load_tile(product_ptr, units, units < H, columns, D), 0)
            piece_ptr = pieces_ptr + ((sequence + program).to(tl.int64) * candidates + candidate) * piece_size
            tl.store(piece_ptr + units, d_base, mask=(units < H) & (tl.program_id(2) == 0))
            tl.store(piece_ptr + H + tl.program_id(1) * D + columns, d_query, mask=columns < D)
        start, sequence = stop, sequence + 1
    store_tile(share_ptr, program * 2 * H + units, units < H, columns, D, d_key)
    store_tile(share_ptr, (program * 2 + 1) * H + units, units < H, columns, D, d_product)


def _constants(rows: Rows, width: int) -> dict:
    shape = tile("folded", rows.values)
    sides = {"ROWS": shape.rows, "UNITS": cover(width, shape.columns), "COLUMNS": cover(rows.dim, shape.depth)}
    return {"D": rows.dim, "H": width, "PRECISION": precision(rows.values)} | sides | shape.options


def folded_linear(rows: Rows, folded: Folded, statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    _, candidates, width = folded.base.shape
    constants, z = _constants(rows, width), rows.values.new_empty(rows.size * candidates, width)
    spans = split(rows, constants["ROWS"], 16)
    grid = spans.programs * candidates, blocks(width, constants["UNITS"])
    launch(_folded_linear, grid, *rows[:3], *folded, z, rows.batch, spans.rows, candidates, **constants)
    return z, moments(z) if statistics else None


def folded_linear_backward(rows: Rows, folded: Folded, d_z: Tensor, drift: Drift | None, d_rows: Rows | None) -> Folded:
    _, candidates, width = folded.base.shape
    constants, d_z = _constants(rows, width), with_drift(d_z, drift)
    parts = blocks(width, constants["UNITS"]), blocks(rows.dim, constants["COLUMNS"])
    if d_rows is not None:
        spans = split(rows, constants["ROWS"], 16)
        arguments = *d_rows[:3], folded.query, folded.key, folded.product, d_z, rows.batch, spans.rows, candidates
        launch(_folded_keys_backward, (spans.programs, parts[1]), *arguments, **constants)
    spans = split(rows, constants["ROWS"], 4 / (parts[0] * parts[1]))
    pieces = new_pieces(rows, spans, candidates, width + parts[0] * rows.dim)
    shares = d_z.new_empty(spans.programs, 2, width, rows.dim, dtype=torch.float32)
    arguments = *rows[:3], folded.query, folded.product, d_z, pieces, shares, rows.batch, spans.rows, candidates
    launch(_folded_weights_backward, (spans.programs, *parts), *arguments, **constants)
    d_base, d_query = merge(rows, spans, pieces)[0].split([width, parts[0] * rows.dim], -1)
    return Folded(d_query.unflatten(-1, (parts[0], rows.dim)).sum(2), d_base, *shares.sum(0))
