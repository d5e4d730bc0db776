"""The register tile of a layer whose units are rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import FUSE, SIZE, intrinsic
from fastrec_kernels.cpu.host import REGISTERS
from fastrec_kernels.cpu.tile import unpack_operands

# The units of a tile that is 1, 2 or 3 vectors wide. They divide 40, and so the usual widths of a scorer.
TILE_UNITS = (8, 8, 8) if REGISTERS == 32 else (8, 5, 4)
PAIRED_UNITS = (8, 8, 4)


class _Panel(NamedTuple):
    """out = leaky(start + bias + weight @ x). Operands are an address, which is 0 for none, and steps in bytes."""

    weight: Any  # with a step for the units and one for the depth
    x: Any
    out: Any
    start: Any
    columns: Any  # the addresses of each unit's bias, of its slope, and of the factor from `cpu_pairing.pair_up`
    shape: Any  # units, depth, and candidates in vectors


def _each_tile(builder: Any, units: Any, tall: int) -> Iterator[list[Any]]:
    """Emit loops over tall tiles, and then over single units. The caller emits each body."""
    whole = builder.sub(units, builder.urem(units, SIZE(tall)))
    for low, high, height in (SIZE(0), whole, tall), (whole, units, 1):
        with cgutils.for_range_slice(builder, low, high, SIZE(height)) as (top, _):
            yield [builder.add(top, SIZE(i)) for i in range(height)]


def _entry(builder: Any, address: Any, at: Any) -> Any:
    return emit.broadcast(builder, emit.offset(builder, address, (at, SIZE(4))))


def _finish(builder: Any, panel: _Panel, tile: emit.Tile) -> None:
    bias, slope, _ = panel.columns
    for unit, slots in tile:
        for slot in slots:
            emit.add_to(builder, slot, _entry(builder, bias, unit))
    emit.add_rows(builder, tile, panel.start)
    with builder.if_then(cgutils.is_not_null(builder, slope)):
        for unit, slots in tile:
            for slot in slots:
                emit.leak(builder, slot, _entry(builder, slope, unit))
    emit.store_rows(builder, tile, panel.out)


def _emit_plain(builder: Any, panel: _Panel, vectors: int) -> None:
    for units in _each_tile(builder, panel.shape[0], TILE_UNITS[vectors - 1]):
        tile = emit.new_tile(builder, units, [emit.ZEROS] * vectors)
        with cgutils.for_range(builder, panel.shape[1]) as loop:
            emit.add_outer_product(builder, tile, panel.weight, panel.x, loop.index)
        _finish(builder, panel, tile)


def _emit_paired(builder: Any, panel: _Panel, vectors: int) -> None:
    """Of every three steps, two go together as `cpu_pairing` explains. The weight's rows are contiguous."""
    depth, weight = panel.shape[1], (*panel.weight[:2], SIZE(4))
    triples = builder.udiv(depth, SIZE(3))

    def load_triple(number: Any) -> tuple[list[Any], list[tuple[Any, ...]]]:
        steps = [builder.add(builder.mul(number, SIZE(3)), SIZE(i)) for i in range(3)]
        return steps, [*zip(*(emit.load_row(builder, panel.x, step, vectors) for step in steps), strict=True)]

    excess = [emit.variable(builder, emit.ZEROS) for _ in range(vectors)]
    with cgutils.for_range(builder, triples) as loop:
        for slot, (x0, x1, _) in zip(excess, load_triple(loop.index)[1], strict=True):
            emit.accumulate(builder, slot, builder.fneg(x0), x1)
    for units in _each_tile(builder, panel.shape[0], PAIRED_UNITS[vectors - 1]):
        tile = emit.new_tile(builder, units, [builder.load(slot) for slot in excess])
        with cgutils.for_range(builder, triples) as loop:
            steps, x = load_triple(loop.index)
            for unit, slots in tile:
                w0, w1, w2 = (_entry(builder, builder.add(weight[0], builder.mul(unit, weight[1])), d) for d in steps)
                for slot, (x0, x1, x2) in zip(slots, x, strict=True):
                    emit.accumulate(builder, slot, x2, w2)  # in the other order, LLVM copies every sum at every step
                    emit.accumulate(builder, slot, builder.fadd(x0, w1, flags=FUSE), builder.fadd(x1, w0, flags=FUSE))
        with cgutils.for_range(builder, depth, builder.mul(triples, SIZE(3))) as loop:
            emit.add_outer_product(builder, tile, weight, panel.x, loop.index)
        factor = _entry(builder, panel.columns[2], SIZE(0))
        for slot in (slot for _, slots in tile for slot in slots):
            builder.store(builder.fmul(builder.load(slot), factor, flags=FUSE), slot)
        _finish(builder, panel, tile)


@intrinsic
def multiply_units(_: Any, operands: Any) -> Any:
    """Multiply a panel of at most `len(TILE_UNITS)` vectors. `operands` is a tuple in the order of `_Panel`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel = _Panel(*unpack_operands(builder, args[0]))
        for vectors in range(1, len(TILE_UNITS) + 1):
            fits = builder.icmp_signed("==", panel.shape[2], SIZE(vectors))
            with builder.if_then(fits), builder.if_else(cgutils.is_null(builder, panel.columns[2])) as (plain, paired):
                with plain:
                    _emit_plain(builder, panel, vectors)
                with paired:
                    _emit_paired(builder, panel, vectors)

    return types.void(operands), generate
