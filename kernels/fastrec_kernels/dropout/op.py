"""Dropout on any backend. Numba draws the mask of `conv.dropout.kept`; on a GPU PyTorch's own is already one kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.backends import choose
from fastrec_kernels.operation import Gradients, Operation, kernels


class Inputs(NamedTuple):
    values: Tensor
    seed: Tensor
    rate: float
    backend: str


def _forward(x: Inputs) -> tuple[Tensor, ...]:
    return (kernels("dropout", x.backend).dropout(x.values, int(x.seed), x.rate),)


def _allocate(x: Inputs) -> tuple[Tensor, ...]:
    return (x.values.new_empty(x.values.shape, dtype=torch.float32),)


def _backward(x: Inputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]) -> Gradients:
    return {"values": _forward(x._replace(values=gradients[0]))[0]}


DROPOUT = Operation("dropout", Inputs, _forward, _allocate, _backward, outputs=1)


def dropout(values: Tensor, rate: float) -> Tensor:
    """`torch.nn.functional.dropout` in training, for values [N, D]."""
    if rate == 0 or choose(values.device, values.dtype) != "numba":
        return torch.nn.functional.dropout(values, rate)
    return DROPOUT(values, torch.randint(2**31, ()), rate, "numba")[0].to(values.dtype)
