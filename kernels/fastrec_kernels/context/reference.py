"""The context score in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def context_score(
    values: Tensor,
    index: Tensor,
    buckets: Tensor,
    category: Tensor,
    weight: Tensor,
    bias: Tensor,
    by_bucket: Tensor,
    by_category: Tensor | None,
) -> Tensor:
    """score[n] = θ(values[m]) · (Σ_t by_bucket[buckets[t, n]] + by_category[category[m]]), where m = index[n].

    θ is the linear map `weight`, `bias`. Each of the M values is scored against every bucket, so that a key reads
    T numbers, and nothing of size [N, D] exists.
    """
    theta = linear(values, weight, bias)
    if by_category is None:
        table = theta @ by_bucket.T
    else:
        own = (theta * by_category.index_select(0, category)).sum(1, keepdim=True)
        table = torch.addmm(own, theta, by_bucket.T, beta=1 / len(buckets))  # a key reads it T times
    places = torch.add(buckets, index, alpha=len(by_bucket))
    return table.flatten().gather(0, places.flatten()).view(places.shape).sum(0)
