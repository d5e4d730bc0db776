"""The innermost loop of a matrix product: a tile of the result, held in vector registers."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import SIZE, intrinsic
from fastrec_kernels.cpu.host import LANES, REGISTERS

# The rows of a tile that is 1, 2, ... vectors wide. Its sums, one row of B and one element of A fill the registers.
TILE_ROWS = (8, 8, 8, 6, 5) if REGISTERS == 32 else (8, 6)
MAX_VECTORS = len(TILE_ROWS)
VECTOR_BYTES = 4 * LANES


class _Operands(NamedTuple):
    """C = start + A @ B over one panel of columns. Addresses and steps are in bytes; a `start` of 0 means none."""

    a: Any
    a_row_step: Any
    a_depth_step: Any
    b: Any
    b_step: Any
    c: Any
    c_step: Any
    start: Any
    start_step: Any
    rows: Any
    depth: Any
    columns: Any


def _emit_tile(builder: Any, given: _Operands, first_row: Any, height: int, vectors: int) -> None:
    def advance(address: Any, count: Any, step: Any) -> Any:
        return builder.gep(address, [builder.mul(count, step)])

    def vector_at(address: Any, j: int) -> Any:
        return builder.gep(address, [SIZE(j * VECTOR_BYTES)])

    # Rows past the end repeat the last one, and store the same values in the same place.
    last_row = builder.sub(given.rows, SIZE(1))
    rows = [emit.call(builder, "llvm.smin.i64", SIZE, builder.add(first_row, SIZE(i)), last_row) for i in range(height)]
    a_rows = [advance(given.a, row, given.a_row_step) for row in rows]
    c_rows = [advance(given.c, row, given.c_step) for row in rows]
    sums = {(i, j): cgutils.alloca_once_value(builder, emit.ZEROS) for i in range(height) for j in range(vectors)}
    for i, j in sums:
        emit.prefetch(builder, vector_at(c_rows[i], j))

    next_tile = advance(a_rows[-1], SIZE(1), given.a_row_step)
    with cgutils.for_range(builder, given.depth) as loop:
        emit.prefetch(builder, advance(next_tile, loop.index, SIZE(4 * height)))  # all of it, if A is contiguous
        b_row = advance(given.b, loop.index, given.b_step)
        b = [emit.load(builder, vector_at(b_row, j)) for j in range(vectors)]
        for i in range(height):
            element = builder.bitcast(advance(a_rows[i], loop.index, given.a_depth_step), emit.FLOAT.as_pointer())
            a = emit.splat(builder, builder.load(element))
            for j in range(vectors):
                fused = emit.call(builder, f"llvm.fmuladd.v{LANES}f32", emit.FLOATS, a, b[j], builder.load(sums[i, j]))
                builder.store(fused, sums[i, j])

    # `start` is added last: a long accumulation is then a sum of short sums, which loses fewer bits.
    counts = [None] * (vectors - 1) + [builder.sub(given.columns, SIZE((vectors - 1) * LANES))]
    with builder.if_then(cgutils.is_not_null(builder, given.start)):
        for (i, j), slot in sums.items():
            start = emit.load(builder, vector_at(advance(given.start, rows[i], given.start_step), j), counts[j])
            builder.store(builder.fadd(builder.load(slot), start, flags=emit.FUSE), slot)
    for (i, j), slot in sums.items():
        emit.store(builder, vector_at(c_rows[i], j), builder.load(slot), counts[j])


def _emit_panel(builder: Any, given: _Operands, vectors: int) -> None:
    """Tall tiles, then one of half the height if that covers the rest."""
    tall = TILE_ROWS[vectors - 1]
    short = tall // 2
    tall_tiles = builder.sdiv(builder.add(given.rows, SIZE(tall - short - 1)), SIZE(tall))
    with cgutils.for_range(builder, tall_tiles) as loop:
        _emit_tile(builder, given, builder.mul(loop.index, SIZE(tall)), tall, vectors)
    done = builder.mul(tall_tiles, SIZE(tall))
    with builder.if_then(builder.icmp_signed("<", done, given.rows)):
        _emit_tile(builder, given, done, short, vectors)


@intrinsic
def multiply_panel(_: Any, operands: Any) -> Any:
    """Multiply one panel of at most MAX_VECTORS vectors. `operands` is a tuple in the order of `_Operands`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        given = _Operands(*cgutils.unpack_tuple(builder, args[0]))
        addresses = ("a", "b", "c", "start")
        given = given._replace(**{key: builder.inttoptr(getattr(given, key), cgutils.voidptr_t) for key in addresses})
        needed = builder.sdiv(builder.add(given.columns, SIZE(LANES - 1)), SIZE(LANES))
        for vectors in range(1, MAX_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, SIZE(vectors))):
                _emit_panel(builder, given, vectors)

    return types.void(types.UniTuple(types.intp, len(_Operands._fields))), generate


@intrinsic
def transpose_square(_: Any, source: Any, row: Any, column: Any, square: Any) -> Any:
    """`square[j, i] = source[row + i, column + j]` for i and j below LANES, and zero outside `source`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, target = (context.make_array(signature.args[at])(context, builder, args[at]) for at in (0, 3))
        height, width = cgutils.unpack_tuple(builder, matrix.shape)
        rows = []
        for i in range(LANES):
            at = builder.add(args[1], SIZE(i))
            count = builder.select(builder.icmp_signed("<", at, height), builder.sub(width, args[2]), SIZE(0))
            pointer = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, [at, args[2]])
            rows.append(emit.load(builder, pointer, count))
        for j, value in enumerate(emit.transpose(builder, rows)):
            emit.store(builder, builder.gep(target.data, [SIZE(j * LANES)]), value)

    return types.void(source, types.intp, types.intp, square), generate
