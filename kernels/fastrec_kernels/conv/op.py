"""TextCNN on any backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.backends import Plan
from fastrec_kernels.conv import reference
from fastrec_kernels.conv.dropout import Dropout
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.operation import Gradients, Operation, kernels, must_dispatch
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.op import Layout

_CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def neighbours(layout: Layout, keep: Tensor | None, size: int, window: int, backend: str) -> Tensor:
    """`reference.neighbours`, wide enough for every window up to `window`."""
    if backend == "reference":
        return reference.neighbours(layout.offsets, layout.valid, keep, size, window // 2)
    find = _registered_neighbours if must_dispatch() else _neighbours
    return find(layout.offsets, layout.valid, keep, size, window // 2, backend)


def _neighbours(
    offsets: Tensor, positions: Tensor | None, keep: Tensor | None, size: int, reach: int, backend: str
) -> Tensor:
    return kernels("conv", backend).neighbours(offsets, positions, keep, size, reach)


_registered_neighbours = torch.library.custom_op("fastrec::neighbours", _neighbours, mutates_args=())
_registered_neighbours.register_fake(
    lambda offsets, positions, keep, size, reach, backend: offsets.new_empty(size, 2 * reach + 1, dtype=torch.int32)
)


class ConvInputs(NamedTuple):
    values: Tensor
    row_index: Tensor | None
    offsets: Tensor
    masked: bool
    neighbours: Tensor
    weight: Tensor
    bias: Tensor
    before: float
    after: float
    seeds: Tensor | None
    in_place: bool  # each output row goes where its input row lies in `values`, with zeros under the mask
    dtype: torch.dtype
    backend: str


def _output_rows(x: ConvInputs, rows: Rows, out: Tensor) -> Rows:
    return rows._replace(values=out) if x.in_place else Rows(out, None, rows.offsets)


def _allocate(x: ConvInputs) -> tuple[Tensor, ...]:
    size = x.values.shape[0] if x.in_place else Rows(*x[:4]).size
    return (x.values.new_empty(size, x.weight.shape[0], dtype=x.dtype),)


def _forward(x: ConvInputs) -> tuple[Tensor, ...]:
    rows, (out,) = Rows(*x[:4]).lean(), _allocate(x)
    on_huge_pages(out)
    if x.in_place and rows.masked:
        out.zero_()
    dropout = Dropout(x.before, x.after, x.seeds)
    kernels("conv", x.backend).conv(rows, x.neighbours, x.weight, x.bias, dropout, _output_rows(x, rows, out))
    return (out,)


def _backward(x: ConvInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]) -> Gradients:
    rows, dropout = Rows(*x[:4]).lean(), Dropout(x.before, x.after, x.seeds)
    out = _output_rows(x, rows, outputs[0])
    found = kernels("conv", x.backend).conv_backward(
        rows, x.neighbours, x.weight, dropout, out, gradients[0], "values" in wanted, "weight" in wanted
    )
    return dict(zip(("values", "weight", "bias"), found, strict=True))


CONV = Operation("conv", ConvInputs, _forward, _allocate, _backward, outputs=1)


def conv(
    rows: Rows,
    neighbours: Tensor,
    weight: Tensor,
    bias: Tensor,
    plan: Plan,
    *,
    before: float = 0.0,
    after: float = 0.0,
    spread: Layout | None = None,
) -> Tensor:
    """`reference.conv`, on checked arguments. With `spread`, the output has that layout's positions."""
    if plan.backend == "reference":
        out = reference.conv(rows, neighbours, weight, bias, before, after)
        return out if spread is None else spread.spread(out)
    if spread is not None and not (before or after) and _library_is_faster(rows, spread, weight, plan):
        return _library_conv(rows.values.to(plan.result), spread.shape, weight, bias)
    seeds = torch.randint(2**31, (2,), device=weight.device) if before or after else None
    in_place = spread is not None and rows.masked
    (out,) = CONV(*rows, neighbours, weight, bias, before, after, seeds, in_place, plan.dtype, plan.backend)
    return out if spread is None else out.reshape(*spread.shape, out.shape[1])


def _library_is_faster(rows: Rows, layout: Layout, weight: Tensor, plan: Plan) -> bool:
    """With no padding to skip, a CPU's bfloat16 instructions beat the float32 kernels, except on small jobs."""
    if not (plan.backend == "numba" and plan.result == torch.bfloat16 and _CPU_HAS_BFLOAT16) or len(layout.shape) < 2:
        return False
    full = rows.index is None if must_dispatch() else rows.lean().index is None
    return full and rows.size >= 128 and (weight.numel() >= 2**16 or not torch.is_grad_enabled())


def _library_conv(x: Tensor, shape: tuple[int, ...], weight: Tensor, bias: Tensor) -> Tensor:
    """Full sequences as channels-last images of height 1, which oneDNN reads and writes without transposing them."""
    filters, dim, window = weight.shape
    images = x.reshape(-1, 1, shape[-1], dim).permute(0, 3, 1, 2)
    out = torch.conv2d(images, weight.to(x.dtype)[:, :, None], bias.to(x.dtype), padding=(0, window // 2))
    return out[:, :, 0, 1 - window % 2 :].mT.relu().contiguous().reshape(*shape, filters)


class MaxInputs(NamedTuple):
    x: Tensor
    offsets: Tensor
    backend: str


def _max_forward(x: MaxInputs) -> tuple[Tensor, ...]:
    return kernels("conv", x.backend).max_over_time(x.x, x.offsets)


def _max_allocate(x: MaxInputs) -> tuple[Tensor, ...]:
    shape = (x.offsets.shape[0] - 1, x.x.shape[1])
    return x.x.new_empty(shape), x.x.new_empty(shape, dtype=torch.int64)


def _max_backward(x: MaxInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], _: Sequence[str]) -> Gradients:
    d_x, first = torch.zeros_like(x.x), outputs[1]
    if x.x.shape[0] == 0:
        return {"x": d_x}
    return {"x": d_x.scatter_add_(0, first.clamp(min=0), gradients[0].masked_fill(first < 0, 0))}


MAX_OVER_TIME = Operation("max_over_time", MaxInputs, _max_forward, _max_allocate, _max_backward, outputs=2, private=1)


def max_over_time(x: Tensor, offsets: Tensor, backend: str) -> Tensor:
    return reference.max_over_time(x, offsets) if backend == "reference" else MAX_OVER_TIME(x, offsets, backend)[0]
