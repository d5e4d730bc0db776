"""The baseline: DIN in standard padded PyTorch.

It pads only to the batch's longest history, and has fastrec's own history lookup, head and sparse optimiser.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from fastrec.benchmarks.baselines.dinmp import Ids
from fastrec.benchmarks.baselines.target import PaddedPartitionedAttention
from fastrec.models.din import DIN, BatchBuilder, Candidates, DinOptions


class PaddedBatch(NamedTuple):
    candidates: int
    query: Ids  # [B, C]
    keys: Ids  # [B, L]
    mask: Tensor
    feature_rows: Tensor
    labels: Tensor | None


class PaddedBuilder(BatchBuilder):
    def __call__(  # type: ignore[override]
        self,
        users: np.ndarray,
        times: np.ndarray,
        candidates: Candidates,
        feature_rows: np.ndarray | None = None,
        labels: np.ndarray | None = None,
    ) -> PaddedBatch:
        with record_function("fastrec.batch"):
            history = self.history(users, times)
            longest = max(int(history.lengths.max()), 1)
            keys = self.candidates(history.pad(history.item, longest), history.pad(history.category, longest))
            wanted = candidates._replace(category=self.matching(candidates.category))
            if feature_rows is None:
                feature_rows = np.zeros((len(users), len(self.tables.features)), np.int32)
            return PaddedBatch(
                candidates.item.shape[1],
                Ids._make(map(torch.from_numpy, wanted)),
                Ids._make(map(torch.from_numpy, keys)),
                torch.arange(longest) < torch.from_numpy(history.lengths)[:, None],
                torch.from_numpy(feature_rows),
                None if labels is None else torch.from_numpy(labels),
            )


class PaddedDIN(DIN):
    """A copy of `model` that reads padded batches."""

    def __init__(self, model: DIN) -> None:
        features = [len(table.weight) for table in model.features]  # type: ignore[arg-type]
        super().__init__(len(model.item.weight), len(model.category.weight), features, model.options, sparse=True)
        self.load_state_dict(model.state_dict())
        self.attention = PaddedPartitionedAttention(self.attention)  # type: ignore[assignment]

    def lookup(self, batch: Any) -> tuple[Any, Any]:
        item = self.item(torch.cat([batch.query.item_row, batch.keys.item_row], 1).long())
        category = self.category(torch.cat([batch.query.category_row, batch.keys.category_row], 1))
        query, keys = torch.cat([item, category], 2).split([batch.candidates, batch.mask.shape[1]], 1)
        return query, keys

    def attend(self, batch: Any, query: Tensor, keys: Any) -> tuple[Tensor, ...]:
        bias = None
        if self.match is not None:
            bias = self.match[0] * (batch.query.item[:, :, None] == batch.keys.item[:, None])
            bias = bias + self.match[1] * (batch.query.category[:, :, None] == batch.keys.category[:, None])
        partition = torch.zeros_like(batch.keys.item)[:, :, None]
        return self.attention(query, keys, partition, batch.mask, bias)


def padded_bytes(options: DinOptions, positions: int, candidates: int, training: bool) -> int:
    """An estimate, from above, of the peak over that many padded positions."""
    widest, hidden = max(options.hidden), sum(options.hidden)
    # [q, k, q − k, q ⊙ k] and its parts; in training also every layer before and after its activation, and gradients.
    per_pair = 6 * options.dim + 2 * hidden + 2 * widest if training else 6 * options.dim + 2 * widest
    return 4 * positions * (4 * options.dim + candidates * per_pair)
