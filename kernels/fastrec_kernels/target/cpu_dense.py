"""An activation and a linear map, on a block of pairs.

Passes go down one vector of columns at a time, so that its parameters and their gradients stay in registers.
"""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.maths import LOG2_E, ROUNDER
from fastrec_kernels.cpu.vector import (
    Vector,
    lane_numbers,
    load,
    load_whole,
    low_bits_as_exponent,
    maximum,
    minimum,
    splat,
    store_whole,
    total,
    where,
)
from fastrec_kernels.target.cpu_ahead import claim, fetch
from fastrec_kernels.target.cpu_blocks import (
    NOTHING,
    by_columns,
    by_rows,
    column_sums,
    copied,
    multiply,
    new_block,
    one_row,
    rows_from,
    transposed,
)
from fastrec_kernels.target.mlp import KINDS, ROW_GATE_EPSILON

LEAKY, SIGMOID, GATE, ROW_GATE = (KINDS.index(kind) for kind in ("leaky", "sigmoid", "gate", "row_gate"))
ALPHA, SCALE, SHIFT, BIAS, WEIGHT = range(5)  # rows of `Stage.parameters`, and of a layer's gradient
PRESENT = 4  # the last row of `Stage.parameters`: 1 for a unit, and 0 for padding
MEAN, SPREAD, PULL, TILT = range(4)  # rows of `Stage.per_row`
GATE_CYCLES = np.intp(8)  # about what a vector takes to pass a gate, either way


class Stage(NamedTuple):
    """A layer's parameters and buffers within one task."""

    kind: int
    width: int
    outputs: int
    parameters: np.ndarray  # [5, width or outputs]
    weight: np.ndarray  # [outputs, width]
    transposed: np.ndarray  # [width, outputs]
    z: np.ndarray  # [pairs, width] the input
    hidden: np.ndarray  # [pairs, width] its activation. The backward pass leaves the gradient of z here
    gate: np.ndarray  # [pairs, width] the sigmoid inside the activation
    per_row: np.ndarray  # [4, pairs] for the row gate
    out: np.ndarray  # [pairs, outputs]
    ahead: np.ndarray


@borrowing
def _spread_parameter(given: np.ndarray, default: float, width: int, parameters: np.ndarray, row: int) -> None:
    for j in range(0, width, LANES):
        value = load(given, j) if len(given) == width else splat(given[0] if len(given) else default)
        store_whole(parameters, (row, j), where(lane_numbers() < width - j, value, 0.0))


@routine
def new_stage(layer: tuple, z: np.ndarray, for_backward: bool, multiplies: bool, ahead: np.ndarray) -> Stage:
    """A forward pass needs neither z nor the gate again, and activates in place.

    `multiplies` says whether the layer's output is needed: a backward pass can do without the last.
    """
    kind, alpha, scale, shift, weight, bias = layer
    (outputs, width), pairs = weight.shape, len(z)
    parameters = new_block(np.intp(PRESENT + 1), max(width, outputs))
    for row, given in enumerate((alpha, scale, shift, bias, bias[:0])):
        _spread_parameter(
            given, 1.0 if row in (SCALE, PRESENT) else 0.0, outputs if row == BIAS else width, parameters, row
        )
    hidden = new_block(pairs, width) if for_backward else z
    gate = new_block(pairs, width) if for_backward and kind != LEAKY else hidden
    plain = copied(weight) if for_backward or outputs == 1 else weight
    turned = transposed(weight, width) if multiplies and outputs > 1 else weight
    per_row, out = new_block(np.intp(TILT + 1), pairs), new_block(pairs, outputs)
    return Stage(kind, width, outputs, parameters, plain, turned, z, hidden, gate, per_row, out, ahead)


@helper
def sigmoid(x: Vector) -> Vector:
    """1 / (1 + 2 ** t), with t split into an integer and a rest. Half the instructions of going through `exp`."""
    t = minimum(maximum(x * -LOG2_E, -126.0), 128.0)  # 2 ** 128 is infinite, which gives exactly 0
    rounded = t + (ROUNDER + 1)
    r = t - (rounded - (ROUNDER + 1))
    power = 1.0 + r * (0.693146978 + r * (0.240222421 + r * (0.0555073375 + r * (0.00967151286 + r * 0.00132647271))))
    return 1.0 / (1.0 + power * low_bits_as_exponent(rounded))


