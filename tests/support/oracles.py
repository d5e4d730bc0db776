"""The layers as textbooks write them, on padded tensors. They share no code with fastrec's references."""

import torch
from torch import nn
from torch.nn import functional as F

from fastrec.nn import AttentionPooling, Dice, PartitionedAttention, Rows, TargetAttention, TextCNN, TextEncoder


class Padding:
    """Pads packed arguments with a loop, and packs results again."""

    def __init__(self, offsets):
        self.bounds = None if offsets is None else list(zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True))

    def pad(self, packed):
        if self.bounds is None or packed is None:
            return packed
        longest = max([end - start for start, end in self.bounds] + [1])
        padded = packed.new_zeros(len(self.bounds), longest, *packed.shape[1:])
        for b, (start, end) in enumerate(self.bounds):
            padded[b, : end - start] = packed[start:end]
        return padded

    def unpad(self, padded):
        if self.bounds is None:
            return padded
        return torch.cat(
            [padded.flatten(0, 1)[:0], *(padded[b, : end - start] for b, (start, end) in enumerate(self.bounds))]
        )


def as_padded(x, mask, offsets):
    if isinstance(x, Rows):
        x, offsets = x.values if x.index is None else x.values[x.index], x.offsets
    padding = Padding(offsets)
    mask = padding.pad(torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device) if mask is None else mask != 0)
    return padding.pad(x).masked_fill(~mask[..., None], 0), mask, padding


def masked_softmax(scores, mask, dim):
    empty = ~mask.any(dim, keepdim=True)
    return scores.masked_fill(~mask, -torch.inf).masked_fill(empty, 0).softmax(dim) * mask


def attention_pooling(layer, x, mask=None, offsets=None, need_weights=False):
    x, mask, padding = as_padded(x, mask, offsets)
    weights = masked_softmax(layer.proj(x).tanh() @ layer.query, mask, -1)
    pooled = (weights[..., None] * x).sum(-2)
    return (pooled, padding.unpad(weights)) if need_weights else pooled


def text_cnn(layer, x, mask=None, offsets=None):
    x, mask, padding = as_padded(x, mask, offsets)
    longer = F.pad(x, (0, 0, 0, 1)).mT  # conv1d refuses length 0
    with torch.backends.cudnn.flags(enabled=False):  # it would round to TF32
        out = torch.cat([conv(longer).mT[:, :-1] for conv in layer.convs], -1).relu() * mask[..., None]
    return F.pad(out, (0, 0, 0, 1)).max(1).values if layer.pool else padding.unpad(out)


def text_encoder(layer, tokens, offsets=None, need_weights=False):
    features = text_cnn(layer.cnn, layer.embedding(tokens), tokens != 0, offsets)
    return attention_pooling(layer.pool, features, tokens != 0, offsets, need_weights)


def run_mlp(mlp, z):
    for module in mlp:
        if isinstance(module, Dice):
            gate = module.norm(z).sigmoid()
            z = gate * z + (1 - gate) * module.alpha * z
        else:
            z = module(z)
    return z


def _scores(layer, query, keys, mask, bias):
    """[B, L, C]"""
    q, k = torch.broadcast_tensors((query if query.dim() == 3 else query[:, None])[:, None], keys[:, :, None])
    features = torch.cat([q, k, q - k, q * k], -1)
    found = run_mlp(layer.mlp, features[mask].flatten(0, 1))
    scores = found.new_zeros(q.shape[:-1])
    scores[mask] = found.view(int(mask.sum()), q.shape[2])
    if bias is None:
        return scores
    return scores + (bias if bias.dim() == 3 else bias[..., None]).masked_fill(~mask[..., None], 0)


def target_attention(layer, query, keys, mask=None, offsets=None, bias=None, need_weights=False):
    keys, mask, padding = as_padded(keys, mask, offsets)
    scores = _scores(layer, query, keys, mask, padding.pad(bias))
    weights = masked_softmax(scores, mask[..., None], 1) if layer.softmax else scores
    pooled = (weights.mT @ keys).view(query.shape)
    return (pooled, padding.unpad(weights if query.dim() == 3 else weights[..., 0])) if need_weights else pooled


def partitioned_attention(layer, query, keys, partition, mask=None, offsets=None, bias=None):
    keys, mask, padding = as_padded(keys, mask, offsets)
    scores, partition = _scores(layer, query, keys, mask, padding.pad(bias)), padding.pad(partition)
    partition = partition if partition.dim() == 3 else partition[..., None]
    pooled, mass = [], []
    for p in range(layer.partitions):
        member = (mask & (partition == p).any(-1))[..., None]
        weights = masked_softmax(scores, member, 1) if layer.softmax else scores * member
        pooled.append(weights.mT @ keys)
        mass.append(((scores if layer.softmax else scores * 0).exp() * member).sum(1).log1p())
    pooled, mass = torch.stack(pooled, 2), torch.stack(mass, 2)
    return (pooled, mass) if query.dim() == 3 else (pooled[:, 0], mass[:, 0])


ORACLES = {
    AttentionPooling: attention_pooling,
    TextCNN: text_cnn,
    TextEncoder: text_encoder,
    TargetAttention: target_attention,
    PartitionedAttention: partitioned_attention,
}


def oracle(layer: nn.Module, **arguments):
    return ORACLES[type(layer)](layer, **arguments)
