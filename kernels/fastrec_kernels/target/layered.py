"""Scores one layer at a time, for batch statistics and for MLPs too deep or wide to stay in registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.operation import Gradients, Operation, kernels, must_dispatch
from fastrec_kernels.rows import Rows, rows_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient
from fastrec_kernels.target.mlp import Activation, Dense, Drift, First, Mlp, Moments


def _with_moments(z: Tensor, moments: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
    """A layer's outputs: z, and its columns' mean and variance, which are empty unless asked for."""
    return z, *(moments or [z.new_empty(0, dtype=torch.float32) for _ in range(2)])


def _allocate(like: Tensor, pairs: int, width: int, statistics: bool) -> tuple[Tensor, ...]:
    moments = (like.new_empty(width if statistics else 0, dtype=torch.float32) for _ in range(2))
    return like.new_empty(pairs, width), *moments


def _output_gradient(
    outputs: Sequence[Tensor], gradients: Sequence[Any], statistics: bool
) -> tuple[Tensor, Drift | None]:
    z, mean, _ = outputs
    if gradients[0] is not None and not statistics:
        return gradients[0], None
    d_z, d_mean, d_variance = (
        torch.zeros_like(out) if gradient is None else gradient
        for out, gradient in zip(outputs, gradients, strict=True)
    )
    if not statistics:
        return d_z, None
    pairs = max(z.shape[0], 1)
    slope = d_variance * (2 / pairs)
    return d_z, Drift(z, torch.addcmul(d_mean / pairs, slope, mean, value=-1), slope)


class FoldedInputs(NamedTuple):
    values: Tensor
    row_index: Tensor | None
    offsets: Tensor
    masked: bool
    query: Tensor
    weight: Tensor
    bias: Tensor
    statistics: bool
    relays: bool  # see `scores`
    backend: str


def _folded_forward(x: FoldedInputs) -> tuple[Tensor, ...]:
    rows, first = rows_of(x), First(x.query, x.weight, x.bias)
    results = _with_moments(*kernels("target", x.backend).folded_linear(rows, first, x.statistics))
    return *results, x.values.detach() if x.relays else x.values.new_empty(0)


def _folded_allocate(x: FoldedInputs) -> tuple[Tensor, ...]:
    pairs = Rows(*x[:4]).size * x.query.shape[1]
    return *_allocate(x.values, pairs, x.weight.shape[0], x.statistics), x.values.new_empty(0)


def _folded_backward(
    x: FoldedInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str]
) -> Gradients:
    rows, first = rows_of(x), First(x.query, x.weight, x.bias)
    d_z, drift = _output_gradient(outputs[:3], gradients[:3], x.statistics)
    backward = kernels("target", x.backend).folded_linear_backward
    if x.relays and gradients[3] is not None:
        # Only pooling's backward pass has seen this tensor, so it is ours to add to, and to return under a new name.
        d_rows: Rows | None = Rows(gradients[3].detach(), *rows[1:])
        d_first = backward(rows, first, d_z, drift, d_rows, adds=True)
    else:
        d_rows = new_gradient(rows, x.backend) if "values" in wanted else None
        d_first = backward(rows, first, d_z, drift, d_rows)
    found = d_first._asdict()
    return found if d_rows is None else found | {"values": collect_gradient(rows, d_rows, x.backend)}


FOLDED_LINEAR = Operation("folded_linear", FoldedInputs, _folded_forward, _folded_allocate, _folded_backward, outputs=4)


class ActInputs(NamedTuple):
    z: Tensor
    kind: str
    alpha: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    weight: Tensor
    bias: Tensor
    statistics: bool
    backend: str

    @property
    def layer(self) -> Dense:
        return Dense(Activation(self.kind, self.alpha, self.scale, self.shift), self.weight, self.bias)


def _act_forward(x: ActInputs) -> tuple[Tensor, ...]:
    return _with_moments(*kernels("target", x.backend).act_linear(x.z, x.layer, x.statistics))


def _act_allocate(x: ActInputs) -> tuple[Tensor, ...]:
    return _allocate(x.z, x.z.shape[0], x.weight.shape[0], x.statistics)


def _act_backward(x: ActInputs, outputs: Sequence[Tensor], gradients: Sequence[Any], _: Sequence[str]) -> Gradients:
    d_out, drift = _output_gradient(outputs, gradients, x.statistics)
    d_z, d_layer = kernels("target", x.backend).act_linear_backward(x.z, x.layer, d_out, drift)
    return {"z": d_z} | d_layer.by_name(x.layer)


ACT_LINEAR = Operation("act_linear", ActInputs, _act_forward, _act_allocate, _act_backward, outputs=3)


def scores(rows: Rows, query: Tensor, mlp: Mlp, backend: str) -> tuple[Tensor, Rows]:
    """`reference.scores`, on checked arguments, and the rows for `segment_pool` alone to pool.

    In an eager call these may be relayed through the first layer. Its backward pass then adds to the gradient that
    pooling gave them, where autograd would make a second one and sum the two.
    """
    eager = not must_dispatch()
    relays = eager and rows.values.requires_grad and (rows.index is None or rows.masked)
    statistics = [not isinstance(layer.activation, Activation) for layer in mlp.layers] + [False]
    z, mean, variance, relayed = FOLDED_LINEAR(*rows, query, mlp.weight, mlp.bias, statistics[0], relays, backend)
    for depth, (activation, weight, bias) in enumerate(mlp.layers):
        if not isinstance(activation, Activation):
            pairs = (rows.size if eager else rows.offsets[-1]) * query.shape[1]
            activation = activation(Moments(mean, variance, pairs))
        z, mean, variance = ACT_LINEAR(z, *activation, weight, bias, statistics[depth + 1], backend)
    scores = z if eager and query.shape[1] == 1 else z.reshape(rows.size, query.shape[1])
    return scores, Rows(relayed, *rows[1:]) if relays else rows
