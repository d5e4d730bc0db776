"""The parts that EDIN and DINMP add to DIN."""

import torch
from torch import Tensor, nn

from fastrec.models.din.options import AGE_EDGES, COUNT_EDGES
from fastrec_kernels.context.op import context_score

CONTEXT_DIM = 8
EMPTY = -1e30  # stands for an empty partition's log-sum-exp, since -inf has no usable gradient


class ContextScore(nn.Module):
    """EDIN's p_c + p_t + p_α = θ(e) · (θ_count + θ_age + θ_category), or the first one or two of those terms."""

    def __init__(self, dim: int, categories: int, form: str) -> None:
        super().__init__()
        self.theta = nn.Linear(dim, CONTEXT_DIM)
        self.count = nn.Parameter(torch.zeros(len(COUNT_EDGES) + 1, CONTEXT_DIM))
        self.age = nn.Parameter(torch.zeros(len(AGE_EDGES) + 1, CONTEXT_DIM)) if form != "count" else None
        self.category = nn.Parameter(torch.zeros(categories, CONTEXT_DIM)) if form == "full" else None
        nn.init.ones_(self.theta.bias)  # so that the buckets learn at once what holds for every item

    def forward(self, distinct: Tensor, category_rows: Tensor, index: Tensor, buckets: Tensor) -> Tensor:
        """distinct keys [M, D] with their categories [M]; index [N] into them; buckets [1 or 2, N] -> [N]."""
        by_bucket = self.count if self.age is None else torch.cat([self.count, self.age])
        theta = self.theta.weight, self.theta.bias
        return context_score(distinct, index, buckets, category_rows, *theta, by_bucket, self.category)


class WindowUnions(nn.Module):
    """Pools over unions of disjoint windows, from the windows' own pools: no key is read again."""

    outside: Tensor

    def __init__(self, members: Tensor, softmax: bool) -> None:
        """members [U, T] says which windows make up each union."""
        super().__init__()
        self.register_buffer("outside", ~members, persistent=False)
        self.softmax = softmax

    def forward(self, pooled: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """pooled [..., T, D] and a finite log-sum-exp [..., T] -> the same for the U unions."""
        logits = lse[..., None, :].masked_fill(self.outside, -torch.inf)
        weights = logits.softmax(-1) if self.softmax else ~self.outside
        return weights.to(pooled.dtype) @ pooled, logits.logsumexp(-1)


class PartitionSelfAttention(nn.Module):
    """One residual layer of self-attention among the partitions. An empty one is not read, and stays zero."""

    def __init__(self, dim: int, partitions: int) -> None:
        super().__init__()
        self.position = nn.Parameter(0.02 * torch.randn(partitions, dim))
        self.project = nn.Linear(dim, 3 * dim)

    def forward(self, pooled: Tensor, empty: Tensor) -> Tensor:
        """pooled [..., P, D], empty [..., P] -> like pooled."""
        query, key, value = self.project(pooled + self.position).chunk(3, -1)
        scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(empty[..., None, :], EMPTY)
        return (pooled + scores.softmax(-1) @ value).masked_fill(empty[..., None], 0)
