"""The layers on padded tensors in the fewest PyTorch operations, for the jobs that `routes` keeps from the kernels.

The references gather and scatter rows, which takes several times as long.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastrec.nn import costs
from fastrec.nn.dice import Dice

HARMLESS_NORM = 1e9  # padding below this overflows nowhere, so weights of zero hide it
NATIVE_FLOATS = 20_480  # up to which PyTorch convolves a single sequence itself
UNFOLDED_FLOATS = 2**16  # windows that would hold more are left to oneDNN, which is slower to start


class Valid(NamedTuple):
    """A padded input's valid positions."""

    mask: Tensor | None  # bool [B, L]; None if all are
    rows: int
    has_empty: bool = False  # whether a sequence has none


def find_valid(mask: Tensor | None, positions: int) -> Valid:
    if mask is None:
        return Valid(None, positions)
    mask = mask.bool()
    flags = mask.numpy()  # NumPy starts sooner
    rows = int(np.count_nonzero(flags))
    if rows == positions:
        return Valid(None, rows)
    return Valid(mask, rows, rows == 0 or (len(flags) > 1 and 0 in flags.any(1).tobytes()))


def attention_pooling(x: Tensor, valid: Valid, weight: Tensor, bias: Tensor, query: Tensor) -> Tensor:
    """x [B, L, D] -> [B, D]"""
    batch, length, dim = x.shape
    x = _cast(_safe_to_pool(x, valid))
    scores = torch.mv(functional.linear(x.reshape(-1, dim), weight, bias).tanh_(), _cast(query))
    return torch.bmm(_softmax(scores.view(batch, 1, length), valid.mask), x).squeeze(1)


def text_cnn(x: Tensor, valid: Valid, convs: Sequence[Any], pool: str | None) -> Tensor:
    """x [B, L, E] -> [B, L, ΣF], or [B, ΣF] with `pool`"""
    mask = None if valid.mask is None else valid.mask.unsqueeze(2)
    harmless = mask is None or _is_harmless(x)
    if mask is not None:
        x = x * mask if harmless else torch.where(mask, x, 0.0)
    z = _convolve(x, convs)
    if mask is not None and harmless:  # unseen by autograd: the ReLU of a zero passes no gradient
        z.data.mul_(mask)
    elif mask is not None:
        z = torch.where(mask, z, 0.0)
    return _peaks(z).relu() if pool else z.relu().contiguous()


def text_encoder(tokens: Tensor, valid: Valid, embedding: Tensor, conv: Any, pool: Any, dropout: float) -> Tensor:
    """tokens [B, L] -> [B, F]"""
    words = torch.embedding(embedding, tokens, padding_idx=0)
    if valid.mask is not None and embedding.detach()[0].any():
        words = torch.where(valid.mask.unsqueeze(2), words, 0.0)
    features = _convolve(torch.dropout(words, dropout, True), [conv]).relu()
    proj = pool.proj
    return attention_pooling(torch.dropout(features, dropout, True), valid, proj.weight, proj.bias, pool.query)


def target_attention(query: Tensor, keys: Tensor, valid: Valid, mlp: Sequence[Any], softmax: bool) -> Tensor:
    """query [B, (C,) D], keys [B, L, D] -> like query"""
    keys, mask = _safe_to_pool(keys, valid), valid.mask
    weights = _scores(query, keys, mask, mlp)
    if softmax:
        weights = _softmax(weights, mask)
    elif mask is not None:
        weights = weights * mask.unsqueeze(1)
    pooled = torch.bmm(weights, keys)
    return pooled if query.dim() == 3 else pooled.squeeze(1)


def partitioned_attention(
    query: Tensor, keys: Tensor, member: Tensor, valid: Valid, mlp: Sequence[Any], softmax: bool
) -> tuple[Tensor, Tensor]:
    """member [B, 1, P, L] says which valid keys each partition holds -> pooled [B, (C,) P, D] and its log-sum-exp"""
    keys = _safe_to_pool(keys, valid)
    scores = _scores(query, keys, valid.mask, mlp).unsqueeze(2)
    if softmax:
        logits = torch.where(member, scores.float(), -1e30)
        weights, lse = (
            (logits.softmax(3) * member).to(scores.dtype),
            torch.threshold(logits.logsumexp(3), -1e29, -torch.inf),
        )
    else:
        weights, lse = scores * member, member.sum(3, dtype=torch.float32).log_()
        lse = lse if scores.shape[1] == 1 else lse.repeat(1, scores.shape[1], 1)
    pooled = torch.bmm(weights.flatten(1, 2), keys)
    return (pooled.view(*lse.shape, -1), lse) if query.dim() == 3 else (pooled, lse.squeeze(1))


def _cast(x: Tensor) -> Tensor:
    """Autocast leaves `mv` alone, and casts an input again for each product that reads it."""
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x


