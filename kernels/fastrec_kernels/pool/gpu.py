"""Segment pooling in Triton. A group is a pair of a candidate and a partition."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.gpu.spans import enter_span, merge, new_pieces, piece_end, split
from fastrec_kernels.gpu.tiles import exp_below, load_tile, places, reciprocal, store_tile
from fastrec_kernels.rows import Rows


@triton.jit
def _membership(
    partition_ptr: tl.tensor, partitions: tl.tensor, rows: tl.tensor, valid: tl.tensor, AXES: tl.constexpr
) -> tl.tensor:
    """[partitions, rows]: on how many axes the row lies in the partition."""
    if partition_ptr is None:
        member = tl.where((partitions == 0)[:, None] & valid[None, :], 1.0, 0.0)
    else:
        member = tl.zeros([partitions.shape[0], rows.shape[0]], tl.float32)
        for axis in tl.static_range(AXES):
            own = tl.load(partition_ptr + rows.to(tl.int64) * AXES + axis, mask=valid, other=-1).to(tl.int32)
            member += tl.where(partitions[:, None] == own[None, :], 1.0, 0.0)
    return member


@triton.jit(do_not_specialize=["batch", "span"])
def _segment_pool(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    partition_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    D: tl.constexpr,
    P: tl.constexpr,
    AXES: tl.constexpr,
    SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    parts = tl.cdiv(candidates * P, GROUPS)
    program = tl.program_id(0) // parts
    groups = tl.program_id(0) % parts * GROUPS + tl.arange(0, GROUPS)
    real = groups < candidates * P
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end, sequence = enter_span(offsets_ptr, batch, program, span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        if stop > start:
            pooled, total = tl.zeros([GROUPS, COLUMNS], tl.float32), tl.zeros([GROUPS], tl.float32)
            peak = tl.full([GROUPS], -float("inf") if SOFTMAX else 0.0, tl.float32)
            for first in range(start, stop, ROWS):
                rows = first + tl.arange(0, ROWS)
                valid = rows < stop
                x = load_tile(x_ptr, places(index_ptr, rows, valid), valid, columns, D)
                member = _membership(partition_ptr, groups % P, rows, valid, AXES)
                pairs = rows.to(tl.int64)[None, :] * candidates + (groups // P)[:, None]
                scores = tl.load(scores_ptr + pairs, mask=real[:, None] & valid[None, :], other=0.0)
                if SOFTMAX:
                    scores = tl.where(member > 0, scores, -float("inf"))
                    higher = tl.maximum(peak, tl.max(scores, 1))
                    weights, old = member * exp_below(scores, higher[:, None]), exp_below(peak, higher)
                    pooled, total, peak = pooled * old[:, None], total * old + tl.sum(weights, 1), higher
                else:
                    weights = tl.where(member > 0, member * scores, 0.0)
                    total += tl.sum(member, 1)
                pooled = tl.dot(weights.to(x.dtype), x, pooled, input_precision=PRECISION)
            if SOFTMAX:
                pooled *= reciprocal(total)[:, None]
            slots = (sequence + program).to(tl.int64) * candidates * P + groups
            store_tile(pieces_ptr, slots, real, columns, D, pooled)
            tl.store(lse_ptr + slots, peak + tl.log(total), mask=real & (tl.program_id(1) == 0))
        start, sequence = stop, sequence + 1


def segment_pool(
    rows: Rows, scores: Tensor, partition: Tensor | None, partitions: int, softmax: bool
) -> tuple[Tensor, Tensor]:
    shape, candidates = tile("pool", rows.values), scores.shape[1]
    groups, columns = 16 if candidates * partitions <= 32 else 64, cover(rows.dim, shape.columns)
    parts = blocks(candidates * partitions, groups), blocks(rows.dim, columns)
    spans = split(rows, shape.rows, shape.waves / max(parts[0] * parts[1], 1))
    pieces = new_pieces(rows, spans, candidates, partitions, rows.dim)
    lse = new_pieces(rows, spans, candidates, partitions)
    launch(
        _segment_pool,
        (spans.programs * parts[0], parts[1]),
        *(*rows[:3], scores, partition, pieces, lse),
        *(rows.batch, spans.rows, candidates),
        *(rows.dim, partitions, 1 if partition is None else partition.shape[1], softmax),
        *(groups, shape.rows, columns, precision(rows.values)),
        **shape.options,
    )
    return merge(rows, spans, pieces, lse, softmax)


@triton.jit
def _weights(
    member: tl.tensor, scores: tl.tensor, lse_ptr: tl.tensor, slots: tl.tensor, real: tl.tensor, SOFTMAX: tl.constexpr
) -> tl.tensor:
    """[partitions, rows]"""
    weights = scores[None, :]
    if SOFTMAX:
        weights = exp_below(weights, tl.load(lse_ptr + slots, mask=real, other=0.0)[:, None])
    return tl.where(member > 0, member * weights, 0.0)


@triton.jit(do_not_specialize=["batch", "span"])
def _segment_pool_backward(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    partition_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    d_pooled_ptr: tl.tensor,
    level_ptr: tl.tensor,
    d_scores_ptr: tl.tensor,
    d_x_ptr: tl.tensor,
    d_index_ptr: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    candidates: tl.tensor,
    D: tl.constexpr,
    P: tl.constexpr,
    AXES: tl.constexpr,
    SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    start, end, sequence = enter_span(offsets_ptr, batch, tl.program_id(0), span)
    while start < end:
        stop = piece_end(offsets_ptr, sequence, end)
        for first in range(start, stop, ROWS):
            rows = first + tl.arange(0, ROWS)
            valid = rows < stop
            at, pairs = places(index_ptr, rows, valid), rows.to(tl.int64) * candidates
            for candidate in range(candidates):
                scores = tl.load(scores_ptr + pairs + candidate, mask=valid, other=0.0)
                d_scores = tl.zeros([ROWS], tl.float32)
                for lowest in range(0, P, GROUPS):
                    partitions = lowest + tl.arange(0, GROUPS)
                    slots, real = (sequence.to(tl.int64) * candidates + candidate) * P + partitions, partitions < P
                    d_weights = tl.zeros([ROWS, GROUPS], tl.float32)
                    for left in range(0, D, COLUMNS):
                        columns = left + tl.arange(0, COLUMNS)
                        d_pooled = load_tile(d_pooled_ptr, slots, real, columns, D).to(dtype)
                        x = load_tile(x_ptr, at, valid, columns, D)
                        d_weights = tl.dot(x, tl.trans(d_pooled), d_weights, input_precision=PRECISION)
                    slope = _membership(partition_ptr, partitions, rows, valid, AXES)
                    if SOFTMAX:
                        slope = _weights(slope, scores, lse_ptr, slots, real, SOFTMAX)
                        d_weights -= tl.load(level_ptr + slots, mask=real, other=0.0)[None, :]
                    d_scores += tl.sum(tl.trans(slope) * d_weights, 1)
                tl.store(d_scores_ptr + pairs + candidate, d_scores, mask=valid)
            for left in range(0, D, COLUMNS):
                columns = left + tl.arange(0, COLUMNS)
                d_x = tl.zeros([ROWS, COLUMNS], tl.float32)
                for candidate in range(candidates):
                    scores = tl.load(scores_ptr + pairs + candidate, mask=valid, other=0.0)
                    for lowest in range(0, P, GROUPS):
                        partitions = lowest + tl.arange(0, GROUPS)
                        slots, real = (sequence.to(tl.int64) * candidates + candidate) * P + partitions, partitions < P
                        member = _membership(partition_ptr, partitions, rows, valid, AXES)
                        weights = tl.trans(_weights(member, scores, lse_ptr, slots, real, SOFTMAX)).to(dtype)
                        d_pooled = load_tile(d_pooled_ptr, slots, real, columns, D).to(dtype)
                        d_x = tl.dot(weights, d_pooled, d_x, input_precision=PRECISION)
                store_tile(d_x_ptr, places(d_index_ptr, rows, valid), valid, columns, D, d_x)
        start, sequence = stop, sequence + 1


@triton.jit(do_not_specialize=["size"])
def _softmax_level(
    pooled_ptr: tl.tensor,
    d_pooled_ptr: tl.tensor,
    d_lse_ptr: tl.tensor,
    level_ptr: tl.tensor,
    size: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, level = slots < size, tl.zeros([ROWS], tl.float32)
    for left in range(0, D, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        pooled = load_tile(pooled_ptr, slots, valid, columns, D)
        level += tl.sum(pooled * load_tile(d_pooled_ptr, slots, valid, columns, D), 1)
    if d_lse_ptr is not None:
        level -= tl.load(d_lse_ptr + slots, mask=valid, other=0.0)
    tl.store(level_ptr + slots, level, mask=valid)


def softmax_level(pooled: Tensor, d_pooled: Tensor, d_lse: Tensor | None) -> Tensor:
    """A score's gradient is its weight times (x · d_pooled − this)."""
    level, dim = pooled.new_empty(pooled.shape[:-1]), pooled.shape[-1]
    size, columns = level.numel(), cover(dim, 512)
    rows = 2048 // columns
    launch(_softmax_level, (blocks(size, rows),), pooled, d_pooled, d_lse, level, size, dim, rows, columns)
    return level


def segment_pool_backward(
    rows: Rows,
    scores: Tensor,
    partition: Tensor | None,
    softmax: bool,
    pooled: Tensor,
    lse: Tensor,
    d_pooled: Tensor,
    d_lse: Tensor | None,
    d_rows: Rows,
) -> Tensor:
    shape, (_, candidates, partitions) = tile("pool_backward", rows.values), lse.shape
    spans, d_scores = split(rows, shape.rows, shape.waves), torch.empty_like(scores)
    level = softmax_level(pooled, d_pooled, d_lse) if softmax else None
    launch(
        _segment_pool_backward,
        (spans.programs,),
        *(*rows[:3], scores, partition, lse, d_pooled, level, d_scores, *d_rows[:2]),
        *(rows.batch, spans.rows, candidates),
        *(rows.dim, partitions, 1 if partition is None else partition.shape[1], softmax),
        *(cover(partitions, 32), shape.rows, cover(rows.dim, shape.columns), precision(rows.values)),
        **shape.options,
    )
    return d_scores
