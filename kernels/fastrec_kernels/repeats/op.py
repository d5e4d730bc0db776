"""Runs in float32 on the CPU, outside compiled graphs: their sizes depend on the data."""

from typing import Any

import torch
from torch import Tensor

from fastrec_kernels.operation import kernels
from fastrec_kernels.repeats.reference import Collapsed
from fastrec_kernels.rows import Rows


class _Collapse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, runs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ctx.runs, ctx.length = runs, x.shape[1]
        values, copies, repeated = kernels("repeats", "numba").collapse(x.detach(), mask, runs)
        ctx.mark_non_differentiable(copies)
        return values, copies, repeated

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_values: Tensor, _: Tensor, d_repeated: Tensor) -> tuple[Tensor | None, ...]:
        d_x = kernels("repeats", "numba").expand(d_values.contiguous(), d_repeated.contiguous(), ctx.runs, ctx.length)
        return d_x, None, None


def collapse_runs(x: Tensor, mask: Tensor | None, least: float) -> Collapsed | None:
    """`reference.collapse_runs` of contiguous x, unless fewer than `least` rows would go."""
    mask = None if mask is None else mask.contiguous()
    _, counts, offsets = runs = kernels("repeats", "numba").find(x.detach(), mask)
    if x.shape[0] * x.shape[1] - int(offsets[-1]) < least:
        return None
    values, copies, repeated = _Collapse.apply(x, mask, runs)
    return Collapsed(Rows(values, None, offsets), copies, repeated, (counts - 1).float())
