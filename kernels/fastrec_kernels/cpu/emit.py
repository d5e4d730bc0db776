"""LLVM instructions on vectors of float32: what the intrinsics of `vector` and the tiles are written in."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils

from fastrec_kernels.cpu.host import LANES, VECTOR_BYTES

intrinsic: Any = extending.intrinsic  # untyped: callers leave out the first argument, which its own hints demand

FLOAT, INT, SIZE = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS, BITS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES), ir.VectorType(ir.IntType(1), LANES)
ZEROS = FLOATS([0.0] * LANES)
# Numba leaves flagged instructions alone, so vector arithmetic is fused but never reordered.
FUSE = ("contract",)
Tile = list[tuple[ir.Value, list[ir.Value]]]  # part of a matrix in registers: each row's number, and its variables


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Any) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, INTS(lanes))


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT(0))
    return shuffle(builder, single, single, [0] * LANES)


def _whole(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, FLOATS.as_pointer())


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", INTS(list(range(LANES))), splat(builder, builder.trunc(count, INT)))


def load(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value | None = None) -> ir.Value:
    """A vector from memory. Lanes from `count` on are not read, and hold zero."""
    pointer = _whole(builder, pointer)
    if count is None:
        return builder.load(pointer, align=4)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, SIZE(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=4), result)
        with part:
            mask = _first_lanes(builder, count)
            builder.store(
                call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, pointer, INT(4), mask, ZEROS), result
            )
    return builder.load(result)


def store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, count: ir.Value | None = None) -> None:
    """A vector to memory. Lanes from `count` on are not written."""
    pointer = _whole(builder, pointer)
    if count is None:
        builder.store(value, pointer, align=4)
        return
    with builder.if_else(builder.icmp_signed(">=", count, SIZE(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(value, pointer, align=4)
        with part:
            mask = _first_lanes(builder, count)
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, INT(4), mask)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Ask for a cache line. Any address is safe."""
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))


def transpose(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose a square of vectors, by log2(LANES) perfect shuffles."""
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [shuffle(builder, rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
    return rows


def offset(builder: ir.IRBuilder, address: ir.Value, *moves: tuple[ir.Value, ir.Value]) -> ir.Value:
    """A pointer to an integer address, moved by each count of a step in bytes."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    for count, step in moves:
        pointer = builder.gep(pointer, [builder.mul(count, step)])
    return pointer


def vectors_at(builder: ir.IRBuilder, matrix: Sequence[ir.Value], row: ir.Value, count: int) -> list[ir.Value]:
    """Pointers to the first vectors of a row. `matrix` is an address and the bytes of a row."""
    return [offset(builder, matrix[0], (row, matrix[1]), (SIZE(j), SIZE(VECTOR_BYTES))) for j in range(count)]


def load_row(builder: ir.IRBuilder, matrix: Sequence[ir.Value], row: ir.Value, count: int) -> list[ir.Value]:
    return [load(builder, pointer) for pointer in vectors_at(builder, matrix, row, count)]


def broadcast(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return splat(builder, builder.load(builder.bitcast(pointer, FLOAT.as_pointer())))


variable = cgutils.alloca_once_value  # a slot with a first value, which LLVM keeps in a register


def add_to(builder: ir.IRBuilder, slot: ir.Value, value: ir.Value) -> None:
    builder.store(builder.fadd(builder.load(slot), value, flags=FUSE), slot)


def accumulate(builder: ir.IRBuilder, slot: ir.Value, a: ir.Value, b: ir.Value) -> None:
    builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, builder.load(slot)), slot)


def new_tile(builder: ir.IRBuilder, rows: Sequence[ir.Value], values: Sequence[ir.Value]) -> Tile:
    """Each row begins with these vectors."""
    return [(row, [variable(builder, value) for value in values]) for row in rows]


def add_outer_product(
    builder: ir.IRBuilder, tile: Tile, a: Sequence[ir.Value], b: Sequence[ir.Value], step: ir.Value
) -> None:
    """One step of the product of two matrices. `a` has a second number of bytes, which is that of a step."""
    vectors = load_row(builder, b, step, len(tile[0][1]))
    for row, slots in tile:
        element = broadcast(builder, offset(builder, a[0], (row, a[1]), (step, a[2])))
        for slot, vector in zip(slots, vectors, strict=True):
            accumulate(builder, slot, element, vector)


def leak(builder: ir.IRBuilder, slot: ir.Value, slope: ir.Value) -> None:
    """A leaky activation in place. It tests the sign bit, since a comparison would occupy a multiplier."""
    z = builder.load(slot)
    negative = builder.icmp_signed("<", builder.bitcast(z, INTS), INTS([0] * LANES))
    builder.store(builder.select(negative, builder.fmul(z, slope, flags=FUSE), z), slot)


def add_rows(builder: ir.IRBuilder, tile: Tile, matrix: Sequence[ir.Value]) -> None:
    """Add the same rows of a matrix, unless its address is 0."""
    with builder.if_then(cgutils.is_not_null(builder, matrix[0])):
        for row, slots in tile:
            for slot, value in zip(slots, load_row(builder, matrix, row, len(slots)), strict=True):
                add_to(builder, slot, value)


def store_rows(builder: ir.IRBuilder, tile: Tile, matrix: Sequence[ir.Value]) -> None:
    for row, slots in tile:
        for slot, pointer in zip(slots, vectors_at(builder, matrix, row, len(slots)), strict=True):
            store(builder, pointer, builder.load(slot))
