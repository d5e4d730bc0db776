"""The mask of `dropout.kept`, a vector at a time."""

from typing import Any

from numba import types

from fastrec_kernels.conv.dropout import COLUMN_STEP, MIX_FIRST, MIX_SECOND, ROW_STEP, Dropout, scale, threshold
from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper
from fastrec_kernels.cpu.vector import Vector, mask, where

Draw = tuple[int, int, float]  # seed, threshold and scale


def draw_of(seed: int, rate: float) -> Draw:
    """What `drop` needs."""
    return seed, threshold(rate), scale(rate)


def draws(dropout: Dropout) -> tuple[Draw, Draw]:
    """Before and after the convolution."""
    if dropout.seeds is None:
        return (0, 0, 1.0), (0, 0, 1.0)
    first, second = dropout.seeds.tolist()
    return draw_of(first, dropout.before), draw_of(second, dropout.after)


@emit.intrinsic
def _kept(_: Any, seed: Any, row: Any, column: Any, least: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def constant(value: int) -> Any:
            return emit.INTS([value] * LANES)

        def fold(x: Any, shift: int) -> Any:
            return builder.xor(x, builder.lshr(x, constant(shift)))

        def mix(start: Any, count: Any, step: int) -> Any:
            x = builder.add(start, builder.mul(count, constant(step)))
            x = builder.mul(fold(x, 16), constant(MIX_FIRST))
            return fold(builder.mul(fold(x, 15), constant(MIX_SECOND)), 16)

        seed, row, column, least = (emit.splat(builder, arg) for arg in args)
        columns = builder.add(column, emit.INTS(list(range(LANES))))
        hashes = mix(mix(seed, row, ROW_STEP), columns, COLUMN_STEP)
        return builder.icmp_signed(">=", builder.lshr(hashes, constant(8)), least)

    return mask(*[types.int32] * 4), generate


@helper
def drop(value: Vector, draw: Draw, row: int, column: int) -> Vector:
    """Dropout of the elements of a row from `column` on."""
    seed, least, factor = draw
    return value * where(_kept(seed, row, column, least), factor, 0) if least else value
