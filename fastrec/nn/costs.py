"""Estimates whether the kernels or plain PyTorch end a job sooner.

The CPU's figures are nanoseconds of a forward pass on one AMD Zen 5 core, fitted to bench/sweep.py's small cases;
the changes for narrower vectors, to the same on Zen 3. Only their ratios matter, and near a tie either answer will do.
To check one, time a case of the sweep as it is and under FASTREC_BACKEND=numba, which always takes the kernels. If
they lose a small job that they got, raise `start`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
CPU_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
NARROW_PRODUCT = 0.013  # PyTorch's multiply-add without AVX-512, where it is as fast as the kernels'
HALF_MARGIN = 0.85  # bfloat16 products vary more with the shape, so the kernels must be ahead by this much
TRAINING_PASSES = 3
THREADED_START = 1.4  # with several threads the work on either route shrinks, and the start does not
ROW = 15  # on either route, whatever the width
# Padded PyTorch trains through so many of its layers' inputs and outputs in about a millisecond, on an H200 in
# bfloat16. Launching the kernels takes at least that long.
GPU_FLOATS = 10**8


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
    folds: bool = False  # whether the kernels fold the query into the first layer
    narrow_start: float = 1  # multiplies `start` and `stage` without AVX-512


# fmt: off
#                                                     kernel:       PyTorch:
#                    start       stage     weight seq product float prod.  half    out   in    mask   cast
POOLING      = Costs((39,  260), (0,  0),   0.2,  25, 0.011,  0.24, 0.019, 0.0066, 1.6,  0.61, 0.13,  86)
CNN          = Costs((17,  60),  (21, 100), 0.02, 50, 0.012,  0.25, 0.02,  0.005,  0.53, 0.25, 0.32,  6.2)
PEAKS        = Costs((21,  64),  (10, 150), 0.02, 43, 0.012,  0.25, 0.017, 0.0086, 1.3,  0.25, 0.26,  9.6)
ENCODER      = Costs((90,  130), (0,  0),   0.1,  50, 0.0076, 0.27, 0.019, 0.0077, 1.8,  0.4,  0.11,  21)
TARGET       = Costs((82,  260), (26, 150), 0.3,  49, 0.013,  0.33, 0.021, 0.0049, 0.49, 0.62, 0.11,  27, 17, True)
# Against the code of the libraries that `accelerate` knows:
HOST_POOLING = Costs((51,  300), (0,  0),   0.12, 62, 0.012,  0.24, 0.021, 0.0081, 1.9,  0.37, 0.089, 14, 0, False, 1.5)
HOST_ENCODER = Costs((110, 500), (0,  0),   0.12, 50, 0.0057, 0.25, 0.021, 0.007,  4.2,  1.4,  0.1,   20, 0, False, 1.5)
HOST_TARGET  = Costs((77,  370), (25, 110), 0.37, 31, 0.013,  0.61, 0.021, 0.0047, 0.8,  0.92, 0.091, 26, 0, True,  1.5)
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
        start = self.start * THREADED_START if torch.get_num_threads() > 1 else self.start
        return start + sequences * self.sequence + rows * self.row < positions * position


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
    passes = TRAINING_PASSES if training else 1
    product, factor = (costs.product, 1.0) if CPU_HAS_AVX512 else (NARROW_PRODUCT, costs.narrow_start)
    start = factor * (costs.start[training] + stages * costs.stage[training]) / passes - costs.cast * half * len(shapes)
    row = costs.kernel_product * weights + costs.kernel_float * (inputs + outputs)
    # Of a folded layer's four quarters, a row pays for one and a query for two.
    quarter = costs.folds * math.prod(shapes[0][1:]) / 4 * (costs.kernel_product * shapes[0][0] + costs.kernel_float)
    position = (costs.half_product if half else product) * weights + costs.partition * partitions
    position += costs.output * outputs + costs.input * inputs
    position *= HALF_MARGIN if half else 1
    return Balance(
        start=1000 * start + costs.weight * weights,
        sequence=costs.sequence + 2 * quarter,
        row=ROW + row - 3 * quarter,
        position=ROW + position,
        masking=costs.masking * inputs,
    )


def fills_a_gpu(shapes: tuple[torch.Size, ...], positions: int) -> bool:
    """Whether a job's time on a GPU is its work, which the kernels cut, and not its launches, which they do not."""
    return positions * sum(shape[0] + math.prod(shape[1:]) for shape in shapes) >= GPU_FLOATS


def scorer_stages(layers: int, statistics: bool) -> int:
    """A scoring MLP of so many linear maps runs as one operation, or as one for each and their batch statistics."""
    return 3 * layers - 2 if statistics else layers if layers > 3 else 0
