"""NAML: Wu et al., "Neural News Recommendation with Attentive Multi-View Learning", IJCAI 2019."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastrec.nn import AttentionPooling, Rows, TextEncoder
from fastrec_kernels.dropout.op import dropout as drop_out

if TYPE_CHECKING:
    from fastrec.data.mind.batches import ArticleBatch, ClickBatch, Sequences

WORD_VECTOR_STD = 0.1


class NAML(nn.Module):
    """Scores candidate articles against a user's clicked ones. `fastrec.data.mind.collate` makes its batches.

    `vocab_size`, `categories` and `subcategories` count the ids, reserved ones included. The embedding's dropout is
    drawn once for each distinct word of a view, and the word table has sparse gradients unless `sparse=False`.
    `per_position_dropout` gives the paper's form, with a draw for each token and dense gradients.
    """

    def __init__(
        self,
        vocab_size: int,
        categories: int,
        subcategories: int,
        dim: int = 300,
        filters: int = 400,
        window: int = 3,
        hidden: int = 200,
        category_dim: int = 100,
        dropout: float = 0.2,
        per_position_dropout: bool = False,
        sparse: bool = True,
    ) -> None:
        super().__init__()
        self.per_position_dropout = per_position_dropout
        # Batches hold no padding, and `padding_idx` would make the backward pass wait for the GPU.
        self.words = nn.Embedding(vocab_size, dim, sparse=sparse and not per_position_dropout)
        self.word_dropout = dropout
        self.title = TextEncoder(vocab_size, dim, filters, window, hidden, dropout, embedding=self.words)
        self.body = TextEncoder(vocab_size, dim, filters, window, hidden, dropout, embedding=self.words)
        self.category = _category_view(categories, category_dim, filters)
        self.subcategory = _category_view(subcategories, category_dim, filters)
        self.view_pool = AttentionPooling(filters, hidden)
        self.user_pool = AttentionPooling(filters, hidden)
        with torch.no_grad():
            self.words.weight.normal_(std=WORD_VECTOR_STD)
            self.words.weight[:2] = 0  # padding, and the unknown word, which training may never see

    def forward(self, batch: "ClickBatch") -> Tensor:
        """The candidates' scores, [samples, C]."""
        articles = self.encode_articles(batch.articles)
        users = self.encode_users(articles, batch.history)
        candidates = articles.index_select(0, batch.candidates.flatten()).unflatten(0, batch.candidates.shape)
        return (candidates * users.float().unsqueeze(1)).sum(-1)

    def encode_articles(self, batch: "ArticleBatch") -> Tensor:
        """[articles, filters]. An article pools only the views that it has."""
        title, body = self._encode_texts(batch)
        views = torch.cat([title, body, self.category(batch.categories), self.subcategory(batch.subcategories)])
        return self.view_pool(Rows(views, *batch.views))

    def encode_users(self, articles: Tensor, history: "Sequences") -> Tensor:
        """[users, filters], from rows of `articles`. A user with no history is the zero vector."""
        return self.user_pool(Rows(articles, *history))

    def _encode_texts(self, batch: "ArticleBatch") -> tuple[Tensor, Tensor]:
        sizes = [batch.title_words, len(batch.words) - batch.title_words]
        if self.per_position_dropout and self.training:
            title_ids, body_ids = batch.words.split(sizes)
            return (
                self.title(title_ids[batch.title.rows], offsets=batch.title.offsets),
                self.body(body_ids[batch.body.rows], offsets=batch.body.offsets),
            )
        words = drop_out(self.words(batch.words), self.word_dropout if self.training else 0.0)
        title_words, body_words = words.split(sizes)
        return self.title.encode(Rows(title_words, *batch.title)), self.body.encode(Rows(body_words, *batch.body))


def click_loss(model: nn.Module, batch: "ClickBatch") -> Tensor:
    """Softmax cross-entropy of each sample's first candidate, the clicked one, against the others."""
    scores = model(batch)
    return nn.functional.cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.int64))


def _category_view(count: int, dim: int, filters: int) -> nn.Sequential:
    embedding = nn.Embedding(count, dim)
    nn.init.normal_(embedding.weight, std=WORD_VECTOR_STD)
    return nn.Sequential(embedding, nn.Linear(dim, filters), nn.ReLU())
