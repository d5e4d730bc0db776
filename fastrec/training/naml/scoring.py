"""Scoring impressions with each article encoded once.

The user encoder's attention score depends on the article alone, so it is stored beside the article's vector. An
impression then costs a weighted sum and a dot product for each candidate, and no matrix product.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastrec.data.mind.batches import ArticleBatch, collate_articles
from fastrec.data.mind.packed import Packed
from fastrec.data.mind.split import Articles
from fastrec.models.naml import NAML
from fastrec.training.runtime import CPU, Runtime
from fastrec_kernels.news import score_impressions

TOKENS_PER_BATCH = {"cpu": 100_000, "cuda": 600_000}
IMPRESSIONS_PER_BATCH = 16_384


class Scorer:
    """Encodes an article when it is first needed, and keeps the result. Make a new one when the weights change."""

    def __init__(self, model: NAML, articles: Articles, runtime: Runtime) -> None:
        self.model, self.articles, self.runtime = model, articles, runtime
        self._vectors = np.empty((len(articles), model.user_pool.proj.in_features), np.float32)
        self._attention = np.empty(len(articles), np.float32)
        self._encoded = np.zeros(len(articles), bool)
        tokens_each = 1 + (len(articles.title.values) + len(articles.body.values)) // len(articles)
        self._batch_size = 1 + TOKENS_PER_BATCH.get(runtime.device.type, TOKENS_PER_BATCH["cpu"]) // tokens_each

    def __call__(self, history: Packed, candidates: Packed) -> np.ndarray:
        """A score for each of `candidates.values`."""
        if len(history) != len(candidates):
            raise ValueError(f"got {len(history)} histories for {len(candidates)} lists of candidates")
        self._encode(history.values, candidates.values)

        def score(rows: np.ndarray) -> Tensor:
            read, shown = history.take(rows), candidates.take(rows)
            lists = read.values, read.offsets, shown.values, shown.offsets
            return torch.from_numpy(score_impressions(self._vectors, self._attention, *lists))

        on_host = replace(self.runtime, device=CPU)
        return on_host.infer(score, lambda rows: rows, len(candidates), IMPRESSIONS_PER_BATCH, "Scoring")

    def _encode(self, *used: np.ndarray) -> None:
        needed = np.zeros_like(self._encoded)
        for numbers in used:
            if numbers.min(initial=0) < 0:
                raise IndexError("article numbers must not be negative")
            needed[numbers] = True
        missing = np.flatnonzero(needed & ~self._encoded)
        if len(missing):
            encoded = self.runtime.infer(
                self._vectors_and_attention,
                lambda part: collate_articles(self.articles, missing[part]),
                len(missing),
                self._batch_size,
                "Encoding articles",
            )
            self._vectors[missing], self._attention[missing] = encoded[:, :-1], encoded[:, -1]
            self._encoded[missing] = True

    def _vectors_and_attention(self, batch: ArticleBatch) -> Tensor:
        vectors, pool = self.model.encode_articles(batch), self.model.user_pool
        return torch.column_stack([vectors, pool.proj(vectors).tanh() @ pool.query])