def _is_harmless(x: Tensor) -> bool:
    """A look is far cheaper than `torch.where`, which is not vectorised and has a backward pass."""
    flat = x.data.flatten()
    return flat.dot(flat).item() < HARMLESS_NORM**2


def _safe_to_pool(x: Tensor, valid: Valid) -> Tensor:
    """The softmax of an empty sequence is even, so it must find zeros to pool."""
    if valid.mask is None or (not valid.has_empty and _is_harmless(x)):
        return x
    return torch.where(valid.mask.unsqueeze(2), x, 0.0)


def _softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Of scores [B, C, L], which are overwritten unseen by autograd: a weight of zero passes no gradient.

    A write through `detach()` would be seen, and give the view that they are a slower backward pass.
    """
    if mask is not None:
        scores.data.masked_fill_(~mask.unsqueeze(1), torch.finfo(scores.dtype).min)
    return scores.softmax(2)


def _convolve(x: Tensor, convs: Sequence[Any]) -> Tensor:
    """Side by side, in the form that is fastest at this size. An even window reaches further to the right."""
    filters, half = [(conv.weight, conv.bias) for conv in convs], costs.is_half(x.dtype)
    native = x.shape[0] == 1 and x.shape[1] > 1 and x.numel() <= NATIVE_FLOATS and filters[-1][0].shape[2] > 1
    if not (native and torch.is_grad_enabled() and not half):
        return _joined([_convolve_rows(x, weight, bias, half) for weight, bias in filters], 2)
    channels, parts = x.mT, []
    for weight, bias in filters:
        window = weight.shape[2]
        padded = channels if window % 2 else functional.pad(channels, (0, 1))
        parts.append(torch.conv1d(padded, weight, bias, padding=(window - 1) // 2))
    return _joined(parts, 1).mT


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _convolve_rows(x: Tensor, weight: Tensor, bias: Tensor, half: bool) -> Tensor:
    window = weight.shape[2]
    left, right = (window - 1) // 2, window // 2
    if window == 1 or x.shape[1] == 1:
        return functional.linear(x, weight.flatten(1) if window == 1 else weight[:, :, left], bias)
    if x.shape[1] <= window or x.numel() * window <= UNFOLDED_FLOATS * (1 + half):
        windows = functional.pad(x, (0, 0, left, right)).unfold(1, window, 1)
        return functional.linear(windows.flatten(2), weight.flatten(1), bias)
    # As channels-last images of height 1, which oneDNN reads and writes without transposing them.
    images = (x if left == right else functional.pad(x, (0, 0, 0, 1))).unsqueeze(1).permute(0, 3, 1, 2)
    return torch.conv2d(images, weight.unsqueeze(2), bias, padding=(0, left)).permute(0, 2, 3, 1).squeeze(1)


def _peaks(z: Tensor) -> Tensor:
    if not z.requires_grad:  # `amax` is the faster, but would share the gradient among equal peaks
        return z.amax(1)
    return (z.max(1) if z.is_contiguous() else z.mT.max(2)).values  # the gradient is then laid out like z


def _scores(query: Tensor, keys: Tensor, mask: Tensor | None, mlp: Sequence[Any]) -> Tensor:
    """[B, C, L]"""
    batch, length, dim = keys.shape
    if query.numel() == batch * dim:
        q, k = (query if query.dim() == 3 else query.unsqueeze(1)).expand(-1, length, -1), keys
    else:
        q, k = torch.broadcast_tensors(query.unsqueeze(2), keys.unsqueeze(1))
    z = torch.cat([q, k, q - k, q * k], -1).view(-1, 4 * dim)
    if mask is None or not uses_batch_statistics(mlp):
        return _run(mlp, z).view(batch, -1, length)
    valid = (mask if q.dim() == 3 else mask.repeat(1, q.shape[1])).flatten().nonzero().view(-1)
    found = _run(mlp[1:], _run(mlp[:1], z).index_select(0, valid))  # batch statistics cover these alone
    return found.new_zeros(len(z), 1).index_add_(0, valid, found).view(batch, -1, length)


def uses_batch_statistics(mlp: Sequence[Any]) -> bool:
    return any(isinstance(module, Dice) and module.norm.training for module in mlp[1::2])


def _run(mlp: Sequence[Any], z: Tensor) -> Tensor:
    """`forward` is called directly: hooks do not fire with the kernels either."""
    for module in mlp:
        if isinstance(module, Dice) and len(z) > 1:  # nn.BatchNorm1d refuses a single row
            gate = nn.BatchNorm1d.forward(module.norm, z).sigmoid_()
            z = torch.lerp(z * gate, z, module.alpha.type_as(z))
        else:
            z = type(module).forward(module, z)
    return z
