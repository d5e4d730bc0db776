"""Additive attention pooling on any backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.additive import reference
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.operation import Gradients, Operation, kernels
from fastrec_kernels.rows import Rows, rows_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient


class Inputs(NamedTuple):
    values: Tensor
    row_index: Tensor | None
    offsets: Tensor
    masked: bool
    weight: Tensor
    bias: Tensor
    query: Tensor
    keep: Tensor | None
    training: bool  # store the hidden layer for the backward pass
    backend: str


def _new_hidden(x: Inputs, rows: Rows) -> Tensor:
    # Whole 64-byte lines for every row, in any precision.
    width = -(-x.weight.shape[0] // 16) * 16
    return x.values.new_empty(rows.size if x.training else 0, width)


def _forward(x: Inputs) -> tuple[Tensor, ...]:
    rows = rows_of(x)
    hidden = on_huge_pages(_new_hidden(x, rows))
    forward = kernels("additive", x.backend).additive_pool
    return *forward(rows, x.weight, x.bias, x.query, x.keep, hidden if x.training else None), hidden


def _allocate(x: Inputs) -> tuple[Tensor, ...]:
    rows = Rows(*x[:4])
    shapes = (rows.batch, rows.dim), (rows.batch,), (rows.size,)
    return *(x.values.new_empty(shape, dtype=torch.float32) for shape in shapes), _new_hidden(x, rows)


def _backward(x: Inputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]) -> Gradients:
    rows = rows_of(x)
    d_pooled, d_lse, d_scores = gradients
    d_pooled = torch.zeros_like(outputs[0]) if d_pooled is None else d_pooled
    d_rows = new_gradient(rows, x.backend) if "values" in wanted else None
    d_weight, d_bias, d_query = kernels("additive", x.backend).additive_pool_backward(
        rows, x.weight, x.query, *outputs, d_pooled, d_lse, d_scores, d_rows
    )
    found = {"weight": d_weight, "bias": d_bias, "query": d_query}
    return found if d_rows is None else found | {"values": collect_gradient(rows, d_rows, x.backend)}


ADDITIVE_POOL = Operation("additive_pool", Inputs, _forward, _allocate, _backward, outputs=4, private=1)


def additive_pool(
    rows: Rows, weight: Tensor, bias: Tensor, query: Tensor, keep: Tensor | None, backend: str
) -> tuple[Tensor, ...]:
    """`reference.additive_pool`, on checked arguments."""
    if backend == "reference":
        return reference.additive_pool(rows, weight, bias, query, keep)
    learns = rows.values.requires_grad or weight.requires_grad or bias.requires_grad or query.requires_grad
    return ADDITIVE_POOL(*rows, weight, bias, query, keep, learns and torch.is_grad_enabled(), backend)[:3]
