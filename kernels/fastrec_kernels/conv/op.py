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
from fastrec_kernels.rows import Rows, rows_of
from fastrec_kernels.rows.op import Layout, zero_under_mask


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
    rows, (out,) = rows_of(x), _allocate(x)
    on_huge_pages(out)
    if x.in_place and rows.masked:
        zero_under_mask(rows._replace(values=out), x.backend)
    dropout = Dropout(x.before, x.after, x.seeds)
    kernels("conv", x.backend).conv(rows, x.neighbours, x.weight, x.bias, dropout, _output_rows(x, rows, out))
    return (out,)


def _backward(x: ConvInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]) -> Gradients:
    rows, dropout = rows_of(x), Dropout(x.before, x.after, x.seeds)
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
    seeds = torch.randint(2**31, (2,), device=weight.device) if before or after else None
    in_place = spread is not None and rows.masked
    (out,) = CONV(*rows, neighbours, weight, bias, before, after, seeds, in_place, plan.dtype, plan.backend)
    return out if spread is None else out.reshape(*spread.shape, out.shape[1])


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


def _peaks_forward(x: ConvInputs) -> tuple[Tensor, ...]:
    return _max_forward(MaxInputs(_forward(x)[0], x.offsets, x.backend))


def _peaks_allocate(x: ConvInputs) -> tuple[Tensor, ...]:
    return _max_allocate(MaxInputs(_allocate(x)[0], x.offsets, x.backend))


def _peaks_backward(x: ConvInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], _: Sequence[str]) -> Gradients:
    rows = rows_of(x)
    found = kernels("conv", x.backend).peaks_backward(rows, x.neighbours, x.weight, *outputs, gradients[0])
    return dict(zip(("values", "weight", "bias"), found, strict=True))


CONV_PEAKS = Operation("conv_peaks", ConvInputs, _peaks_forward, _peaks_allocate, _peaks_backward, outputs=2, private=1)


def pays_from_peaks(size: int, batch: int) -> bool:
    """The CPU's backward pass from the peaks alone costs as much as about 8 rows a sequence, and 256 to start."""
    return size >= 8 * batch + 256


def conv_peaks(rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, plan: Plan) -> Tensor:
    """`reference.max_over_time` of `reference.conv`, on checked arguments."""
    if plan.backend == "numba" and not must_dispatch() and pays_from_peaks(rows.size, rows.batch):
        return CONV_PEAKS(*rows, neighbours, weight, bias, 0.0, 0.0, None, False, plan.dtype, plan.backend)[0]
    out = conv(rows, neighbours, weight, bias, plan)
    if plan.backend == "reference":
        return reference.max_over_time(out, rows.offsets)
    return MAX_OVER_TIME(out, rows.offsets, plan.backend)[0]
