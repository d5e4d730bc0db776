"""Finds the jobs on the CPU that plain PyTorch does faster than the kernels, and hands them to `dense`.

Each function returns None to leave a call to the kernels. That includes every call with a mistake in it, so mistakes
are named in one place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrec.nn import costs, dense
from fastrec.nn.scorer import alternates, is_activation
from fastrec_kernels.backends import is_automatic, without_autocast
from fastrec_kernels.rows.checks import check_range


def attention_pooling(layer: Any, x: Any, mask: Any) -> Tensor | None:
    if not _is_open(x, mask):
        return None
    proj = layer.proj
    weight = proj.weight
    valid = _if_dense_wins(_balance(costs.POOLING, [weight], x), x, mask)
    if not (valid and _fits(x, weight, weight.shape[1])):
        return None
    return _run(dense.attention_pooling, x, valid, weight, proj.bias, layer.query)


def text_cnn(convs: Sequence[Any], pool: str | None, x: Any, mask: Any) -> Tensor | None:
    if not (_is_open(x, mask) and convs and pool in (None, "max")):
        return None
    weights = [conv.weight for conv in convs]
    valid = _if_dense_wins(_balance(costs.PEAKS if pool else costs.CNN, weights, x, len(weights)), x, mask)
    if not (valid and all(_fits(x, weight, weight.shape[1]) for weight in weights)):
        return None
    return _run(dense.text_cnn, x, valid, convs, pool)


def text_encoder(layer: Any, tokens: Any) -> Tensor | None:
    dropout = layer.dropout if layer.training else 0.0
    if not (_is_open(tokens, None, 2) and tokens.dtype in (torch.int64, torch.int32) and 0 <= dropout <= 1):
        return None
    (conv, *_), pool, embedding = layer.cnn.convs, layer.pool, layer.embedding.weight
    weight = conv.weight
    valid = _if_dense_wins(_balance(costs.ENCODER, [weight, pool.proj.weight], embedding), tokens, tokens)
    if not (valid and embedding.is_cpu and _fits(embedding, weight, weight.shape[1])):
        return None
    check_range("token ids", tokens, embedding.shape[0])
    return _run(dense.text_encoder, tokens, valid, embedding, conv, pool, dropout)


def target_attention(layer: Any, query: Any, keys: Any, mask: Any) -> Tensor | None:
    valid, mlp = _dense_scorer(layer, query, keys, mask, 0)
    return None if valid is None else _run(dense.target_attention, query, keys, valid, mlp, layer.softmax)


def partitioned_attention(layer: Any, query: Any, keys: Any, partition: Any, mask: Any) -> tuple[Tensor, ...] | None:
    valid, mlp = _dense_scorer(layer, query, keys, mask, layer.partitions)
    if valid is None or not (isinstance(partition, Tensor) and partition.is_cpu and partition.dtype == torch.int64):
        return None
    batch, length, _ = keys.shape
    if partition.shape not in ((batch, length), (batch, length, 1)):
        return None
    member = partition.reshape(batch, 1, 1, length) == torch.arange(layer.partitions, device="cpu").unsqueeze(1)
    if valid.mask is not None:
        member &= valid.mask.view(batch, 1, 1, length)
    if int(member.count_nonzero()) != valid.rows:
        return None  # an id is out of range
    return _run(dense.partitioned_attention, query, keys, member, valid, mlp, layer.softmax)


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Where the CPU would emulate autocast's precision, compute in float32 and narrow the result, as the kernels do."""
    if not torch.is_autocast_enabled("cpu") or costs.is_half(torch.float32):
        return function(*arguments)
    dtype = torch.get_autocast_dtype("cpu")
    widened = [each.float() if isinstance(each, Tensor) and each.dtype == dtype else each for each in arguments]
    found = without_autocast("cpu", function, *widened)
    return found.to(dtype) if isinstance(found, Tensor) else (found[0].to(dtype), *found[1:])


def _dense_scorer(layer: Any, query: Any, keys: Any, mask: Any, partitions: int) -> tuple[dense.Valid | None, list]:
    """`_if_dense_wins` for a scoring MLP, and its modules."""
    if not (_is_open(keys, mask) and isinstance(query, Tensor) and query.dim() in (2, 3) and query.numel()):
        return None, []
    mlp, (batch, _, dim) = list(layer.mlp), keys.shape
    if not alternates(mlp):
        return None, mlp
    weights, statistics = [linear.weight for linear in mlp[::2]], dense.uses_batch_statistics(mlp)
    balance = _balance(costs.TARGET, weights, keys, costs.scorer_stages(len(weights), statistics), partitions)
    candidates = query.numel() // (batch * dim)
    valid = _if_dense_wins(balance, keys, mask, candidates)
    if not (valid and _fits(keys, weights[0], weights[0].shape[1] / 4) and _fits(query, weights[0], dim)):
        return None, mlp
    fits = query.is_cpu and query.shape[0] == batch and weights[-1].shape[0] == 1
    return valid if fits and all(map(is_activation, mlp[1::2])) else None, mlp


def _if_dense_wins(balance: costs.Balance, x: Tensor, mask: Any, candidates: int = 1) -> dense.Valid | None:
    """The valid positions, or None if the kernels are faster. Often they are whatever the mask holds."""
    batch, length = x.shape[:2]
    sequences, positions = batch * candidates, batch * length * candidates
    if balance.favours_kernels(positions, positions, sequences):
        return None
    valid = dense.find_valid(mask, batch * length)
    return None if balance.favours_kernels(positions, valid.rows * candidates, sequences) else valid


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
    mixed = torch.float32, torch.get_autocast_dtype("cpu")
    return x.dtype in mixed and (weight.dtype in mixed if costs.is_half(x.dtype) else weight.dtype == torch.float32)


def _balance(
    kind: costs.Costs, weights: list[Tensor], x: Tensor, stages: int = 0, partitions: int = 0
) -> costs.Balance:
    shapes = tuple([weight.shape for weight in weights])
    return costs.balance(kind, shapes, torch.is_grad_enabled(), costs.is_half(x.dtype), stages, partitions)
