"""Segment pooling in plain PyTorch."""

import torch
from torch import Tensor

from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.reference import gather, sequence_of


def segment_pool(
    rows: Rows, scores: Tensor, partition: Tensor | None, partitions: int, softmax: bool
) -> tuple[Tensor, Tensor]:
    """scores [N, C], partition [N, A] -> pooled [B, C, P, D] and the log-sum-exp [B, C, P] (-inf where empty).

    With softmax off the scores are the weights, and the log-sum-exp is the log of the number of rows.
    """
    dtype = torch.promote_types(rows.values.dtype, torch.float32)
    groups, candidates = rows.batch * partitions, scores.shape[1]
    group = sequence_of(rows.offsets, rows.size)[:, None] * partitions
    group = group if partition is None else group + partition  # [N, A]
    scores = scores.to(dtype)[:, None].expand(-1, group.shape[1], -1).flatten(0, 1)  # [N * A, C]
    member = group.flatten()[:, None].expand_as(scores)

    logits = scores if softmax else torch.zeros_like(scores)
    peak = logits.new_full((groups, candidates), -torch.inf).scatter_reduce(0, member, logits.detach(), "amax")
    empty = peak == -torch.inf
    peak = peak.masked_fill(empty, 0)
    exp = (logits - peak.gather(0, member)).exp()
    total = torch.zeros_like(peak).scatter_add(0, member, exp).masked_fill(empty, 1)
    weights = exp / total.gather(0, member) if softmax else scores
    lse = (peak + total.log()).masked_fill(empty, -torch.inf)

    x = gather(rows).to(dtype)[:, None].expand(-1, group.shape[1], -1).flatten(0, 1)
    terms = weights[:, :, None] * x[:, None]
    pooled = terms.new_zeros(groups, candidates, rows.dim).scatter_add(0, member[:, :, None].expand_as(terms), terms)
    shape = (rows.batch, partitions, candidates)
    pooled, lse = pooled.reshape(*shape, rows.dim).transpose(1, 2), lse.reshape(shape).transpose(1, 2)
    return pooled.contiguous(), lse.contiguous()  # torch 2.11 cannot compile the backward pass of the strided ones


def softmax_weights(offsets: Tensor, scores: Tensor, lse: Tensor, partition: Tensor | None) -> Tensor:
    """Each row's weight [N, C, A] in its partition on each axis, from scores [N, C] and their log-sum-exp [B, C, P]."""
    own = lse.masked_fill(lse == -torch.inf, 0).index_select(0, sequence_of(offsets, scores.shape[0]))
    if partition is not None:
        own = own.gather(2, partition[:, None].expand(-1, scores.shape[1], -1))
    return (scores[:, :, None] - own).exp()
