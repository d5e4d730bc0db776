"""The layers on padded tensors in a few PyTorch operations, for the jobs that `routes` keeps from the kernels.

Masks are bool or None. What lies under one is replaced by zeros first, so a softmax over nothing pools to zeros.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastrec.nn.dice import Dice

SELECTED_FLOATS = 2**12  # `torch.where` is not vectorised: from this size a search for NaN and a product are faster
NATIVE_FLOATS = 20_480  # up to which PyTorch convolves a single sequence itself
UNFOLDED_FLOATS = 2**17  # windows that would hold more are left to oneDNN, which is slower to start


def attention_pooling(x: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor, query: Tensor) -> Tensor:
    """x [B, L, D] -> [B, D]"""
    x = _zeroed(x, mask)
    scores = functional.linear(x, weight, bias).tanh() @ query
    return torch.bmm(_hidden(scores, mask).softmax(1)[:, None], x).squeeze(1)


def text_cnn(x: Tensor, mask: Tensor | None, convs: Sequence[Any], pool: str | None) -> Tensor:
    """x [B, L, E] -> [B, L, ΣF], or [B, ΣF] with `pool`"""
    x = _zeroed(x, mask)
    parts = [_convolve(x, conv.weight, conv.bias) for conv in convs]
    out = _zeroed(parts[0] if len(parts) == 1 else torch.cat(parts, 2), mask).relu()
    return out.max(1).values if pool else out.contiguous()


def text_encoder(tokens: Tensor, embedding: Tensor, conv: Any, pool: Any, dropout: float) -> Tensor:
    """tokens [B, L] -> [B, F]"""
    mask = None if tokens.all() else tokens != 0
    words = _zeroed(functional.embedding(tokens, embedding), mask)
    features = _convolve(torch.dropout(words, dropout, True), conv.weight, conv.bias).relu()
    proj = pool.proj
    return attention_pooling(torch.dropout(features, dropout, True), mask, proj.weight, proj.bias, pool.query)


def target_attention(query: Tensor, keys: Tensor, mask: Tensor | None, mlp: Sequence[Any], softmax: bool) -> Tensor:
    """query [B, (C,) D], keys [B, L, D] -> like query"""
    keys = _zeroed(keys, mask)
    scores = _scores(query, keys, mask, mlp)
    weights = _hidden(scores, None if mask is None else mask[:, None]).softmax(2) if softmax else scores
    return torch.bmm(weights, keys).view(query.shape)


def partitioned_attention(
    query: Tensor, keys: Tensor, member: Tensor, mask: Tensor | None, mlp: Sequence[Any], softmax: bool
) -> tuple[Tensor, Tensor]:
    """member [B, 1, P, L] says which valid keys each partition holds -> pooled [B, (C,) P, D] and its log-sum-exp"""
    keys = _zeroed(keys, mask)
    scores = _scores(query, keys, mask, mlp)[:, :, None]
    if softmax:
        scores = _hidden(scores.float(), member)
        weights, lse = scores.softmax(3).to(keys.dtype), torch.where(member.any(3), scores.logsumexp(3), -torch.inf)
    else:
        weights, lse = scores, member.sum(3, dtype=torch.float32).log().repeat(1, scores.shape[1], 1)
    shape = (*query.shape[:-1], member.shape[2])
    return torch.bmm((weights * member).flatten(1, 2), keys).view(*shape, -1), lse.view(shape)


def _zeroed(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    if x.numel() >= SELECTED_FLOATS and math.isfinite(x.detach().sum()):
        return x * mask.unsqueeze(2)
    return torch.where(mask.unsqueeze(2), x, 0.0)


def _hidden(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, torch.finfo(scores.dtype).min)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    window = weight.shape[2]
    if window > 1 and len(x) == 1 and x.numel() <= NATIVE_FLOATS:
        return torch.conv1d(x.mT, weight, bias, padding=window // 2).mT[:, 1 - window % 2 :]
    if window == 1 or x.numel() * window <= UNFOLDED_FLOATS:
        x = x if window == 1 else functional.pad(x, (0, 0, (window - 1) // 2, window // 2)).unfold(1, window, 1)
        return functional.linear(x.flatten(2), weight.flatten(1), bias)
    # As channels-last images of height 1, which oneDNN reads and writes without transposing them.
    out = torch.conv2d(x[:, None].permute(0, 3, 1, 2), weight[:, :, None], bias, padding=(0, window // 2))
    out = out.permute(0, 2, 3, 1).squeeze(1)
    return out if window % 2 else out[:, 1:]


def _scores(query: Tensor, keys: Tensor, mask: Tensor | None, mlp: Sequence[Any]) -> Tensor:
    """[B, C, L]"""
    batch, length, dim = keys.shape
    q, k = torch.broadcast_tensors(query.reshape(batch, 1, -1, dim), keys.unsqueeze(2))
    z = torch.cat([q, k, q - k, q * k], 3)
    if mask is None or not any(type(module) is Dice and module.norm.training for module in mlp):
        return _run(mlp, z.view(-1, 4 * dim)).view(batch, length, -1).mT
    valid = mask.flatten().nonzero().squeeze(1)  # batch statistics cover these alone
    found = _run(mlp, z.flatten(0, 1).index_select(0, valid).flatten(0, 1)).view(len(valid), -1)
    return found.new_zeros(batch * length, found.shape[1]).index_copy(0, valid, found).view(batch, length, -1).mT


def _run(mlp: Sequence[Any], z: Tensor) -> Tensor:
    """`forward` is called directly: hooks do not fire with the kernels either."""
    for module in mlp:
        if type(module) is Dice:
            gate = nn.BatchNorm1d.forward(module.norm, z).sigmoid()
            z = z * torch.addcmul(gate, module.alpha, 1 - gate)
        else:
            z = type(module).forward(module, z)
    return z
