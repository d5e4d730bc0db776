"""Target attention, whole and in its two halves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrec.nn.checks import check_positive, check_shape
from fastrec_kernels.backends import Plan, check_device, plan
from fastrec_kernels.pool.op import segment_pool
from fastrec_kernels.pool.reference import softmax_weights
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.checks import checked_ids, integers
from fastrec_kernels.rows.op import Layout, as_rows, values_of
from fastrec_kernels.target import op
from fastrec_kernels.target.mlp import KINDS, Activation, Layer, Mlp, Moments


def target_attention(
    query: Tensor,
    keys: Tensor | Rows,
    mlp: Mlp,
    mask: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    softmax: bool = True,
    need_weights: bool = False,
) -> Any:
    """The keys [B, L, D], summed with the weights that the MLP gives them for each query [B, (C,) D] -> like query.

    `bias` [B, L, (C)] is added to the scores. With `need_weights`, also the weights [B, L, (C)].
    """
    how, rows, layout, queries, mlp = _prepare(query, keys, mlp, mask, offsets)
    added = _per_key("bias", bias, layout, queries.shape[1], query)
    pooled, lse, scores = op.attend(rows, queries, mlp, added, None, 1, softmax, how.backend)
    pooled = how.hand_over(pooled, *query.shape)
    if not need_weights:
        return pooled
    weights = softmax_weights(rows.offsets, scores, lse, None)[:, :, 0] if softmax else scores
    return pooled, layout.spread(_per_query(weights, query, how))


def partitioned_attention(
    query: Tensor,
    keys: Tensor | Rows,
    partition: Tensor,
    partitions: int,
    mlp: Mlp,
    mask: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    softmax: bool = True,
    need_weights: bool = False,
) -> tuple[Tensor, ...]:
    """Target attention with each partition pooled on its own: pooled [B, (C,) P, D] and its log-sum-exp [B, (C,) P].

    `partition` [B, L, (A)] holds each key's partition on each of A axes. The log-sum-exp is at least float32, and
    -inf for an empty partition; with softmax off it is the log of the number of keys. With `need_weights`, also each
    key's weight in its partitions [B, L, (C,) (A)].
    """
    check_positive(partitions=partitions)
    how, rows, layout, queries, mlp = _prepare(query, keys, mlp, mask, offsets)
    added = _per_key("bias", bias, layout, queries.shape[1], query)
    has_axes = integers("partition", partition, query.device).dim() > len(layout.shape)
    check_shape("partition", partition, *layout.shape, *(["axes"] if has_axes else []))
    ids = layout.select(partition if has_axes else partition[..., None])
    check_positive(axes=ids.shape[1])
    ids = checked_ids("partition ids", ids, partitions, query.device, how.backend)
    pooled, lse, scores = op.attend(rows, queries, mlp, added, ids, partitions, softmax, how.backend)
    results = _per_query(pooled, query, how), lse if query.dim() == 3 else lse.squeeze(1)
    if not need_weights:
        return results
    weights = (
        softmax_weights(rows.offsets, scores, lse, ids) if softmax else scores[..., None].repeat(1, 1, ids.shape[1])
    )
    return *results, layout.spread(_per_query(weights if has_axes else weights[:, :, 0], query, how))


def target_scores(
    query: Tensor, keys: Tensor | Rows, mlp: Mlp, mask: Tensor | None = None, *, offsets: Tensor | None = None
) -> Tensor:
    """The MLP's score of each key for each query: [B, L, (C)], with zeros under the mask."""
    how, rows, layout, queries, mlp = _prepare(query, keys, mlp, mask, offsets)
    return layout.spread(_per_query(op.scores(rows, queries, mlp, how.backend), query, how))


