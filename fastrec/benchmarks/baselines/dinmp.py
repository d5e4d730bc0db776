"""DINMP on padded batches.

It is given every help that is not the point of the comparison: fastrec's own key-vectors, padding only to the
batch's longest history, and one lookup of a history for all its candidates.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from fastrec.benchmarks.baselines.target import PaddedPartitionedAttention
from fastrec.data.events import EventLog
from fastrec.models.din import DINMP, DinOptions, Tables
from fastrec.models.din.options import AGE_EDGES, COUNT_EDGES
from fastrec.models.din.tables import rows_of


class Ids(NamedTuple):
    """The log's codes, which decide matches, and the embedding rows."""

    item: Tensor
    category: Tensor
    item_row: Tensor
    category_row: Tensor


class PaddedBatch(NamedTuple):
    candidates: Ids  # [B, C]
    keys: Ids  # [B, L]
    count_bucket: Tensor
    age_bucket: Tensor
    partition: Tensor  # [B, L, 2]
    mask: Tensor

    def histories(self) -> list[tuple[Tensor, int]]:
        """Each tensor that has an axis of length L, and that axis."""
        return [(column, 1) for column in (*self.keys, self.count_bucket, self.age_bucket, self.partition, self.mask)]


class PaddedBatches:
    def __init__(self, log: EventLog, options: DinOptions, tables: Tables) -> None:
        self.log, self.options, self.group = log, options, tables.group
        self.item_row = np.append(rows_of(tables.items, log.items.ids), np.int32(0))
        self.category_row = rows_of(tables.categories, log.categories.ids)

    def __call__(self, users: np.ndarray, times: np.ndarray, item: np.ndarray, category: np.ndarray) -> PaddedBatch:
        """`item` and `category` [B, C] are the candidates' codes."""
        keys = self.log.aggregate(users, times)
        longest = max(int(keys.lengths.max()), 1)

        def pad(column: np.ndarray) -> Tensor:
            return torch.from_numpy(keys.pad(column.astype(np.int32, copy=False), longest))

        named = np.where(category == self.log.unknown_category, -1, category)  # "unknown" matches nothing
        candidates = item, named, self.item_row[item], self.category_row[category]
        category_row = self.category_row[keys.category]
        axes = keys.time_partition(self.options.time_edges), self.options.time_partitions + self.group[category_row]
        return PaddedBatch(
            Ids._make(map(torch.tensor, candidates)),
            Ids._make(map(pad, (keys.item, keys.category, self.item_row[keys.item], category_row))),
            pad(np.searchsorted(COUNT_EDGES, keys.count)),
            pad(keys.time_partition(AGE_EDGES)),
            torch.stack([pad(axis) for axis in axes], 2),
            torch.arange(longest) < torch.from_numpy(keys.lengths)[:, None],
        )


class PaddedDINMP(DINMP):
    """A copy of `model`, which keeps only its head: that is plain PyTorch already."""

    def __init__(self, model: DINMP, attention: type[PaddedPartitionedAttention]) -> None:
        super().__init__(model.item.num_embeddings, model.category.num_embeddings, (), model.options)
        self.load_state_dict(model.state_dict())
        self.attention = attention(self.attention)  # type: ignore[assignment]

    def embed(self, ids: Ids) -> Tensor:
        item = embedding(ids.item_row, self.item.weight, padding_idx=0)
        rows = torch.cat([item, embedding(ids.category_row, self.category.weight, padding_idx=0)], 2)
        device = rows.device.type  # under autocast, everything that is made of these is then half as large
        return rows.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else rows

    def forward(self, batch: Any) -> Tensor:
        context: Any = self.context
        query, keys = self.embed(batch.candidates), self.embed(batch.keys)
        described = embedding(batch.count_bucket, context.count) + embedding(batch.age_bucket, context.age)
        described = described + embedding(batch.keys.category_row, context.category, padding_idx=0)
        bias = (context.theta(keys) * described).sum(2)[:, None]
        if self.match is not None:
            bias = bias + self.match[0] * (batch.candidates.item[:, :, None] == batch.keys.item[:, None])
            bias = bias + self.match[1] * (batch.candidates.category[:, :, None] == batch.keys.category[:, None])
        return self.head(batch, query, *self.attention(query, keys, batch.partition, batch.mask, bias))
