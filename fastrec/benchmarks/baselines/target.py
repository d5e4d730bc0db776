"""DIN's attention on padded input: as click-prediction libraries write it, and with its first layer folded."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastrec.benchmarks.baselines.text import masked_softmax
from fastrec.nn import Dice, PartitionedAttention, TargetAttention


class BatchNormDice(nn.Module):
    """Its batch statistics cover every row that it is given, so they include the padding."""

    def __init__(self, dice: Dice) -> None:
        super().__init__()
        self.alpha = dice.alpha
        self.norm = nn.BatchNorm1d(len(dice.alpha), eps=dice.norm.eps, affine=False, device=dice.alpha.device)
        self.norm.load_state_dict(dice.norm.state_dict())

    def forward(self, z: Tensor) -> Tensor:
        gate = torch.sigmoid(self.norm(z))
        return gate * z + self.alpha * (1 - gate) * z


class PaddedTargetAttention(nn.Module):
    """query [B, (C,) D], keys [B, L, D], mask [B, L] -> like query. It builds [q, k, q − k, q ⊙ k] for every pair."""

    def __init__(self, layer: TargetAttention | PartitionedAttention) -> None:
        super().__init__()
        self.mlp = nn.Sequential(*(BatchNormDice(part) if isinstance(part, Dice) else part for part in layer.mlp))
        self.softmax = layer.softmax

    def first_layer(self, queries: Tensor, keys: Tensor) -> Tensor:
        """queries [B, C, D], keys [B, L, D] -> [B, L, C, H]"""
        q, k = torch.broadcast_tensors(queries[:, None], keys[:, :, None])
        return self.mlp[0](torch.cat([q, k, q - k, q * k], -1))

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[B, C, L]"""
        hidden = self.first_layer(queries, keys).flatten(0, 2)
        for part in list(self.mlp)[1:]:
            hidden = part(hidden)
        return hidden.view(*keys.shape[:2], queries.shape[1]).transpose(1, 2)

    def weights(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        if self.softmax:
            return masked_softmax(scores, mask)
        return scores if mask is None else scores * mask

    def forward(self, query: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
        scores = self.scores(query if query.dim() == 3 else query[:, None], keys)
        return torch.bmm(self.weights(scores, None if mask is None else mask[:, None]), keys).view(query.shape)


class FoldedTargetAttention(PaddedTargetAttention):
    """W [q, k, q − k, q ⊙ k] = (W_q + W_d) q + (W_k − W_d + W_m diag(q)) k, which is a quarter of the work."""

    def first_layer(self, queries: Tensor, keys: Tensor) -> Tensor:
        first: Any = self.mlp[0]
        for_query, for_key, for_difference, for_product = first.weight.chunk(4, 1)
        constant = functional.linear(queries, for_query + for_difference, first.bias)  # [B, C, H]
        weight = torch.addcmul(for_key - for_difference, for_product, queries[:, :, None])  # [B, C, H, D]
        hidden = torch.baddbmm(constant.flatten(1)[:, None], keys, weight.flatten(1, 2).transpose(1, 2))
        return hidden.unflatten(2, constant.shape[1:])


class PaddedPartitionedAttention(PaddedTargetAttention):
    """Scores each pair once, then masks the scores for each partition. Returns the pools and their log-sum-exp."""

    def __init__(self, layer: PartitionedAttention) -> None:
        super().__init__(layer)
        self.partitions = layer.partitions

    def forward(  # type: ignore[override]
        self, queries: Tensor, keys: Tensor, partition: Tensor, mask: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """queries [B, C, D], partition [B, L, A], bias [B, C, L] -> pooled [B, C, P, D], log-sum-exp [B, C, P]"""
        scores = self.scores(queries, keys)
        scores = (scores if bias is None else scores + bias)[:, :, None]
        ids = torch.arange(self.partitions, device=keys.device)[:, None]
        member = reduce(torch.logical_or, (axis[:, None] == ids for axis in partition.unbind(2))) & mask[:, None]
        member, empty = member[:, None], ~member.any(2)[:, None]  # [B, 1, P, L] and [B, 1, P]
        if self.softmax:
            masked = torch.where(member, scores, torch.finfo(scores.dtype).min)
            weights, lse = masked.softmax(3), masked.logsumexp(3)
        else:
            weights, lse = scores * member, member.sum(3).log().expand(-1, queries.shape[1], -1)
        pooled = torch.bmm(weights.flatten(1, 2), keys).unflatten(1, weights.shape[1:3])
        return pooled.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -torch.inf)


class FoldedPartitionedAttention(PaddedPartitionedAttention, FoldedTargetAttention):  # type: ignore[misc]
    """The partitions of the one, and the first layer of the other."""
