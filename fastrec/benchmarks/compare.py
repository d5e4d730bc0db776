"""Compares contenders' outputs, so that no wrong answer is timed unnoticed. The kernels' own tests are far stricter."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastrec.benchmarks.case import Outputs, Setup

# Some gradients are zero but for rounding, such as that of a bias under a softmax. So each is judged against its own
# norm plus this share of the largest gradient's.
GRADIENT_FLOOR = 0.05


class Tolerance(NamedTuple):
    """By relative norm. Gradients get more, since rounding moves a few values across the kink of a ReLU."""

    output: float
    gradient: float


def tolerance(setup: Setup) -> Tolerance:
    if setup.dtype == torch.bfloat16:
        return Tolerance(3e-2, 0.15)
    if setup.dtype == torch.float16 or setup.device.type != "cpu":  # cuDNN convolves fp32 as TF32
        return Tolerance(5e-3, 5e-2)
    return Tolerance(2e-4, 1e-2)


def compare(actual: Outputs, expected: Outputs, allowed: Tolerance) -> tuple[float | None, str | None]:
    """The largest relative difference, and what is wrong, if anything. Integers must be equal."""
    if actual.keys() != expected.keys():
        return None, f"only one side has {', '.join(sorted(actual.keys() ^ expected.keys()))}"
    norms = {name: _norm(tensor) for name, tensor in expected.items()}
    floor = GRADIENT_FLOOR * max((norm for name, norm in norms.items() if name.startswith("d_")), default=0)
    largest, problems = 0.0, []
    for name, wanted in expected.items():
        found, is_gradient = actual[name], name.startswith("d_")
        if found.shape != wanted.shape:
            problems.append(f"{name} has shape {list(found.shape)}, not {list(wanted.shape)}")
        elif not wanted.is_floating_point():
            if not torch.equal(found, wanted):
                problems.append(f"{name} differs")
        else:
            difference = _norm(found.float() - wanted.float()) / max(norms[name] + is_gradient * floor, 1e-30)
            if not difference <= (allowed.gradient if is_gradient else allowed.output):
                problems.append(f"{name} differs by {difference:.2g}")
            largest = max(largest, difference) if math.isfinite(difference) else largest
    return largest, ", ".join(problems) or None


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.float()).item()
