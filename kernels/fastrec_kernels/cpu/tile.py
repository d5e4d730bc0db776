"""The innermost loop of a matrix product: a tile of the result, held in vector registers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import SIZE, intrinsic
from fastrec_kernels.cpu.host import LANES, REGISTERS

# The rows of a tile that is 1, 2, ... vectors wide. Its sums, one row of B and one element of A fill the registers.
TILE_ROWS = (8, 8, 8, 6, 5) if REGISTERS == 32 else (8, 6, 4)
MAX_VECTORS = len(TILE_ROWS)
BLOCK = 120  # rows to multiply at a time: whole tiles of every height, and few enough to stay in the cache


class _Panel(NamedTuple):
    """C = start + A @ B over one panel of columns. Operands are an address and steps in bytes."""

    a: Any  # with a step for the rows and one for the depth
    b: Any
    c: Any
    start: Any  # an address of 0 means none
    shape: Any  # rows, depth and columns


def tile_rows(builder: Any, top: Any, height: int, rows: Any) -> list[Any]:
    """Rows past the end repeat the last one, and store the same values in the same place."""
    last = builder.sub(rows, SIZE(1))
    return [emit.call(builder, "llvm.smin.i64", SIZE, builder.add(top, SIZE(i)), last) for i in range(height)]


def each_tile(builder: Any, rows: Any, needed: Any) -> Iterator[tuple[Any, Any, int, int]]:
    """Emit loops over a panel that is `needed` vectors wide: tall tiles, then one of half the height for the rest.

    The caller emits each body, given the tile's number, first row, height, and width in vectors.
    """
    for vectors, tall in enumerate(TILE_ROWS, 1):
        with builder.if_then(builder.icmp_signed("==", needed, SIZE(vectors))):
            count = builder.udiv(builder.add(rows, SIZE(tall - tall // 2 - 1)), SIZE(tall))
            with cgutils.for_range(builder, count) as loop:
                yield loop.index, builder.mul(loop.index, SIZE(tall)), tall, vectors
            done = builder.mul(count, SIZE(tall))
            with builder.if_then(builder.icmp_signed("<", done, rows)):
                yield count, done, tall // 2, vectors


def _emit_tile(builder: Any, panel: _Panel, top: Any, height: int, vectors: int) -> None:
    rows, depth, columns = panel.shape
    tile = emit.new_tile(builder, tile_rows(builder, top, height, rows), [emit.ZEROS] * vectors)
    counts = [None] * (vectors - 1) + [builder.sub(columns, SIZE((vectors - 1) * LANES))]

    def beside(matrix: Any) -> Iterator[tuple[Any, Any, Any]]:
        for row, slots in tile:
            yield from zip(slots, emit.vectors_at(builder, matrix, row, vectors), counts, strict=True)

    for _, pointer, _ in beside(panel.c):
        emit.prefetch(builder, pointer)
    next_tile = builder.add(tile[-1][0], SIZE(1)), panel.a[1]
    with cgutils.for_range(builder, depth) as loop:
        # All of the next tile's rows, if A is contiguous.
        emit.prefetch(builder, emit.offset(builder, panel.a[0], next_tile, (loop.index, SIZE(4 * height))))
        emit.add_outer_product(builder, tile, panel.a, panel.b, loop.index)

    # `start` is added last: a long accumulation is then a sum of short sums, which loses fewer bits.
    with builder.if_then(cgutils.is_not_null(builder, panel.start[0])):
        for slot, pointer, count in beside(panel.start):
            emit.add_to(builder, slot, emit.load(builder, pointer, count))
    for slot, pointer, count in beside(panel.c):
        emit.store(builder, pointer, builder.load(slot), count)


def unpack_operands(builder: Any, operands: Any) -> list[list[Any]]:
    return [cgutils.unpack_tuple(builder, part) for part in cgutils.unpack_tuple(builder, operands)]


@intrinsic
def multiply_panel(_: Any, operands: Any) -> Any:
    """Multiply one panel of at most MAX_VECTORS vectors. `operands` is a tuple in the order of `_Panel`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel = _Panel(*unpack_operands(builder, args[0]))
        needed = builder.sdiv(builder.add(panel.shape[2], SIZE(LANES - 1)), SIZE(LANES))
        for _, top, height, vectors in each_tile(builder, panel.shape[0], needed):
            _emit_tile(builder, panel, top, height, vectors)

    return types.void(operands), generate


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
