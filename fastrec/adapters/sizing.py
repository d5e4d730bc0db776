"""Finds the jobs that a host's own code ends sooner than the kernels would."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrec.nn import costs, routes


class Sizes(NamedTuple):
    shapes: tuple[torch.Size, ...]  # of the layer's weights
    normalises: bool  # in training it takes batch statistics, in which the padding counts


def sizes_of(layer: nn.Module) -> Sizes:
    parts: list[Any] = list(layer.modules())
    shapes = tuple(part.weight.shape for part in parts if type(part) in (nn.Linear, nn.Conv2d))
    return Sizes(shapes, any(isinstance(part, nn.BatchNorm1d) for part in parts))


def is_faster_in_host(kind: costs.Costs, sizes: Sizes, training: bool, arguments: list[Any]) -> bool:
    """The sequences are the largest argument [B, L, D], or else the only one: tokens [B, L]."""
    if not (routes.is_automatic() and sizes.shapes):  # through `routes`, so that one switch turns every route off
        return False
    x, positions, padding = None, 0, None
    for each in arguments:
        if not isinstance(each, Tensor):
            continue
        if each.dim() == 3 or (each.dim() == 2 and len(arguments) == 1):
            if each.shape[0] * each.shape[1] > positions:
                x, positions = each, each.shape[0] * each.shape[1]
        elif x is not None and (each.shape == x.shape[:2] or not each.is_floating_point()):
            padding = each
    if x is None:
        return False
    if not x.is_cpu:
        return not costs.fills_a_gpu(sizes.shapes, positions)
    statistics = training and sizes.normalises
    stages = costs.scorer_stages(len(sizes.shapes), statistics) if kind.folds else 0
    balance = costs.balance(kind, sizes.shapes, torch.is_grad_enabled(), costs.is_half(x.dtype), stages)
    if not balance.favours_kernels(positions, positions if padding is None or statistics else 0, x.shape[0]):
        return True
    if padding is None or balance.favours_kernels(positions, positions, x.shape[0]):
        return False
    rows = padding.count_nonzero() if padding.shape == x.shape[:2] else padding.sum()  # a mask, or lengths
    return not balance.favours_kernels(positions, int(rows), x.shape[0])
