"""Training samples, and batches in which padding and repeats are already gone.

Everything that depends on the data's values (lengths, distinct articles, distinct words) is settled here, on the
CPU, so the model's step never has to read a result back from the GPU.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec.data.mind.packed import Packed
from fastrec.data.mind.split import NO_CATEGORY, Articles, Split
from fastrec_kernels.behavior import offsets_of
from fastrec_kernels.news import choose_negatives, distinct

NEGATIVES = 4


class Sequences(NamedTuple):
    """Packed sequences of references to rows: what `fastrec.nn.Rows` needs beside the rows' values."""

    rows: Tensor  # int64 [N]
    offsets: Tensor  # int64 [sequences + 1]


class ArticleBatch(NamedTuple):
    words: Tensor  # the titles' distinct word ids, then the bodies'
    title_words: int  # how many of them are the titles'
    title: Sequences  # per article: its tokens, as positions among the titles' words
    body: Sequences
    categories: Tensor  # distinct ids
    subcategories: Tensor
    views: Sequences  # per article: the views it has, as rows of [titles, bodies, categories, subcategories]


class ClickBatch(NamedTuple):
    articles: ArticleBatch
    history: Sequences  # per sample: positions among the articles
    candidates: Tensor  # int64 [samples, C], positions among the articles; in training the clicked one is first


def collate_articles(articles: Articles, numbers: np.ndarray) -> ArticleBatch:
    count = len(numbers)
    title, body = articles.title.take(numbers), articles.body.take(numbers)
    category, subcategory = articles.category[numbers], articles.subcategory[numbers]
    (title_words, title_rows), (body_words, body_rows) = distinct(title.values), distinct(body.values)
    (categories, category_rows), (subcategories, subcategory_rows) = distinct(category), distinct(subcategory)

    own_row = np.arange(count)
    view_rows = np.stack([own_row, own_row, category_rows, subcategory_rows], axis=1)
    view_rows += (0, count, 2 * count, 2 * count + len(categories))
    present = np.stack([title.lengths > 0, body.lengths > 0, category != NO_CATEGORY, subcategory != NO_CATEGORY], 1)
    return ArticleBatch(
        words=torch.from_numpy(np.concatenate([title_words, body_words])),
        title_words=len(title_words),
        title=sequences(title_rows, title.offsets),
        body=sequences(body_rows, body.offsets),
        categories=torch.from_numpy(categories),
        subcategories=torch.from_numpy(subcategories),
        views=sequences(view_rows[present], offsets_of(present.sum(1))),
    )


def collate(articles: Articles, history: Packed, candidates: np.ndarray, deduplicate: bool = True) -> ClickBatch:
    """Batch each sample's history and its row of `candidates[samples, C]`, both given as article numbers."""
    slots = np.concatenate([history.values, candidates.ravel()], dtype=np.int32)
    numbers, rows = distinct(slots) if deduplicate else (slots, np.arange(len(slots)))
    history_rows, candidate_rows = rows[: len(history.values)], rows[len(history.values) :]
    return ClickBatch(
        collate_articles(articles, numbers),
        sequences(history_rows, history.offsets),
        torch.from_numpy(candidate_rows.reshape(candidates.shape)),
    )


def sequences(rows: np.ndarray, offsets: np.ndarray) -> Sequences:
    return Sequences(torch.from_numpy(rows.astype(np.int64, copy=False)), torch.from_numpy(offsets))


class Clicks:
    """A split's training samples: one for each click in an impression that also has an article not clicked."""

    def __init__(self, split: Split, negatives: int = NEGATIVES) -> None:
        self.articles, self.negatives = split.articles, negatives
        shown, clicked = split.impressions.candidates, split.impressions.clicked
        if clicked is None:
            raise ValueError("training needs labelled impressions")
        self._history = split.impressions.history
        self._passed_over = shown.where(~clicked)
        positions = np.flatnonzero(clicked)
        impression = shown.row_of(positions)
        usable = self._passed_over.lengths[impression] > 0
        self.left_out = int(np.count_nonzero(~usable))
        self._impression, self._article = impression[usable], shown.values[positions[usable]]

    def __len__(self) -> int:
        return len(self._article)

    def draw(self, samples: np.ndarray, seed: int) -> tuple[Packed, np.ndarray]:
        """The samples' histories, and their candidates `[samples, 1 + negatives]` with the clicked article first."""
        samples = np.ascontiguousarray(samples, np.int64)
        impression, pool = self._impression[samples], self._passed_over
        starts = pool.offsets[impression]
        choices = choose_negatives(samples, pool.offsets[impression + 1] - starts, self.negatives, seed)
        candidates = np.column_stack([self._article[samples], pool.values[starts[:, None] + choices]])
        return self._history.take(impression), candidates

    def batch(self, samples: np.ndarray, seed: int, deduplicate: bool = True) -> ClickBatch:
        return collate(self.articles, *self.draw(samples, seed), deduplicate)
