"""Estimates whether the CPU's kernels or plain PyTorch end a job sooner.

The figures are nanoseconds of a forward pass on one core, fitted to the small cases of bench/sweep.py. Only their
ratios matter, and near a tie either answer will do.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
TRAINING_PASSES = 3
ROW = 15  # on either route, whatever the width


class Costs(NamedTuple):
    """Of one kind of layer. Pairs are for inference and for training."""

    # The kernels', beyond PyTorch's
    start: tuple[float, float]  # µs
    stage: tuple[float, float]  # µs for each further operation that the job takes
    weight: float  # to lay it out
    sequence: float
    # The kernels', for each valid row
    kernel_product: float  # a multiply-add
    kernel_float: float  # that a layer reads or writes
    # PyTorch's, for each position
    product: float
    half_product: float  # in bfloat16 instructions
    output: float
    input: float
    masking: float  # for each input, where there is padding
    cast: float  # µs to start each product in bfloat16
    partition: float = 0
    folds: bool = False  # whether the kernels do a quarter of the first layer's work


# fmt: off
#                                                      kernel:       PyTorch:
#                    start       stage      weight seq product float prod.  half    out   in    mask   cast
POOLING      = Costs((44,  110), (0,  0),   0.079, 23, 0.012,  0.22, 0.018, 0.0068, 2,    0.44, 0.098, 36)
CNN          = Costs((23,  60),  (22, 86),  0.02,  46, 0.01,   0.25, 0.031, 0.0063, 0.4,  0.25, 0.26,  5.1)
PEAKS        = Costs((22,  72),  (19, 150), 0.02,  24, 0.0096, 0.25, 0.016, 0.0065, 1.7,  0.26, 0.26,  5.2)
ENCODER      = Costs((80,  150), (0,  0),   0.087, 46, 0.0063, 0.24, 0.017, 0.006,  1.3,  0.4,  0.12,  26)
TARGET       = Costs((120, 370), (32, 110), 0.38,  50, 0.013,  0.45, 0.022, 0.0065, 0.61, 0.51, 0.095, 39, 27, True)
# Against the code of the libraries that `accelerate` knows:
HOST_POOLING = Costs((55,  140), (0,  0),   0.12,  53, 0.012,  0.25, 0.02,  0.007,  2.2,  0.4,  0.1,   19)
HOST_ENCODER = Costs((54,  130), (0,  0),   0.12,  36, 0.007,  0.22, 0.017, 0.006,  6.5,  2.1,  0.1,   19)
HOST_TARGET  = Costs((71,  390), (23, 86),  0.47,  50, 0.015,  0.5,  0.022, 0.0047, 1.1,  0.65, 0.15,  30, 0, True)
# fmt: on


class Balance(NamedTuple):
    """What one layer's job costs each route."""

    start: float
    sequence: float
    row: float
    position: float
    masking: float

    def favours_kernels(self, positions: int, rows: int, sequences: int) -> bool:
        """`rows` of the padded input's `positions` are valid."""
        position = self.position if rows == positions else self.position + self.masking
        return self.start + sequences * self.sequence + rows * self.row < positions * position


def is_half(dtype: torch.dtype) -> bool:
    """Whether PyTorch would multiply such input in bfloat16 instructions now."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
    return dtype == torch.bfloat16 and CPU_HAS_BFLOAT16


@lru_cache(1024)
def balance(
    costs: Costs, shapes: tuple[torch.Size, ...], training: bool, half: bool, stages: int = 0, partitions: int = 0
) -> Balance:
    """For layers with weights of these shapes [out, ...]."""
    weights, outputs = sum(map(math.prod, shapes)), sum(shape[0] for shape in shapes)
    inputs = sum(math.prod(shape[1:]) for shape in shapes)
    spared = 0.75 * costs.folds * math.prod(shapes[0][1:])  # of the first layer's inputs
    passes = TRAINING_PASSES if training else 1
    start = (costs.start[training] + stages * costs.stage[training]) / passes - costs.cast * half * len(shapes)
    row = costs.kernel_product * (weights - spared * shapes[0][0]) + costs.kernel_float * (inputs - spared + outputs)
    position = (costs.half_product if half else costs.product) * weights + costs.partition * partitions
    position += costs.output * outputs + costs.input * inputs
    start = 1000 * start + costs.weight * weights
    return Balance(start, costs.sequence, ROW + row, ROW + position, costs.masking * inputs)


def scorer_stages(layers: int, statistics: bool) -> int:
    """A scoring MLP of so many linear maps runs as one operation, or as one for each and their batch statistics."""
    return 3 * layers - 2 if statistics else layers if layers > 3 else 0
