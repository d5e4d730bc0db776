"""Dice, the activation of DIN (Zhou et al., KDD 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastrec_kernels.target import reference
from fastrec_kernels.target.mlp import Activation, Moments


class Dice(nn.Module):
    """z * (alpha + (1 − alpha) * sigmoid(batch_norm(z))), over the last axis."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, eps=1e-8, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.alpha)

    def activation(self) -> Activation | Callable[[Moments], Activation]:
        return normalised_gate("gate", self.alpha, self.norm)

    def forward(self, z: Tensor) -> Tensor:
        activation = self.activation()
        if isinstance(activation, Activation):
            return reference.activate(z, activation).to(z.dtype)
        pairs = torch.full((), z.numel() // z.shape[-1], device=z.device)
        return reference.activate_by_batch(z, activation, pairs).to(z.dtype)


def normalised_gate(kind: str, alpha: Tensor, norm: Any) -> Activation | Callable[[Moments], Activation]:
    """A gate with the scale and shift of an `nn.BatchNorm1d`, which tracks batch statistics as it would alone."""

    def gate(mean: Tensor, variance: Tensor) -> Activation:
        scale, weight, bias = (
            (variance.float() if variance.dtype.itemsize < 4 else variance) + norm.eps,
            norm.weight,
            norm.bias,
        )
        scale = scale.rsqrt() if weight is None else scale.rsqrt() * weight
        return Activation(kind, alpha, scale, -mean * scale if bias is None else bias - mean * scale)

    def from_batch(moments: Moments) -> Activation:
        if norm.training and norm.track_running_stats:
            _track(norm, moments)
        return gate(moments.mean, moments.variance)

    return from_batch if norm.training or norm.running_mean is None else gate(norm.running_mean, norm.running_var)


def _track(norm: Any, moments: Moments) -> None:
    """Fewer than two pairs have no variance to learn from."""
    mean, variance, pairs = moments.mean.detach(), moments.variance.detach(), moments.pairs
    dtype, steps = norm.running_mean.dtype, norm.num_batches_tracked
    if isinstance(pairs, Tensor):  # a graph cannot branch on it
        usable = pairs > 1
        unbiased: Any = pairs.to(mean.dtype) / (pairs - 1).clamp(min=1)
        steps.add_(usable)
        share: Any = usable.to(dtype)
    elif pairs > 1:
        steps.add_(1)
        share, unbiased = 1.0, pairs / (pairs - 1)
    else:
        return
    share = share / steps.clamp(min=1).to(dtype) if norm.momentum is None else share * norm.momentum
    norm.running_mean.lerp_(mean.to(dtype), share)
    norm.running_var.lerp_((variance * unbiased).to(dtype), share)
