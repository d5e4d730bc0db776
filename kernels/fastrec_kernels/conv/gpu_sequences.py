"""What TextCNN needs to know of sequences, in Triton: each row's neighbours, and the maximum over time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, cover, launch
from fastrec_kernels.gpu.spans import enter_span, piece_end, split
from fastrec_kernels.gpu.tiles import load_tile, places, sequence_of
from fastrec_kernels.rows import Rows


@triton.jit(do_not_specialize=["batch", "size"])
def _neighbours(
    offsets_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    table_ptr: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * STEPS + tl.arange(0, STEPS)
    valid = rows < size
    sequence, position = sequence_of(offsets_ptr, batch, rows), places(positions_ptr, rows, valid)
    start, end = tl.load(offsets_ptr + sequence), tl.load(offsets_ptr + sequence + 1)
    live = valid
    if keep_ptr is not None:
        live &= tl.load(keep_ptr + rows, mask=valid, other=0) != 0
    table = tl.full([ROWS, STEPS], -1, tl.int32)
    for step in range(2 * REACH + 1):
        other = rows + step - REACH
        linked = live & (other >= start) & (other < end)
        if keep_ptr is not None:
            linked &= tl.load(keep_ptr + other, mask=linked, other=0) != 0
        column = places(positions_ptr, other, linked) - position + REACH
        table = tl.where(linked[:, None] & (column[:, None] == columns[None, :]), other[:, None], table)
    cells = rows.to(tl.int64)[:, None] * (2 * REACH + 1) + columns[None, :]
    tl.store(table_ptr + cells, table, mask=valid[:, None] & (columns <= 2 * REACH)[None, :])


def neighbours(offsets: Tensor, positions: Tensor | None, keep: Tensor | None, size: int, reach: int) -> Tensor:
    table = offsets.new_empty(size, 2 * reach + 1, dtype=torch.int32)
    grid = blocks(size, 128), blocks(table.shape[1], 4)
    launch(_neighbours, grid, offsets, positions, keep, table, offsets.shape[0] - 1, size, reach, 128, 4)
    return table


@triton.jit(do_not_specialize=["batch", "span"])
def _max_over_time(
    x_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    best_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Floats that are not negative order as their bits do, so (bits, inverted row) is one integer to maximise."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0), span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        best = tl.zeros([ROWS, COLUMNS], tl.int64)
        for first in range(start, stop, ROWS):
            rows = first + tl.arange(0, ROWS)
            bits = load_tile(x_ptr, rows, rows < stop, columns, F).to(tl.float32).to(tl.int32, bitcast=True)
            key = ((bits & 0x7FFFFFFF).to(tl.int64) << 32) + (0xFFFFFFFE - rows.to(tl.int64))[:, None]
            best = tl.maximum(best, tl.where((rows < stop)[:, None], key, 0))
        tl.atomic_max(best_ptr + sequence.to(tl.int64) * F + columns, tl.max(best, 0), mask=columns < F, sem="relaxed")
        start, sequence = stop, sequence + 1


def max_over_time(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = Rows(x, None, offsets), cover(x.shape[1], 256)
    best, spans = offsets.new_zeros(rows.batch, rows.dim), split(rows, 8, 16)
    grid = spans.programs, blocks(rows.dim, columns)
    launch(_max_over_time, grid, x, offsets, best, rows.batch, spans.rows, rows.dim, 8, columns)
    peak = (best >> 32).int().view(torch.float32).to(x.dtype)
    return peak, (0xFFFFFFFE - (best & 0xFFFFFFFF)).masked_fill_(best == 0, -1)