def weighted_pooling(
    x: Tensor | Rows, scores: Tensor, mask: Tensor | None = None, *, offsets: Tensor | None = None, softmax: bool = True
) -> Tensor:
    """x [..., L, D], summed with scores [..., L, (C)], or their softmax, as weights -> [..., (C,) D]."""
    values = values_of(x)
    how = plan(values)
    rows, layout = as_rows(x, mask, offsets, values.shape[-1] if values.dim() else 1, how)
    check_positive(dim=rows.dim)
    packed = _per_key("scores", scores, layout, "C", values)
    pooled = segment_pool(rows, packed, None, 1, softmax, how.backend)[0]
    return how.hand_over(pooled, *layout.batch, *scores.shape[len(layout.shape) :], rows.dim)


def _prepare(
    query: Tensor, keys: Tensor | Rows, mlp: Mlp, mask: Tensor | None, offsets: Tensor | None
) -> tuple[Plan, Rows, Layout, Tensor, Mlp]:
    values = values_of(keys)
    how = plan(values, query=query, weight=mlp.weight, bias=mlp.bias)
    check_shape("the first weight", mlp.weight, "hidden", "4D")
    dim = mlp.weight.shape[1] // 4
    mlp = _checked_mlp(mlp, dim, values.device)
    if offsets is None and not isinstance(keys, Rows):
        check_shape("keys", keys, "B", "L", dim)
    rows, layout = as_rows(keys, mask, offsets, dim, how)
    check_shape("query", query, rows.batch, *(["C"] if query.dim() > 2 else []), dim)
    queries = query if query.dim() == 3 else query.unsqueeze(1)
    return how, rows, layout, queries.to(how.dtype) if how.backend == "reference" else queries, mlp


def _checked_mlp(mlp: Mlp, dim: int, device: torch.device) -> Mlp:
    width, layers = mlp.weight.shape[0], list(mlp.layers)
    check_positive(dim=dim, hidden=width)
    check_shape("the first weight", mlp.weight, width, 4 * dim)
    check_shape("the first bias", mlp.bias, width)
    for depth, (activation, weight, bias) in enumerate(mlp.layers):
        if isinstance(activation, Activation):
            _check_activation(activation, width, device)
        else:
            layers[depth] = Layer(_checking(activation, width, device), weight, bias)
        check_shape("a layer's weight", weight, "out", width)
        width = weight.shape[0]
        check_shape("a layer's bias", bias, width)
        check_device("a layer's weight", weight, device)
        check_device("a layer's bias", bias, device)
        check_positive(hidden=width)
    check_shape("the last bias", mlp.layers[-1].bias if layers else mlp.bias, 1)
    return Mlp(mlp.weight, mlp.bias, tuple(layers))


def _checking(from_batch: Callable[[Moments], Activation], width: int, device: torch.device) -> Any:
    def settle(moments: Moments) -> Activation:
        activation = from_batch(moments)
        _check_activation(activation, width, device)
        return activation

    return settle


def _check_activation(activation: Activation, width: int, device: torch.device) -> None:
    kind, alpha, scale, shift = activation
    if kind not in KINDS:
        raise ValueError(f"unknown activation kind {kind!r}: choose one of {', '.join(KINDS)}")
    for name, parameter in ("alpha", alpha), ("scale", scale), ("shift", shift):
        if parameter is None:
            continue
        if kind == "sigmoid" or (kind == "leaky" and name != "alpha"):
            raise ValueError(f"a {kind} activation has no {name}")
        check_device(name, parameter, device)
        if name != "alpha" or parameter.dim() != 1 or int(parameter.shape[0]) != 1:
            check_shape(name, parameter, width)


def _per_key(name: str, tensor: Tensor | None, layout: Layout, candidates: int | str, like: Tensor) -> Any:
    """A number for each position, or each position and candidate -> [N, 1 or C]."""
    if tensor is None:
        return None
    check_device(name, tensor, like.device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {tensor.dtype}")
    per_candidate = tensor.dim() > len(layout.shape)
    check_shape(name, tensor, *layout.shape, *([candidates] if per_candidate else []))
    return layout.select(tensor if per_candidate else tensor[..., None])


def _per_query(result: Tensor, query: Tensor, how: Plan) -> Tensor:
    """Drop the candidates' axis where the query has none."""
    return how.hand_over(result, *result.shape[: query.dim() - 1], *result.shape[2:])
