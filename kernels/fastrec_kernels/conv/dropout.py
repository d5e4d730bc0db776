"""The dropout that kernels draw: a hash of (seed, row, column), so that no mask is ever stored."""

from typing import NamedTuple

import torch
from torch import Tensor

ROW_STEP, COLUMN_STEP = 0x9E3779B1, 0x85EBCA77
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B  # the multipliers of Chris Wellons' lowbias32
_WORD = 2**32 - 1


class Dropout(NamedTuple):
    before: float  # the rate on the convolution's input rows
    after: float  # the rate on its output, after the ReLU
    seeds: Tensor | None  # int64 [2], below 2**31: one for each. None when both rates are 0


def threshold(rate: float) -> int:
    """An element is kept when the upper 24 bits of its hash reach this."""
    return round(rate * 2**24)


def scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def kept(seed: Tensor, rate: float, size: int, width: int) -> Tensor:
    """The definition of the mask [size, width], in unsigned 32-bit arithmetic."""
    row = _mix(seed + torch.arange(size, device=seed.device) * ROW_STEP)
    return _mix(row[:, None] + torch.arange(width, device=seed.device) * COLUMN_STEP) >> 8 >= threshold(rate)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * MIX_FIRST & _WORD
    x = (x ^ x >> 15) * MIX_SECOND & _WORD
    return x ^ x >> 16
