"""Finds the jobs on the CPU that plain PyTorch does faster than the kernels, and hands them to `dense`.

Each function returns None to leave a call to the kernels. That includes every call with a mistake in it, so mistakes
are named in one place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.nn import costs, dense
from fastrec.nn.dice import Dice
from fastrec.nn.scorer import alternates
from fastrec_kernels.backends import is_automatic
from fastrec_kernels.rows.checks import check_range

_ACTIVATIONS = nn.ReLU, nn.PReLU, nn.Sigmoid, nn.SiLU, Dice


def attention_pooling(layer: Any, x: Any, mask: Any) -> Tensor | None:
    if not _is_open(x, mask):
        return None
    proj = layer.proj
    weight = proj.weight
    if not _fits(x, weight, weight.shape[1]):
        return None
    positions, rows = _count(x, mask)
    if _balance(costs.POOLING, [weight], x).favours_kernels(positions, rows, x.shape[0]):
        return None
    return dense.attention_pooling(x, None if rows == positions else mask.bool(), weight, proj.bias, layer.query)


def text_cnn(convs: Sequence[Any], pool: str | None, x: Any, mask: Any) -> Tensor | None:
    if not (_is_open(x, mask) and convs and pool in (None, "max")):
        return None
    weights = [conv.weight for conv in convs]
    if not all(_fits(x, weight, weight.shape[1]) for weight in weights):
        return None
    positions, rows = _count(x, mask)
    kind = costs.PEAKS if pool else costs.CNN
    if _balance(kind, weights, x, len(weights)).favours_kernels(positions, rows, x.shape[0]):
        return None
    return dense.text_cnn(x, None if rows == positions else mask.bool(), convs, pool)


def text_encoder(layer: Any, tokens: Any) -> Tensor | None:
    dropout = layer.dropout if layer.training else 0.0
    if not (_is_open(tokens, None, 2) and tokens.dtype in (torch.int64, torch.int32) and 0 <= dropout <= 1):
        return None
    (conv, *_), pool, embedding = layer.cnn.convs, layer.pool, layer.embedding.weight
    weight = conv.weight
    if not (embedding.is_cpu and _fits(embedding, weight, weight.shape[1])):
        return None
    positions, rows = _count(tokens, tokens)
    if _balance(costs.ENCODER, [weight, pool.proj.weight], embedding).favours_kernels(positions, rows, tokens.shape[0]):
        return None
    check_range("token ids", tokens, embedding.shape[0])
    return dense.text_encoder(tokens, None if rows == positions else tokens.bool(), embedding, conv, pool, dropout)


def target_attention(layer: Any, query: Any, keys: Any, mask: Any) -> Tensor | None:
    found = _dense_scorer(layer, query, keys, mask, 0)
    return found and dense.target_attention(query, keys, *found, layer.softmax)


def partitioned_attention(layer: Any, query: Any, keys: Any, partition: Any, mask: Any) -> tuple[Tensor, ...] | None:
    found = _dense_scorer(layer, query, keys, mask, layer.partitions)
    if found is None or not (isinstance(partition, Tensor) and partition.is_cpu and partition.dtype == torch.int64):
        return None
    (batch, length, _), (mask, mlp) = keys.shape, found
    if partition.shape not in ((batch, length), (batch, length, 1)):
        return None
    member = partition.reshape(batch, 1, 1, length) == torch.arange(layer.partitions, device="cpu").unsqueeze(1)
    if mask is not None:
        member &= mask.view(batch, 1, 1, length)
    if member.count_nonzero().item() != _count(keys, mask)[1]:
        return None  # an id is out of range
    return dense.partitioned_attention(query, keys, member, mask, mlp, layer.softmax)


def _dense_scorer(layer: Any, query: Any, keys: Any, mask: Any, partitions: int) -> Any:
    """The mask as `dense` takes it and the scorer's modules, or None."""
    if not (_is_open(keys, mask) and isinstance(query, Tensor) and query.dim() in (2, 3) and query.numel()):
        return None
    mlp, (batch, _, dim) = list(layer.mlp), keys.shape
    if not alternates(mlp):
        return None
    weights, (positions, rows) = [linear.weight for linear in mlp[::2]], _count(keys, mask)
    candidates, statistics = query.numel() // (batch * dim), dense.uses_batch_statistics(mlp)
    balance = _balance(costs.TARGET, weights, keys, costs.scorer_stages(len(weights), statistics), partitions)
    if balance.favours_kernels(positions * candidates, rows * candidates, batch * candidates):
        return None
    if not (_fits(keys, weights[0], weights[0].shape[1] / 4) and _fits(query, weights[0], dim)):
        return None
    if not (query.is_cpu and query.shape[0] == batch and weights[-1].shape[0] == 1):
        return None
    if statistics and rows * candidates < 2:
        return None  # which nn.BatchNorm1d refuses
    if not all(type(module) in _ACTIVATIONS for module in mlp[1::2]):
        return None
    return None if rows == positions else mask.bool(), mlp


def _is_open(x: Any, mask: Any, axes: int = 3) -> bool:
    """Whether this is padded input on the CPU, and the choice of its route is ours."""
    if not (isinstance(x, Tensor) and x.is_cpu and is_automatic() and x.dim() == axes and x.numel() > 0):
        return False
    return mask is None or (isinstance(mask, Tensor) and mask.is_cpu and mask.shape == x.shape[:2])


def _fits(x: Tensor, weight: Tensor, dim: float) -> bool:
    if x.shape[-1] != dim or not weight.is_cpu:
        return False
    if not torch.is_autocast_enabled("cpu"):
        return x.dtype == weight.dtype and (x.dtype == torch.float32 or costs.is_half(x.dtype))
    mixed = torch.float32, torch.bfloat16
    return costs.is_half(x.dtype) and x.dtype in mixed and weight.dtype in mixed


def _count(x: Tensor, mask: Any) -> tuple[int, int]:
    """The positions of a padded input, and the valid ones."""
    positions = x.shape[0] * x.shape[1]
    return positions, positions if mask is None else int(mask.count_nonzero())


def _balance(
    kind: costs.Costs, weights: list[Tensor], x: Tensor, stages: int = 0, partitions: int = 0
) -> costs.Balance:
    shapes = tuple([weight.shape for weight in weights])
    return costs.balance(kind, shapes, torch.is_grad_enabled(), costs.is_half(x.dtype), stages, partitions)
