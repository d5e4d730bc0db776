"""The layers of the DIN family."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import softplus

from fastrec.nn import routes
from fastrec.nn.checks import check_positive
from fastrec.nn.functional import Mlp, partitioned_attention, target_attention
from fastrec.nn.scorer import ACTIVATIONS, describe
from fastrec_kernels.rows import Rows


class _Scorer(nn.Module):
    """Holds `mlp`, which maps [q, k, q − k, q ⊙ k] to a score."""

    def __init__(
        self, dim: int, hidden: Sequence[int] = (80, 40), activation: str = "prelu", softmax: bool = True
    ) -> None:
        super().__init__()
        check_positive(dim=dim, hidden=min(hidden, default=1))
        if activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}: choose one of {', '.join(ACTIVATIONS)}")
        widths = [4 * dim, *hidden]
        self.mlp = nn.Sequential()
        for width, out in pairwise(widths):
            self.mlp.extend([nn.Linear(width, out), ACTIVATIONS[activation](out)])
        self.mlp.append(nn.Linear(widths[-1], 1))
        self.softmax = softmax

    def describe(self) -> Mlp:
        """`mlp`, as the functional forms take it."""
        return describe(self.mlp)


class TargetAttention(_Scorer):
    """DIN's attention: the keys, summed with the weights that an MLP gives them for each candidate."""

    def forward(
        self,
        query: Tensor,
        keys: Tensor | Rows,
        mask: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        need_weights: bool = False,
    ) -> Any:
        """query [B, (C,) D], keys [B, L, D] or [N, D] with offsets -> like query. See `functional.target_attention`."""
        plain = offsets is None and bias is None and not need_weights
        if plain and (out := routes.target_attention(self, query, keys, mask)) is not None:
            return out
        return target_attention(
            query,
            keys,
            self.describe(),
            mask,
            offsets=offsets,
            bias=bias,
            softmax=self.softmax,
            need_weights=need_weights,
        )


class PartitionedAttention(_Scorer):
    """Target attention in which one MLP scores every key, and each partition of the keys is pooled on its own."""

    def __init__(
        self,
        dim: int,
        partitions: int,
        hidden: Sequence[int] = (80, 40),
        activation: str = "prelu",
        softmax: bool = True,
    ) -> None:
        super().__init__(dim, hidden, activation, softmax)
        check_positive(partitions=partitions)
        self.partitions = partitions

    def forward(
        self,
        query: Tensor,
        keys: Tensor | Rows,
        partition: Tensor,
        mask: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        need_weights: bool = False,
        log_sum_exp: bool = False,
    ) -> tuple[Tensor, ...]:
        """Returns pooled [B, (C,) P, D] and mass [B, (C,) P]. See `functional.partitioned_attention`.

        The mass is the softplus of the partition's log-sum-exp; `log_sum_exp=True` returns that in its place.
        """
        plain = offsets is None and bias is None and not need_weights
        found = routes.partitioned_attention(self, query, keys, partition, mask) if plain else None
        pooled, lse, *weights = found or partitioned_attention(
            query,
            keys,
            partition,
            self.partitions,
            self.describe(),
            mask,
            offsets=offsets,
            bias=bias,
            softmax=self.softmax,
            need_weights=need_weights,
        )
        return pooled, lse if log_sum_exp else softplus(lse).type_as(pooled), *weights
