"""NAML on padded batches: with every slot encoded, as published, or with each distinct article encoded once."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastrec.benchmarks.baselines.text import PaddedAttentionPooling, PaddedTextEncoder
from fastrec.data.mind import Clicks
from fastrec.models.naml import NAML


class PaddedBatch(NamedTuple):
    title: Tensor  # [articles, L]
    body: Tensor
    category: Tensor  # [articles]
    subcategory: Tensor
    slots: Tensor | None  # [B * (history + candidates)], each slot's article; None where each has a row of its own
    history_mask: Tensor  # [B, history]


class PaddedBatches:
    """Gathers batches from tables that were padded once. Their last row is the empty article of an unused slot."""

    def __init__(self, clicks: Clicks, title: int, body: int, history: int, seed: int) -> None:
        articles = clicks.articles
        columns = articles.title.padded(title), articles.body.padded(body), articles.category, articles.subcategory
        self.tables = [np.concatenate([column, np.zeros_like(column[:1])], dtype=np.int64) for column in columns]
        self.clicks, self.history, self.seed = clicks, history, seed

    def __call__(self, samples: np.ndarray, distinct: bool = False) -> PaddedBatch:
        history, candidates = self.clicks.draw(samples, self.seed)
        read = history.padded(self.history, fill=-1)
        numbers, slots = np.hstack([read, candidates]).ravel(), None
        if distinct:
            numbers, inverse = np.unique(numbers, return_inverse=True)
            slots = torch.from_numpy(inverse)
        title, body, category, subcategory = (torch.from_numpy(table[numbers]) for table in self.tables)
        return PaddedBatch(title, body, category, subcategory, slots, torch.from_numpy(read >= 0))


class PaddedNAML(nn.Module):
    def __init__(self, model: NAML) -> None:
        super().__init__()
        model = deepcopy(model)
        self.words = model.words
        self.words.sparse, self.words.padding_idx = False, 0
        self.title, self.body = PaddedTextEncoder(model.title), PaddedTextEncoder(model.body)
        self.category, self.subcategory = model.category, model.subcategory
        self.view_pool = PaddedAttentionPooling(model.view_pool)
        self.user_pool = PaddedAttentionPooling(model.user_pool)

    def forward(self, batch: PaddedBatch) -> Tensor:
        texts = [self.title(batch.title), self.body(batch.body)]
        views = torch.stack([*texts, self.category(batch.category), self.subcategory(batch.subcategory)], 1)
        present = torch.stack([batch.title[:, 0], batch.body[:, 0], batch.category, batch.subcategory], 1) != 0
        articles = self.view_pool(views, present)
        if batch.slots is not None:
            articles = articles.index_select(0, batch.slots)
        samples, history = batch.history_mask.shape
        articles = articles.unflatten(0, (samples, -1))
        users = self.user_pool(articles[:, :history], batch.history_mask)
        return (articles[:, history:] * users.float()[:, None]).sum(-1)
