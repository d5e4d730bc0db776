"""Target attention as its hosts compute it: padding counts in batch statistics, and in an empty history's softmax."""

import torch
from torch import Tensor

from fastrec.adapters.adapter import require, require_sequences
from fastrec.adapters.mlp import uses_batch_statistics
from fastrec.adapters.padding import collapse_padding, pool_collapsed
from fastrec.nn.functional import Mlp, target_attention, target_scores, weighted_pooling


def pooled_keys(query: Tensor, keys: Tensor, mlp: Mlp, mask: Tensor | None, softmax: bool) -> Tensor:
    """query [B, D], keys [B, L, D] -> [B, D]. With softmax, an empty history gives the mean of its padded keys."""
    _require_pairs(query, keys)
    keys, scores_padding = keys.contiguous(), mask is None or uses_batch_statistics(mlp)
    collapsed = collapse_padding(keys, mask) if scores_padding else None
    if collapsed is not None:
        pooled = pool_collapsed(query, collapsed, mlp, softmax)
    elif scores_padding and mask is not None:
        pooled = weighted_pooling(keys, target_scores(query, keys, mlp), mask, softmax=softmax)
    else:
        pooled = target_attention(query, keys, mlp, mask, softmax=softmax)
    if mask is None or not softmax:
        return pooled
    empty = ~mask.any(1, keepdim=True)
    if torch.compiler.is_compiling() or empty.any():
        pooled = torch.where(empty, keys.mean(1).to(pooled.dtype), pooled)
    return pooled


def key_weights(query: Tensor, keys: Tensor, mlp: Mlp, mask: Tensor, softmax: bool) -> Tensor:
    """The weights [B, L] with which `pooled_keys` sums the keys."""
    _require_pairs(query, keys)
    scores = target_scores(query, keys, mlp, None if uses_batch_statistics(mlp) else mask)
    if softmax:
        return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1)
    return scores.masked_fill(~mask, 0)


def _require_pairs(query: Tensor, keys: Tensor) -> None:
    require_sequences(keys)
    require(query.shape == (keys.shape[0], keys.shape[2]), "there is not one query for each history")
    require(query.dtype == keys.dtype or torch.is_autocast_enabled(keys.device.type), "the inputs differ in dtype")
