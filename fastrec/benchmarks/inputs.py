"""Seeded inputs with the statistics of real ones, drawn on the device."""

import torch
from torch import Tensor

from fastrec.benchmarks.case import Setup

REAL_FILL, FULL = 0.35, 1.0
REAL_SKEW = 0.8  # the standard deviation of the lengths' logarithm


def draw_mask(setup: Setup, batch: int, length: int, fill: float, skew: float) -> Tensor:
    """Right padding, with log-normal lengths between 1 and `length` that are scaled to reach `fill` on average."""
    draws = torch.randn(batch, dtype=torch.float64).mul(skew).exp()
    low, high = 0.0, length / draws.min().item()
    for _ in range(60):
        middle = (low + high) / 2
        too_short = (draws * middle).round().clamp(1, length).mean() < fill * length
        low, high = (middle, high) if too_short else (low, middle)
    lengths = (draws * high).round().clamp(1, length).long().to(setup.device)
    return torch.arange(length, device=setup.device) < lengths[:, None]


def draw_tokens(mask: Tensor, words: int) -> Tensor:
    """Ids from 1 to `words` − 1 by Zipf's law with exponent 1, in no order of frequency, and 0 under the mask."""
    cumulative = torch.arange(1, words, dtype=torch.float64).reciprocal().cumsum(0)
    bounds = (cumulative[:-1] / cumulative[-1]).float().to(mask.device)
    ranks = torch.bucketize(torch.rand(mask.shape, device=mask.device), bounds)
    return (torch.randperm(words - 1, device=mask.device)[ranks] + 1) * mask
