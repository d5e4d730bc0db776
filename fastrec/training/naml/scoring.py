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
from fastrec_kernels.cpu.jit import jit, parallel, share_segments, task_count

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
            scores = np.empty(len(shown.values), np.float32)
            tasks = task_count(nanoseconds=(len(read.values) + len(scores)) * self._vectors.shape[1] / 8)
            arrays = self._vectors, self._attention, read.values, read.offsets, shown.values, shown.offsets
            parallel(_score_impressions, tasks, *arrays, scores)
            return torch.from_numpy(scores)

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


@jit
def _score_impressions(
    task: int,
    tasks: int,
    vectors: np.ndarray,
    attention: np.ndarray,
    history: np.ndarray,
    history_offsets: np.ndarray,
    candidates: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
) -> None:
    width = vectors.shape[1]
    user = np.empty(width, np.float32)
    first, last = share_segments(offsets, task, tasks)
    for impression in range(first, last):
        read = history[history_offsets[impression] : history_offsets[impression + 1]]
        peak, total = np.float32(-np.inf), np.float32(0)
        for article in read:
            peak = max(peak, attention[article])
        for column in range(width):
            user[column] = 0
        for article in read:
            weight, vector = np.exp(attention[article] - peak), vectors[article]
            total += weight
            for column in range(width):
                user[column] += weight * vector[column]
        for position in range(offsets[impression], offsets[impression + 1]):
            dot, vector = np.float32(0), vectors[candidates[position]]
            for column in range(width):
                dot += user[column] * vector[column]
            scores[position] = dot / total if len(read) else 0
