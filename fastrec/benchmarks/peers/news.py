"""Stand-ins for the layers of three more NAML code bases that are not packages. They have the originals' attributes."""

import torch
from torch import Tensor, nn


class NewsRecLibAttention(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, hidden)
        self.query = nn.Parameter(torch.randn(hidden))

    def scores(self, x: Tensor) -> Tensor:
        return self.linear(x).tanh() @ self.query

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.einsum("bl,bld->bd", self.scores(vectors).softmax(1), vectors)


class NewsRecLibEncoder(nn.Module):
    def __init__(self, words: nn.Embedding, filters: int, hidden: int, dropout: float, window: int = 3) -> None:
        super().__init__()
        self.embedding_layer = words
        self.cnn = nn.Conv2d(1, filters, (window, words.embedding_dim), padding=((window - 1) // 2, 0))
        self.additive_attention = NewsRecLibAttention(filters, hidden)
        self.dropout = nn.Dropout(dropout)

    def forward(self, text: Tensor) -> Tensor:
        features = self.cnn(self.dropout(self.embedding_layer(text))[:, None])[..., 0].relu()
        return self.additive_attention(self.dropout(features).mT)


def pool_with_epsilon(x: Tensor, scores: Tensor, mask: Tensor | None, epsilon: float) -> Tensor:
    mass = scores.exp() if mask is None else scores.exp() * mask[:, :, None]
    return (mass * x).sum(1) / (mass.sum(1) + epsilon)


class LegommendersAttention(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.embed_dim, self.hidden_size = dim, hidden
        self.encoder = nn.Sequential(nn.Linear(dim, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False))

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return pool_with_epsilon(inputs, self.encoder(inputs), attention_mask, torch.finfo(torch.float32).eps)


class YflylAttention(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.att_fc1, self.att_fc2 = nn.Linear(dim, hidden), nn.Linear(hidden, 1)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        return pool_with_epsilon(x, self.att_fc2(self.att_fc1(x).tanh()), attn_mask, 1e-8)
