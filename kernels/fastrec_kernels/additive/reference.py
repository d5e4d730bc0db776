"""Additive attention pooling in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrec_kernels.pool.reference import segment_pool
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.reference import gather


def additive_pool(
    rows: Rows, weight: Tensor, bias: Tensor, query: Tensor, keep: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns pooled [B, D], the log-sum-exp [B] and the scores [N]. A row that is not in `keep` [N] scores -inf."""
    x = gather(rows)
    scores = linear(linear(x, weight, bias).tanh(), query[None])
    if keep is not None:
        scores = scores.masked_fill(~keep[:, None], -torch.inf)
    pooled, lse = segment_pool(Rows(x, None, rows.offsets), scores, None, 1, softmax=True)
    return pooled[:, 0, 0], lse[:, 0, 0], scores[:, 0]
