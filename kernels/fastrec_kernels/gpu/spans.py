"""Work split by rows, not by sequences, so that long and short histories load the card alike.

Program g takes the span of rows [g * span, (g + 1) * span). What it finds for its piece of sequence b goes to slot
b + g, which no other piece has, since one of the two grows from each piece to the next. `merge` then joins the pieces
of each sequence in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, card, cover, launch
from fastrec_kernels.gpu.tiles import exp_below, reciprocal
from fastrec_kernels.rows import Rows


class Spans(NamedTuple):
    rows: int  # in each
    programs: int


def split(rows: Rows, tile_rows: int, per_processor: float) -> Spans:
    """Spans of whole tiles, for about so many programs on each processor."""
    programs = max(int(card(rows.values.device).processors * per_processor), 1)
    span = max(blocks(rows.size, programs * tile_rows), 1) * tile_rows
    return Spans(span, blocks(rows.size, span))


def new_pieces(rows: Rows, spans: Spans, *shape: int) -> Tensor:
    return rows.values.new_empty(rows.batch + spans.programs, *shape, dtype=torch.float32)


@triton.jit
def enter_span(
    offsets_ptr: tl.tensor, batch: tl.tensor, program: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The span's first row and end, and the sequence of its first row, from a search that divides by 128 a step."""
    start = program * span
    end = tl.minimum(start.to(tl.int64) + span, tl.load(offsets_ptr + batch)).to(tl.int32)
    low, width = batch * 0, batch
    while width > 1:
        step = tl.cdiv(width, 128)
        probes = low + tl.arange(0, 128) * step
        below = tl.load(offsets_ptr + probes, mask=probes < batch, other=2**62) <= start
        low += (tl.sum(below.to(tl.int32)) - 1) * step
        width = step
    return start, end, low


@triton.jit
def piece_end(offsets_ptr: tl.tensor, sequence: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.load(offsets_ptr + sequence + 1).to(tl.int32), end)


@triton.jit(do_not_specialize=["span", "groups"])
def _merge(
    pieces_ptr: tl.tensor,
    piece_lse_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    span: tl.tensor,
    groups: tl.tensor,
    D: tl.constexpr,
    SOFTMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    parts = tl.cdiv(groups * D, BLOCK)
    sequence = (tl.program_id(0) // parts).to(tl.int64)
    at = tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    inside = at < groups * D
    start, end = tl.load(offsets_ptr + sequence).to(tl.int32), tl.load(offsets_ptr + sequence + 1).to(tl.int32)
    first = start // span
    out, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    peak = tl.full([BLOCK], -float("inf"), tl.float32)
    for program in range(first, tl.where(end > start, (end - 1) // span + 1, first)):
        piece = tl.load(pieces_ptr + (sequence + program) * groups * D + at, mask=inside, other=0.0)
        if piece_lse_ptr is not None:
            piece_lse = tl.load(piece_lse_ptr + (sequence + program) * groups + at // D, mask=inside, other=0.0)
            higher = tl.maximum(peak, piece_lse)
            old, new = exp_below(peak, higher), exp_below(piece_lse, higher)
            total, peak = total * old + new, higher
            if SOFTMAX:
                out, piece = out * old, piece * new
        out += piece
    if SOFTMAX:
        out *= reciprocal(total)
    tl.store(out_ptr + sequence * groups * D + at, out, mask=inside)
    if lse_ptr is not None:
        tl.store(lse_ptr + sequence * groups + at // D, peak + tl.log(total), mask=inside & (at % D == 0))


def merge(rows: Rows, spans: Spans, pieces: Tensor, piece_lse: Tensor | None = None, softmax: bool = False) -> tuple:
    """pieces [slots, ..., D] -> their sum [B, ..., D] and, from `piece_lse` [slots, ...], their log-sum-exp.

    With `softmax`, each piece counts by its share of that.
    """
    out = pieces.new_empty(rows.batch, *pieces.shape[1:])
    lse = None if piece_lse is None else pieces.new_empty(out.shape[:-1])
    groups, dim = pieces.shape[1:-1].numel(), pieces.shape[-1]
    block = 512 if groups > 1 else cover(dim, 512)
    grid = (rows.batch * blocks(groups * dim, block),)
    launch(
        _merge, grid, pieces, piece_lse, rows.offsets, out, lse, spans.rows, groups, dim, softmax, block, num_warps=2
    )
    return out, lse
