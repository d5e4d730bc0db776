"""The register tile of `cpu.tile`, for blocks that are padded and cached already. It fetches the next block instead."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import SIZE, intrinsic
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.tile import TILE_ROWS, VECTOR_BYTES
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
    def at(address: Any, *moves: tuple[Any, Any]) -> Any:
        pointer = builder.inttoptr(address, cgutils.voidptr_t)
        for count, step in moves:
            pointer = builder.gep(pointer, [builder.mul(count, step)])
        return pointer

    def vector_at(operand: Any, row: Any, j: int) -> Any:
        return at(operand[0], (row, operand[1]), (SIZE(j), SIZE(VECTOR_BYTES)))

    # Rows past the end repeat the last one, and store the same values in the same place.
    last, depth = builder.sub(panel.shape[0], SIZE(1)), panel.shape[1]
    rows = [emit.call(builder, "llvm.smin.i64", SIZE, builder.add(top, SIZE(i)), last) for i in range(height)]
    sums = {(i, j): cgutils.alloca_once_value(builder, emit.ZEROS) for i in range(height) for j in range(vectors)}
    with cgutils.for_range(builder, depth) as loop:
        emit_fetch(builder, panel.ticket, builder.add(builder.mul(number, depth), loop.index))
        b = [emit.load(builder, vector_at(panel.b, loop.index, j)) for j in range(vectors)]
        for i, row in enumerate(rows):
            element = at(panel.a[0], (row, panel.a[1]), (loop.index, panel.a[2]))
            a = emit.splat(builder, builder.load(builder.bitcast(element, emit.FLOAT.as_pointer())))
            for j in range(vectors):
                fused = emit.call(builder, f"llvm.fmuladd.v{LANES}f32", emit.FLOATS, a, b[j], builder.load(sums[i, j]))
                builder.store(fused, sums[i, j])

    with builder.if_then(cgutils.is_not_null(builder, panel.start[0])):
        for (i, j), slot in sums.items():
            start = emit.load(builder, vector_at(panel.start, rows[i], j))
            builder.store(builder.fadd(builder.load(slot), start, flags=emit.FUSE), slot)
    with builder.if_then(cgutils.is_not_null(builder, panel.slope[0])):
        for (_, j), slot in sums.items():
            z = builder.load(slot)
            leaked = builder.fmul(z, emit.load(builder, vector_at(panel.slope, SIZE(0), j)), flags=emit.FUSE)
            builder.store(builder.select(builder.fcmp_ordered(">", z, emit.ZEROS), z, leaked), slot)
    for (i, j), slot in sums.items():
        emit.store(builder, vector_at(panel.c, rows[i], j), builder.load(slot))


@intrinsic
def multiply_tiles(_: Any, operands: Any) -> Any:
    """Multiply a panel of at most `len(TILE_ROWS)` vectors. `operands` is a tuple in the order of `_Panel`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel = _Panel(*(cgutils.unpack_tuple(builder, part) for part in cgutils.unpack_tuple(builder, args[0])))
        rows = panel.shape[0]
        for vectors, tall in enumerate(TILE_ROWS, 1):
            with builder.if_then(builder.icmp_signed("==", panel.shape[2], SIZE(vectors))):
                count = builder.udiv(builder.add(rows, SIZE(tall - tall // 2 - 1)), SIZE(tall))
                with cgutils.for_range(builder, count) as loop:
                    _emit_tile(builder, panel, loop.index, builder.mul(loop.index, SIZE(tall)), tall, vectors)
                done = builder.mul(count, SIZE(tall))
                with builder.if_then(builder.icmp_signed("<", done, rows)):
                    _emit_tile(builder, panel, count, done, tall // 2, vectors)

    return types.void(operands), generate
