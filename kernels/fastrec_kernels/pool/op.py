"""Segment pooling on any backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.operation import Gradients, Operation, kernels
from fastrec_kernels.pool import reference
from fastrec_kernels.rows import Rows, rows_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient


class PoolInputs(NamedTuple):
    values: Tensor
    row_index: Tensor | None
    offsets: Tensor
    masked: bool
    scores: Tensor
    partition: Tensor | None
    partitions: int
    softmax: bool
    backend: str


def allocate_pooled(rows: Rows, candidates: int, partitions: int) -> tuple[Tensor, Tensor]:
    shape = (rows.batch, candidates, partitions)
    empty = rows.values.new_empty
    return empty(*shape, rows.dim, dtype=torch.float32), empty(shape, dtype=torch.float32)


def pool_backward(
    x: PoolInputs, rows: Rows, pooled: Tensor, lse: Tensor, d_pooled: Tensor | None, d_lse: Tensor | None, d_rows: Rows
) -> Tensor:
    """Fill `d_rows`, and return the gradient of the scores."""
    d_pooled = torch.zeros_like(pooled) if d_pooled is None else d_pooled
    return kernels("pool", x.backend).segment_pool_backward(
        rows, x.scores, x.partition, x.softmax, pooled, lse, d_pooled, d_lse, d_rows
    )


def _forward(x: PoolInputs) -> tuple[Tensor, ...]:
    return kernels("pool", x.backend).segment_pool(rows_of(x), x.scores, x.partition, x.partitions, x.softmax)


def _allocate(x: PoolInputs) -> tuple[Tensor, ...]:
    return allocate_pooled(Rows(*x[:4]), x.scores.shape[1], x.partitions)


def _backward(x: PoolInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]) -> Gradients:
    rows = rows_of(x)
    d_rows = new_gradient(rows, x.backend)
    d_scores = pool_backward(x, rows, outputs[0], outputs[1], gradients[0], gradients[1], d_rows)
    return {"scores": d_scores} | ({"values": collect_gradient(rows, d_rows, x.backend)} if "values" in wanted else {})


SEGMENT_POOL = Operation("segment_pool", PoolInputs, _forward, _allocate, _backward, outputs=2)


def segment_pool(
    rows: Rows, scores: Tensor, partition: Tensor | None, partitions: int, softmax: bool, backend: str
) -> tuple[Tensor, ...]:
    """`reference.segment_pool`, on checked arguments."""
    if backend == "reference":
        return reference.segment_pool(rows, scores, partition, partitions, softmax)
    return SEGMENT_POOL(*rows, scores.float(), partition, partitions, softmax, backend)
