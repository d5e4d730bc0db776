"""The context score on any backend. On a GPU the reference is a few small kernels already."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.backends import choose
from fastrec_kernels.context import reference
from fastrec_kernels.operation import Gradients, Operation, kernels
from fastrec_kernels.rows.checks import check_range


class Inputs(NamedTuple):
    """θ is folded into the tables: each row is D weights and a constant. `by_category` may have no rows."""

    values: Tensor
    row_index: Tensor
    buckets: Tensor
    category: Tensor
    by_bucket: Tensor
    by_category: Tensor
    backend: str


def _forward(x: Inputs) -> tuple[Tensor, ...]:
    if x.buckets.shape[1:] != x.row_index.shape or x.category.shape != x.values.shape[:1]:
        raise ValueError("there must be a bucket for each key, and a category for each distinct key")
    if x.buckets.numel():
        check_range("index", x.row_index, len(x.values))
        check_range("buckets", x.buckets, len(x.by_bucket))
        if len(x.by_category):
            check_range("categories", x.category, len(x.by_category))
    return (kernels("context", x.backend).context_score(*x[:-1]),)


def _allocate(x: Inputs) -> tuple[Tensor, ...]:
    return (x.values.new_empty(x.row_index.shape, dtype=torch.float32),)


def _backward(x: Inputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]) -> Gradients:
    found = kernels("context", x.backend).context_score_backward(*x[:-1], gradients[0])
    return dict(zip(("values", "by_bucket", "by_category"), found, strict=True))


CONTEXT_SCORE = Operation("context_score", Inputs, _forward, _allocate, _backward, outputs=1)


def context_score(
    values: Tensor,
    index: Tensor,
    buckets: Tensor,
    category: Tensor,
    weight: Tensor,
    bias: Tensor,
    by_bucket: Tensor,
    by_category: Tensor | None,
) -> Tensor:
    """`reference.context_score`, in the parameters' precision even under autocast: long sums form its gradients."""
    with torch.autocast(values.device.type, enabled=False):
        if values.device.type != "cpu" or choose(values.device, values.dtype) != "numba":
            return reference.context_score(values, index, buckets, category, weight, bias, by_bucket, by_category)
        theta = torch.cat([weight, bias[:, None]], 1)
        tables = by_bucket @ theta, theta.new_empty(0, theta.shape[1]) if by_category is None else by_category @ theta
        return CONTEXT_SCORE(values, index, buckets, category, *tables, "numba")[0]
