"""`folded_linear` in Triton: the first layer alone, at any size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, cover, launch, precision
from fastrec_kernels.gpu.settings import Tile, tile
from fastrec_kernels.gpu.spans import enter_span, merge, new_pieces, piece_end, split
from fastrec_kernels.gpu.tiles import load_tile, load_vector, places, store_tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.target.gpu_layers import moments, with_drift
from fastrec_kernels.target.mlp import Drift, Folded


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
    """Goes through the candidates and the blocks of units in turn, so that each weight is folded once a piece."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0), span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        for candidate in range(tl.where(stop > start, candidates, 0)):
            query = load_vector(query_ptr + (sequence.to(tl.int64) * candidates + candidate) * D, columns, D)
            for lowest in range(0, H, UNITS):
                units = lowest + tl.arange(0, UNITS)
                weight = fold_tile(key_ptr, product_ptr, query, units, columns, H, D).to(d_z_ptr.dtype.element_ty)
                for first in range(start, stop, ROWS):
                    rows = first + tl.arange(0, ROWS)
                    valid = rows < stop
                    at = places(d_index_ptr, rows, valid)
                    so_far = load_tile(d_x_ptr, at, valid, columns, D).to(tl.float32)
                    d_z = load_tile(d_z_ptr, rows.to(tl.int64) * candidates + candidate, valid, units, H)
                    store_tile(d_x_ptr, at, valid, columns, D, so_far + tl.dot(d_z, weight, input_precision=PRECISION))
                tl.debug_barrier()  # the next turn reads what this one wrote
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


def _tiling(kernel: str, rows: Rows, width: int) -> tuple[Tile, tuple[int, int], dict]:
    """The settings; how many blocks the units and the keys' columns make; and the kernel's constants."""
    shape = tile(kernel, rows.values)
    units, columns = cover(width, shape.columns), cover(rows.dim, shape.depth)
    sizes = {"D": rows.dim, "H": width, "ROWS": shape.rows, "UNITS": units, "COLUMNS": columns}
    parts = blocks(width, units), blocks(rows.dim, columns)
    return shape, parts, sizes | {"PRECISION": precision(rows.values)} | shape.options


def folded_linear(rows: Rows, folded: Folded, statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    _, candidates, width = folded.base.shape
    shape, parts, constants = _tiling("folded", rows, width)
    spans, z = split(rows, shape.rows, shape.waves), rows.values.new_empty(rows.size * candidates, width)
    grid = spans.programs * candidates, parts[0]
    launch(_folded_linear, grid, *rows[:3], *folded, z, rows.batch, spans.rows, candidates, **constants)
    return z, moments(z) if statistics else None


def folded_linear_backward(
    rows: Rows, folded: Folded, d_z: Tensor, drift: Drift | None, d_rows: Rows | None, adds: bool = False
) -> Folded:
    """With `adds`, `d_rows` already holds a part of the keys' gradient."""
    (_, candidates, width), d_z = folded.base.shape, with_drift(d_z, drift)
    if d_rows is not None:
        shape, parts, constants = _tiling("folded_keys", rows, width)
        spans = split(rows, shape.rows, shape.waves)
        # Many turns would lose too much to 16-bit rounding.
        d_x = d_rows.values.float() if candidates * parts[0] > 4 else d_rows.values
        if not (adds or d_rows.masked):
            d_x.zero_()
        arguments: tuple = (
            d_x,
            *d_rows[1:3],
            folded.query,
            folded.key,
            folded.product,
            d_z,
            rows.batch,
            spans.rows,
            candidates,
        )
        launch(_folded_keys_backward, (spans.programs, parts[1]), *arguments, **constants)
        if d_x is not d_rows.values:
            d_rows.values.copy_(d_x)
    shape, parts, constants = _tiling("folded_weights", rows, width)
    spans = split(rows, shape.rows, shape.waves / (parts[0] * parts[1]))
    pieces = new_pieces(rows, spans, candidates, width + parts[0] * rows.dim)
    shares = d_z.new_empty(spans.programs, 2, width, rows.dim, dtype=torch.float32)
    arguments = *rows[:3], folded.query, folded.product, d_z, pieces, shares, rows.batch, spans.rows, candidates
    launch(_folded_weights_backward, (spans.programs, *parts), *arguments, **constants)
    d_base, d_query = merge(rows, spans, pieces)[0].split([width, parts[0] * rows.dim], -1)
    return Folded(d_query.unflatten(-1, (parts[0], rows.dim)).sum(2), d_base, *shares.sum(0))
