"""From a log's samples to a packed, deduplicated batch, which a model reads with no host synchronisation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from fastrec.data.events import EventLog, KeyVectors, Vocabulary
from fastrec.models.din.options import AGE_EDGES, COUNT_EDGES, DinOptions
from fastrec.models.din.tables import Tables, rows_of
from fastrec_kernels import collate

_AGE_EDGES = np.array([0] * (len(COUNT_EDGES) + 1) + [*AGE_EDGES])  # every age is above 0, so skips the count buckets
_COUNT_BUCKET = np.searchsorted(COUNT_EDGES, np.arange(COUNT_EDGES[-1] + 2)).astype(np.uint8)


class Batch(NamedTuple):
    """B samples, each with one history and C candidates. The histories have N keys in all, M of them distinct."""

    candidates: int  # C
    item_rows: Tensor  # [M + B * C]: the embedding rows of the distinct keys, then of the candidates
    category_rows: Tensor  # [M + B * C]
    feature_rows: Tensor  # [B, F]
    key_index: Tensor  # [N]: which of the distinct keys each key is
    offsets: Tensor  # [B + 1]
    buckets: Tensor | None  # [1 or 2, N]: each key's count bucket, then its age bucket, numbered after those
    partition: Tensor | None  # [N, 1 or 2]: each key's time window, then its category group, numbered after the windows
    same_item: Tensor | None  # n * C + c wherever key n has the item of candidate c
    same_category: Tensor | None
    labels: Tensor | None  # [B, C]


class Candidates(NamedTuple):
    """Arrays [B, C]. Matches compare the log's codes (-1 if it has none), so unseen items differ despite one row."""

    item: np.ndarray
    category: np.ndarray
    item_row: np.ndarray
    category_row: np.ndarray


class BatchBuilder:
    """Builds the batches of a model with these options from one log, which need not be the one it was trained on."""

    def __init__(self, log: EventLog, options: DinOptions, tables: Tables) -> None:
        self.log, self.options, self.tables = log, options, tables
        self._item_row = _row_map(tables.items, log.items)
        self._category_row = _row_map(tables.categories, log.categories)
        self._time_edges = np.array(options.time_edges, np.int64)
        self._category_partition = (options.time_partitions + tables.group[self._category_row]).astype(np.uint8)
        self._features = {
            name: (column, _row_map(tables.features[name], values))
            for column, (name, values) in enumerate(log.features.items())
            if name in tables.features
        }

    def from_rows(self, rows: np.ndarray, negatives: np.ndarray | None = None) -> Batch:
        """A labelled batch of these rows of `log.samples`. Each row of `negatives` lends a second candidate."""
        samples = self.log.samples
        if len(self._features) < len(self.tables.features):
            raise ValueError(f"the model reads the features {[*self.tables.features]}, not {[*self.log.features]}")
        donors = rows[:, None] if negatives is None else np.stack([rows, negatives], 1)
        labels = np.zeros(donors.shape, np.float32)
        labels[:, 0] = 1 if samples.label is None else samples.label[rows]
        features = np.empty((len(rows), len(self._features)), np.int32)
        for position, name in enumerate(self.tables.features):
            column, feature_row = self._features[name]
            features[:, position] = feature_row[samples.features[rows, column]]
        candidates = self.candidates(samples.item[donors], samples.category[donors])
        return self(samples.user[rows], samples.time[rows], candidates, features, labels)

    def candidates(self, item: np.ndarray, category: np.ndarray) -> Candidates:
        """From the log's codes [B, C]."""
        return Candidates(item, category, self._item_row[item], self._category_row[category])

    def __call__(
        self,
        users: np.ndarray,
        times: np.ndarray,
        candidates: Candidates,
        feature_rows: np.ndarray | None = None,
        labels: np.ndarray | None = None,
    ) -> Batch:
        """`users` [B] are the log's codes. Each history holds what happened strictly before its time."""
        with record_function("fastrec.batch"):
            return self.from_keys(self.history(users, times), candidates, feature_rows, labels)

    def from_keys(
        self,
        keys: KeyVectors,
        candidates: Candidates,
        feature_rows: np.ndarray | None = None,
        labels: np.ndarray | None = None,
    ) -> Batch:
        """The same, for what `history` returned."""
        samples = len(keys.times)
        if any(column.ndim != 2 or column.shape != (samples, candidates.item.shape[-1]) for column in candidates):
            raise ValueError(f"candidates must have shape [{samples}, C], not {[*candidates.item.shape]}")
        items, categories, index = collate.distinct_keys(keys.item, keys.category, self.log.item_category)
        arrays = (
            np.concatenate([self._item_row[items], candidates.item_row.ravel()], dtype=np.int64),
            np.concatenate([self._category_row[categories], candidates.category_row.ravel()], dtype=np.int64),
            np.zeros((samples, len(self.tables.features)), np.int32) if feature_rows is None else feature_rows,
            index,
            keys.offsets,
            self.buckets(keys),
            self.partition(keys),
            *self._matches(keys, candidates),
            labels,
        )
        tensors = [None if array is None else torch.from_numpy(array) for array in arrays]
        return Batch._make([candidates.item.shape[1], *tensors])

    def history(self, users: np.ndarray, times: np.ndarray) -> KeyVectors:
        if self.options.last:
            return self.log.last_events(users, times, self.options.last)
        return self.log.aggregate(users, times, self.options.key)  # type: ignore[arg-type]

    def most_keys(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """An upper bound on each history's keys, without building it."""
        start, stop = self.log.cuts(users, times)
        distinct = len(self.log.items if self.options.key == "item" else self.log.categories)
        return np.minimum(stop - start, min(self.options.last, len(self.log)) or distinct)

    def buckets(self, keys: KeyVectors) -> np.ndarray | None:
        if self.options.model == "din":
            return None
        buckets = np.empty((1 if self.options.form == "count" else 2, len(keys.item)), np.uint8)
        collate.table_bins(keys.count, _COUNT_BUCKET, buckets[0])
        if len(buckets) == 2:
            collate.age_bins(keys.offsets, keys.last_time, keys.times, _AGE_EDGES, buckets[1])
        return buckets

    def partition(self, keys: KeyVectors) -> np.ndarray | None:
        if self.options.model != "dinmp":
            return None
        partition = np.empty((len(keys.item), 2 if self.options.category_partitions else 1), np.uint8)
        collate.age_bins(keys.offsets, keys.last_time, keys.times, self._time_edges, partition[:, 0])
        if self.options.category_partitions:
            collate.table_bins(keys.category, self._category_partition, partition[:, 1])
        return partition

    def matching(self, category: np.ndarray) -> np.ndarray:
        """The code that a key needs to match each of these. Two items that lack a category have nothing in common."""
        return np.where(category == self.log.unknown_category, -1, category)

    def _matches(self, keys: KeyVectors, candidates: Candidates) -> tuple[np.ndarray | None, np.ndarray | None]:
        if not self.options.match:
            return None, None
        category = self.matching(candidates.category)
        return (
            collate.find_matches(keys.offsets, keys.item, np.array(candidates.item, np.int32, order="C")),
            collate.find_matches(keys.offsets, keys.category, np.array(category, np.int32, order="C")),
        )


def _row_map(fitted: Vocabulary, logged: Vocabulary) -> np.ndarray:
    """The embedding row of each of the log's codes, and a last entry for the code -1."""
    return np.append(rows_of(fitted, logged.ids), np.int32(0))
