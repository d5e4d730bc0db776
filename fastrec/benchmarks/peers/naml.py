"""A NAML of the design of github.com/yusanshi/news-recommendation, which is not a package.

It has that project's attribute names, sizes and order of work: one call for each slot of a history, and no mask.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

Articles = Mapping[str, Tensor]  # title [B, L], abstract [B, L], category [B], subcategory [B]


class AdditiveAttention(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, hidden)
        self.attention_query_vector = nn.Parameter(0.2 * torch.rand(hidden) - 0.1)

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.linear(x).tanh() @ self.attention_query_vector).softmax(1)
        return (weights[:, None] @ x)[:, 0]


class TextEncoder(nn.Module):
    def __init__(self, words: nn.Embedding, filters: int, hidden: int, dropout: float, window: int = 3) -> None:
        super().__init__()
        self.word_embedding, self.dropout_probability = words, dropout
        self.CNN = nn.Conv2d(1, filters, (window, words.embedding_dim), padding=((window - 1) // 2, 0))
        self.additive_attention = AdditiveAttention(filters, hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        image = functional.dropout(self.word_embedding(tokens), self.dropout_probability, self.training)[:, None]
        features = functional.dropout(self.CNN(image).squeeze(3).relu(), self.dropout_probability, self.training)
        return self.additive_attention(features.mT)


class Naml(nn.Module):
    def __init__(self, words: int, categories: int, dim: int = 300, hidden: int = 200, dropout: float = 0.2) -> None:
        super().__init__()
        # As with pretrained vectors there, the padding's own is not zero.
        table = nn.Embedding.from_pretrained(0.3 * torch.randn(words, dim), freeze=False, padding_idx=0)
        topics = nn.Embedding(categories, 100, padding_idx=0)
        texts = {name: TextEncoder(table, dim, hidden, dropout) for name in ("title", "abstract")}
        labels = {name: nn.Sequential(topics, nn.Linear(100, dim), nn.ReLU()) for name in ("category", "subcategory")}
        self.views = nn.ModuleDict({**texts, **labels})
        self.view_attention = AdditiveAttention(dim, hidden)
        self.user_attention = AdditiveAttention(dim, hidden)

    def encode(self, articles: Articles) -> Tensor:
        return self.view_attention(torch.stack([view(articles[name]) for name, view in self.views.items()], 1))

    def forward(self, candidates: Sequence[Articles], history: Sequence[Articles]) -> Tensor:
        offered, clicked = (torch.stack([self.encode(slot) for slot in slots], 1) for slots in (candidates, history))
        return (offered @ self.user_attention(clicked)[:, :, None])[:, :, 0]
