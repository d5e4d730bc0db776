"""NAML's layers on padded input, as news recommenders write them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastrec.nn import AttentionPooling, TextCNN, TextEncoder


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Over the last axis. Where nothing is valid, the weights are zero."""
    if mask is None:
        return scores.softmax(-1)
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


class PaddedAttentionPooling(nn.Module):
    def __init__(self, layer: AttentionPooling) -> None:
        super().__init__()
        self.proj, self.query = layer.proj, layer.query

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        weights = masked_softmax(torch.tanh(self.proj(x)) @ self.query, mask)
        return torch.bmm(weights[:, None], x).squeeze(1)


class PaddedTextCNN(nn.Module):
    def __init__(self, layer: TextCNN) -> None:
        super().__init__()
        self.convs, self.pool = layer.convs, layer.pool

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        channels = (x if mask is None else x * mask[..., None]).transpose(1, 2)
        convs: list[Any] = list(self.convs)
        parts = [functional.relu(conv(channels)) for conv in convs]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        features = features if mask is None else features * mask[:, None]
        return features.max(2).values if self.pool else features.transpose(1, 2)


class PaddedTextEncoder(nn.Module):
    """The convolution needs no mask here: padding embeds as zeros, and the pooling ignores its outputs."""

    def __init__(self, layer: TextEncoder) -> None:
        super().__init__()
        self.embedding, self.dropout = layer.embedding, nn.Dropout(layer.dropout)
        self.cnn, self.pool = PaddedTextCNN(layer.cnn), PaddedAttentionPooling(layer.pool)

    def forward(self, tokens: Tensor) -> Tensor:
        words = self.dropout(self.embedding(tokens))
        return self.pool(self.dropout(self.cnn(words)), tokens != 0)
