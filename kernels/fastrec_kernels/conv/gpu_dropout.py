"""`dropout.kept` in Triton."""

import triton
import triton.language as tl

from fastrec_kernels.conv import dropout
from fastrec_kernels.gpu.launch import settle_keys

ROW_STEP, COLUMN_STEP = tl.constexpr(dropout.ROW_STEP), tl.constexpr(dropout.COLUMN_STEP)
MIX_FIRST, MIX_SECOND = tl.constexpr(dropout.MIX_FIRST), tl.constexpr(dropout.MIX_SECOND)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * MIX_FIRST
    x = (x ^ x >> 15) * MIX_SECOND
    return x ^ x >> 16


@triton.jit
def drop(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, seed_ptr: tl.tensor, threshold: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    if seed_ptr is not None:
        row = _mix(tl.load(seed_ptr).to(tl.uint32) + rows.to(tl.uint32) * ROW_STEP)
        draw = _mix(row[:, None] + columns.to(tl.uint32)[None, :] * COLUMN_STEP) >> 8
        tile = tl.where(draw.to(tl.int32) >= threshold, tile * scale, 0.0)
    return tile


settle_keys(_mix, drop)


def arguments(rates: dropout.Dropout, after: bool) -> tuple:
    """The last three arguments of `drop`."""
    rate = rates.after if after else rates.before
    if not rate or rates.seeds is None:
        return NONE
    return rates.seeds[int(after) :], dropout.threshold(rate), dropout.scale(rate)


NONE = (None, 0, 1.0)