@helper
def early_slope(stage: Stage) -> tuple:
    """The slope with which a forward pass's previous product can apply this stage's activation, if it can."""
    return one_row(stage.parameters, ALPHA) if stage.kind == LEAKY else NOTHING


@helper
def _activation_parameters(parameters: np.ndarray, j: int) -> tuple[Vector, Vector, Vector]:
    return load_whole(parameters, (ALPHA, j)), load_whole(parameters, (SCALE, j)), load_whole(parameters, (SHIFT, j))


@helper
def _measure_rows(z: np.ndarray, parameters: np.ndarray, width: int, pairs: int, per_row: np.ndarray) -> None:
    """Each row's mean, and one over its spread. Distances from the row's first unit are summed, which cancel less."""
    for i in range(pairs):
        pivot, sums, squares = z[i, 0] * parameters[SCALE, 0] + parameters[SHIFT, 0], splat(0.0), splat(0.0)
        for j in range(0, width, LANES):
            _, scale, shift = _activation_parameters(parameters, j)
            distance = load_whole(z, (i, j)) * scale + shift - pivot * load_whole(parameters, (PRESENT, j))
            sums += distance
            squares += distance * distance
        per_row[MEAN, i], per_row[PULL, i], per_row[SPREAD, i] = pivot, total(sums), total(squares)
    for i in range(pairs):
        offset = per_row[PULL, i] / np.float32(width)
        per_row[MEAN, i] += offset
        squared = max(per_row[SPREAD, i] - offset * per_row[PULL, i], np.float32(0))
        per_row[SPREAD, i] = np.float32(1) / np.sqrt(squared + np.float32(width * ROW_GATE_EPSILON))


@borrowing
def activate(stage: Stage, pairs: int) -> None:
    kind, width, _, parameters, _, _, z, hidden, gates, per_row, _, ahead = stage
    if kind == ROW_GATE:
        _measure_rows(z, parameters, width, pairs, per_row)
    for j in range(0, width, LANES):
        alpha, scale, shift = _activation_parameters(parameters, j)
        if kind == LEAKY:
            for i in range(pairs):
                x = load_whole(z, (i, j))
                store_whole(hidden, (i, j), x * where(x > 0.0, 1.0, alpha))
            continue
        ticket = claim(ahead, pairs, GATE_CYCLES)
        for i in range(pairs):
            fetch(ticket, i)
            x = load_whole(z, (i, j))
            u = x * scale + shift
            if kind == ROW_GATE:
                x, u = u, (u - per_row[MEAN, i]) * per_row[SPREAD, i]
            gate = sigmoid(u)
            store_whole(gates, (i, j), gate)
            store_whole(hidden, (i, j), gate if kind == SIGMOID else x * (alpha + (1.0 - alpha) * gate))


@helper
def _measure_row_gradients(stage: Stage, pairs: int) -> None:
    """What normalising a row takes back from the gradient d of its result t: the mean of d, and the sum of d t."""
    _, width, _, parameters, _, _, z, d_hidden, gates, per_row, _, _ = stage
    for i in range(pairs):
        pull, tilt = splat(0.0), splat(0.0)
        for j in range(0, width, LANES):
            alpha, scale, shift = _activation_parameters(parameters, j)
            u, gate = load_whole(z, (i, j)) * scale + shift, load_whole(gates, (i, j))
            d = load_whole(d_hidden, (i, j)) * u * (1.0 - alpha) * gate * (1.0 - gate)
            pull += d
            tilt += d * (u - per_row[MEAN, i])
        per_row[PULL, i], per_row[TILT, i] = total(pull) / np.float32(width), total(tilt) * per_row[SPREAD, i]


