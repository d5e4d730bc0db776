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
        activation, flat = self.activation(), z.reshape(-1, z.shape[-1])
        if not isinstance(activation, Activation):
            activation = activation(reference.moments(flat, torch.full((), flat.shape[0], device=z.device)))
        return reference.activate(z, activation).to(z.dtype)


def normalised_gate(kind: str, alpha: Tensor, norm: Any) -> Activation | Callable[[Moments], Activation]:
    """A gate with the scale and shift of an `nn.BatchNorm1d`, which tracks batch statistics as it would alone."""

    def gate(mean: Tensor, variance: Tensor) -> Activation:
        dtype = torch.promote_types(variance.dtype, torch.float32)
        scale = (variance.to(dtype) + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        return Activation(kind, alpha, scale, -mean * scale if norm.bias is None else norm.bias - mean * scale)

    def from_batch(moments: Moments) -> Activation:
        if norm.training and norm.track_running_stats:
            _track(norm, moments)
        return gate(moments.mean, moments.variance)

    return from_batch if norm.training or norm.running_mean is None else gate(norm.running_mean, norm.running_var)


def _track(norm: Any, moments: Moments) -> None:
    mean, variance, pairs = moments.mean.detach(), moments.variance.detach(), moments.pairs
    usable = pairs > 1  # fewer have no variance to learn from
    norm.num_batches_tracked.add_(usable)
    count, usable = pairs.to(mean.dtype), usable.to(mean.dtype)
    step = usable / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else usable * norm.momentum
    norm.running_mean.add_(step * (mean - norm.running_mean))
    norm.running_var.add_(step * (variance * count / (count - 1).clamp(min=1) - norm.running_var))
