"""The register tile of `cpu.tile`, for blocks that are padded and cached already. It fetches the next block instead."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import SIZE, intrinsic
from fastrec_kernels.cpu.tile import each_tile, tile_rows, unpack_operands
from fastrec_kernels.target.cpu_ahead import emit_fetch


class _Panel(NamedTuple):
    """C = leaky(start + A @ B). Operands are an address and steps in bytes; an address of 0 means none."""

    a: Any  # with a step for the rows and one for the depth
    b: Any
    c: Any
    start: Any
    slope: Any  # of the leaky activation
    shape: Any  # rows, depth, and columns in vectors
    ticket: Any


def _emit_tile(builder: Any, panel: _Panel, number: Any, top: Any, height: int, vectors: int) -> None:
    rows, depth, _ = panel.shape
    tile = emit.new_tile(builder, tile_rows(builder, top, height, rows), [emit.ZEROS] * vectors)
    with cgutils.for_range(builder, depth) as loop:
        emit_fetch(builder, panel.ticket, builder.add(builder.mul(number, depth), loop.index))
        emit.add_outer_product(builder, tile, panel.a, panel.b, loop.index)
    emit.add_rows(builder, tile, panel.start)
    with builder.if_then(cgutils.is_not_null(builder, panel.slope[0])):
        for _, slots in tile:
            for slot, slope in zip(slots, emit.load_row(builder, panel.slope, SIZE(0), vectors), strict=True):
                emit.leak(builder, slot, slope)
    emit.store_rows(builder, tile, panel.c)


@intrinsic
def multiply_tiles(_: Any, operands: Any) -> Any:
    """Multiply a panel of at most `len(TILE_ROWS)` vectors. `operands` is a tuple in the order of `_Panel`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel = _Panel(*unpack_operands(builder, args[0]))
        for tile in each_tile(builder, panel.shape[0], panel.shape[2]):
            _emit_tile(builder, panel, *tile)

    return types.void(operands), generate
