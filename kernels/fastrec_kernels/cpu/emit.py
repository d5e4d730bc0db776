"""LLVM instructions on vectors of float32: what the intrinsics of `vector` and `matmul` are written in."""

from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils

from fastrec_kernels.cpu.host import LANES

intrinsic: Any = extending.intrinsic  # untyped: callers leave out the first argument, which its own hints demand

FLOAT, INT, SIZE = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS, BITS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES), ir.VectorType(ir.IntType(1), LANES)
ZEROS = FLOATS([0.0] * LANES)
# Numba leaves flagged instructions alone, so vector arithmetic is fused but never reordered.
FUSE = ("contract",)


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