@borrowing
def activate_backward(stage: Stage, pairs: int, gradient: np.ndarray) -> None:
    """Turn the gradient of the activation, in `stage.hidden`, into that of z."""
    kind, width, _, parameters, _, _, z, d_hidden, gates, per_row, _, ahead = stage
    if kind == ROW_GATE:
        _measure_row_gradients(stage, pairs)
    for j in range(0, width, LANES):
        alpha, scale, shift = _activation_parameters(parameters, j)
        d_alpha, d_scale, d_shift = splat(0.0), splat(0.0), splat(0.0)
        if kind == LEAKY:
            for i in range(pairs):
                x, d = load_whole(z, (i, j)), load_whole(d_hidden, (i, j))
                d_alpha += where(x > 0.0, 0.0, d * x)
                # A choice of d itself would compile to a masked store, which takes a dozen cycles on AMD's AVX2.
                store_whole(d_hidden, (i, j), d * where(x > 0.0, 1.0, alpha))
        elif kind == SIGMOID:
            for i in range(pairs):
                gate = load_whole(gates, (i, j))
                store_whole(d_hidden, (i, j), load_whole(d_hidden, (i, j)) * gate * (1.0 - gate))
        else:
            ticket = claim(ahead, pairs, GATE_CYCLES)
            for i in range(pairs):
                fetch(ticket, i)
                x, d, gate = load_whole(z, (i, j)), load_whole(d_hidden, (i, j)), load_whole(gates, (i, j))
                gated = x if kind == GATE else x * scale + shift
                closed, opening = d * gated * (1.0 - gate), (1.0 - alpha) * gate
                d_gated, d_u = d * (alpha + opening), closed * opening
                if kind == ROW_GATE:
                    t = (gated - per_row[MEAN, i]) * per_row[SPREAD, i]
                    d_u = d_gated + (d_u - per_row[PULL, i] - t * per_row[TILT, i]) * per_row[SPREAD, i]
                d_alpha += closed
                d_scale += d_u * x
                d_shift += d_u
                store_whole(d_hidden, (i, j), d_gated + d_u * scale if kind == GATE else d_u * scale)
        store_whole(gradient, (ALPHA, j), load_whole(gradient, (ALPHA, j)) + d_alpha)
        store_whole(gradient, (SCALE, j), load_whole(gradient, (SCALE, j)) + d_scale)
        store_whole(gradient, (SHIFT, j), load_whole(gradient, (SHIFT, j)) + d_shift)


@borrowing
def linear(stage: Stage, pairs: int, slope: tuple) -> None:
    _, width, outputs, parameters, weight, turned, _, hidden, _, _, out, ahead = stage
    if outputs > 1:
        bias = one_row(parameters, BIAS)
        multiply(
            by_rows(hidden, 0), rows_from(turned, 0), rows_from(out, 0), bias, slope, (pairs, width, outputs), ahead
        )
        return
    for i in range(pairs):
        sums = splat(0.0)
        for j in range(0, width, LANES):
            sums += load_whole(hidden, (i, j)) * load_whole(weight, (0, j))
        store_whole(out, (i, 0), where(lane_numbers() < 1, total(sums) + parameters[BIAS, 0], 0.0))


@borrowing
def linear_backward(stage: Stage, pairs: int, d_out: np.ndarray, gradient: np.ndarray) -> None:
    """Add to the weight's and the bias's gradients, then replace the activation with its own."""
    _, width, outputs, _, weight, _, _, hidden, _, _, _, ahead = stage
    for j in range(0, outputs, LANES):
        sums = column_sums(d_out, np.intp(0), pairs, j)
        store_whole(gradient, (BIAS, j), load_whole(gradient, (BIAS, j)) + sums)
    if outputs > 1:
        d_weight, activation = rows_from(gradient, WEIGHT), rows_from(hidden, 0)
        multiply(by_columns(d_out, 0), activation, d_weight, d_weight, NOTHING, (outputs, pairs, width), ahead)
        multiply(by_rows(d_out, 0), rows_from(weight, 0), activation, NOTHING, NOTHING, (pairs, outputs, width), ahead)
        return
    for j in range(0, width, LANES):
        sums, w = splat(0.0), load_whole(weight, (0, j))
        for i in range(pairs):
            sums += d_out[i, 0] * load_whole(hidden, (i, j))
            store_whole(hidden, (i, j), d_out[i, 0] * w)
        store_whole(gradient, (WEIGHT, j), load_whole(gradient, (WEIGHT, j)) + sums)
