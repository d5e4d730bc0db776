"""Layers on a panel: a block that is a few vectors of candidates wide."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from fastrec_kernels.cpu.calls import PAIR, TRIPLE, borrowing, linked
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine, share
from fastrec_kernels.cpu.maths import exp
from fastrec_kernels.cpu.vector import load_whole, store_whole
from fastrec_kernels.serving.cpu_tile import TILE_UNITS, multiply_units
from fastrec_kernels.serving.inputs import LINEAR, MAX_LAYERS
from fastrec_kernels.target.mlp import KINDS

LEAKY, SIGMOID = KINDS.index("leaky"), KINDS.index("sigmoid")
PANEL = len(TILE_UNITS) * LANES
NO_START, NONE = (np.intp(0), np.intp(0)), np.intp(0)
WEIGHT, BIAS, SLOPE, FACTOR, UNITS, DEPTH, GATED = range(7)  # the columns of `list_layers`


@register_jitable
def panel_count(columns: int) -> int:
    """Two vectors of AVX-512 let a scorer's blocks fit in the first-level cache. An odd one joins a panel."""
    return max(columns // (2 * LANES), 1) if LANES == 16 else (columns + PANEL - 1) // PANEL


@helper
def panel_of(columns: int, panel: int, panels: int) -> tuple[int, int]:
    """The first column and the width of one of nearly equal panels. `columns` is a multiple of LANES."""
    low, high = share(columns // LANES, panel, panels)
    return low * LANES, (high - low) * LANES


@helper
def address(array: np.ndarray) -> Any:
    return np.intp(array.ctypes.data)


@helper
def corner(block: np.ndarray, row: int, column: int) -> tuple[int, int]:
    """`block[row:, column:]`, as an operand of `multiply`."""
    return address(block) + row * block.strides[0] + 4 * column, block.strides[0]


@helper
def whole(block: np.ndarray) -> tuple[int, int]:
    return address(block), block.strides[0]


@linked(TRIPLE, PAIR, PAIR, PAIR, TRIPLE, TRIPLE)
def _multiply(weight: tuple, x: tuple, out: tuple, start: tuple, columns: tuple, shape: tuple) -> None:
    multiply_units((weight, x, out, start, columns, shape))


@helper
def multiply(weight: np.ndarray, x: tuple, out: tuple, start: tuple, columns: tuple, width: int) -> None:
    """out = start + bias + weight @ x over `width` columns, through a leaky activation. See `cpu_tile._Panel`."""
    _multiply(((address(weight), *weight.strides), x, out, start, columns, (*weight.shape, width // LANES)))


@helper
def multiply_wide(weight: np.ndarray, x: np.ndarray, out: np.ndarray, bias: np.ndarray) -> None:
    """out = bias + weight @ x, a panel at a time."""
    panels = panel_count(x.shape[1])
    for panel in range(panels):
        left, width = panel_of(x.shape[1], panel, panels)
        multiply(weight, corner(x, 0, left), corner(out, 0, left), NO_START, (address(bias), NONE, NONE), width)


@routine
def list_layers(layers: tuple) -> np.ndarray:
    """What the inner loop needs of each layer. Picking a layer from a tuple would copy them all."""
    table, count = np.zeros((MAX_LAYERS, GATED + 1), np.intp), 0
    for weight, bias, kind, alpha, _, _ in layers:
        table[count, WEIGHT], table[count, BIAS] = address(weight), address(bias)
        table[count, SLOPE], table[count, GATED] = address(alpha) if kind == LEAKY else 0, kind not in (LINEAR, LEAKY)
        table[count, UNITS], table[count, DEPTH] = weight.shape
        count += len(weight) > 0
    return table[:count]


@helper
def widest(table: np.ndarray) -> int:
    units = 0
    for level in range(len(table)):
        units = max(units, table[level, UNITS])
    return units


@borrowing
def pass_gate(layer: tuple, z: np.ndarray) -> None:
    """Apply the activations that `multiply` cannot."""
    weight, _, kind, alpha, scale, shift = layer
    for unit in range(len(weight)):
        for j in range(0, z.shape[1], LANES):
            x = load_whole(z, (unit, j))
            gate = 1.0 / (1.0 + exp(-x if kind == SIGMOID else -(x * scale[unit] + shift[unit])))
            store_whole(z, (unit, j), gate if kind == SIGMOID else x * (gate + alpha[unit] * (1.0 - gate)))


@helper
def run_layers(layers: tuple, table: np.ndarray, first: int, inputs: np.ndarray, blocks: tuple, result: tuple) -> None:
    """Go through `layers[first:]`. The last writes to `result`, and the others to the two blocks in turn.

    `inputs` comes as an array because Numba frees one after its last use by name, whoever holds its address.
    """
    (block, other), x = blocks, whole(inputs)
    for level in range(first, len(table)):
        weight, columns = (
            (table[level, WEIGHT], 4 * table[level, DEPTH], 4),
            (table[level, BIAS], table[level, SLOPE], table[level, FACTOR]),
        )
        out = whole(block) if level + 1 < len(table) else result
        _multiply(
            (weight, x, out, NO_START, columns, (table[level, UNITS], table[level, DEPTH], block.shape[1] // LANES))
        )
        if table[level, GATED]:
            pass_gate(layers[level], block)
        x, block, other = out, other, block
