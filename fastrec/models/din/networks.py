"""DIN (Zhou et al., KDD 2018), and EDIN and DINMP (Zhao et al., arXiv 2104.06312)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.profiler import record_function

from fastrec.models.din.batch import Batch
from fastrec.models.din.layers import EMPTY, ContextScore, PartitionSelfAttention, WindowUnions
from fastrec.models.din.options import DinOptions
from fastrec.nn import PartitionedAttention, Rows

EMBEDDING_SPREAD = 0.05
MATCH_BONUS = 2.0  # at the start: from zero, Adam would need many steps to lift one key above hundreds


class DIN(nn.Module):
    """Pools the history with target attention, and maps [q, E, E ⊙ q, mass, features] to a click logit.

    `items`, `categories` and `features` are numbers of embedding rows. `options` is a `DinOptions`, or the name of a
    preset, which keywords may then change. With `sparse`, the item table has sparse gradients.
    """

    kind = "din"

    def __init__(
        self,
        items: int,
        categories: int = 1,
        features: Sequence[int] = (),
        options: DinOptions | str = "default",
        *,
        sparse: bool = False,
        **changes: Any,
    ) -> None:
        super().__init__()
        if isinstance(options, str):
            options = DinOptions.of(self.kind, options, **changes)
        elif changes or options.model != self.kind:
            raise ValueError(f"give either DinOptions made for {self.kind}, or a preset's name and keywords")
        self.options = options
        self.item = _embedding(items, options.item_dim, sparse)
        self.category = _embedding(categories, options.category_dim)
        self.features = nn.ModuleList(_embedding(rows, options.feature_dim) for rows in features)
        self.match = nn.Parameter(torch.full((2,), MATCH_BONUS)) if options.match else None  # item, category
        partitions, pools = self._add_parts(categories)
        self.attention = PartitionedAttention(
            options.dim, partitions, options.hidden, options.activation, options.softmax
        )
        width = options.dim + pools * (2 * options.dim + options.mass) + len(features) * options.feature_dim
        self.mlp = nn.Sequential()
        for inputs, outputs in pairwise([width, *options.head]):
            self.mlp.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.mlp.append(nn.Linear([width, *options.head][-1], 1))

    def _add_parts(self, categories: int) -> tuple[int, int]:
        """Add a subclass's own modules. Return the number of partitions, and of the pools that the head reads."""
        return 1, 1

    def forward(self, batch: Batch) -> Tensor:
        """Each candidate's logit [B, C]."""
        with record_function("fastrec.lookup"):
            query, keys = self.lookup(batch)
        with record_function("fastrec.attention"):
            pooled, lse = self.attend(batch, query, keys)
        with record_function("fastrec.head"):
            return self.head(batch, query, pooled, lse)

    def lookup(self, batch: Batch) -> tuple[Tensor, Rows]:
        """The candidates' embeddings [B, C, D], and the keys. Each table is read once."""
        rows = torch.cat([self.item(batch.item_rows), self.category.weight.index_select(0, batch.category_rows)], 1)
        samples = len(batch.offsets) - 1
        distinct, query = rows.split([len(rows) - samples * batch.candidates, samples * batch.candidates])
        keys = Rows(distinct, batch.key_index.long(), batch.offsets)
        return query.unflatten(0, (samples, batch.candidates)), keys

    def attend(self, batch: Batch, query: Tensor, keys: Rows) -> tuple[Tensor, ...]:
        """Each partition's pool [B, C, P, D] and log-sum-exp [B, C, P]."""
        bias = self.key_score(batch, keys)
        if self.match is not None:
            bias = _add_matches(bias, batch, self.match)
        partition = torch.zeros_like(batch.key_index, dtype=torch.int64) if batch.partition is None else batch.partition
        return self.attention(query, keys, partition, bias=bias, log_sum_exp=True)

    def key_score(self, batch: Batch, keys: Rows) -> Tensor | None:
        """What each key [N] adds to its score, whatever the candidate."""
        return None

    def head(self, batch: Batch, query: Tensor, pooled: Tensor, lse: Tensor) -> Tensor:
        """Each candidate's logit [B, C]."""
        pooled, lse = self.combine(pooled, lse)
        query = query.to(pooled.dtype)
        inputs = [query, pooled.flatten(2), (pooled * query[:, :, None]).flatten(2)]
        if self.options.mass:
            inputs.append(softplus(lse))
        for column, table in enumerate(self.features):
            inputs.append(table(batch.feature_rows[:, column, None]).expand(-1, batch.candidates, -1))
        return self.mlp(torch.cat([part.to(pooled.dtype) for part in inputs], 2)).squeeze(2)

    def combine(self, pooled: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From the partitions to the pools that the head reads."""
        return pooled, lse


class EDIN(DIN):
    """DIN on key-vectors, whose score also reads each key's count, age and category."""

    kind = "edin"

    def _add_parts(self, categories: int) -> tuple[int, int]:
        self.context = ContextScore(self.options.dim, categories, self.options.form)
        return 1, 1

    def key_score(self, batch: Batch, keys: Rows) -> Tensor:
        return self.context(keys.values, batch.category_rows[: len(keys.values)], keys.index, batch.buckets)


class DINMP(EDIN):
    """EDIN with each time window and each category group pooled on its own."""

    kind = "dinmp"

    def _add_parts(self, categories: int) -> tuple[int, int]:
        super()._add_parts(categories)
        options, windows = self.options, self.options.time_partitions
        partitions = pools = windows + options.category_partitions
        self.unions = None
        if options.windows == "nested":  # the widest of them is the whole history
            self.unions = WindowUnions(torch.ones(windows, windows, dtype=torch.bool).tril(), options.softmax)
        elif options.whole and windows > 1:
            self.unions = WindowUnions(torch.ones(1, windows, dtype=torch.bool), options.softmax)
            pools += 1
        self.mixer = PartitionSelfAttention(options.dim, pools) if options.combine == "attention" else None
        return partitions, pools

    def combine(self, pooled: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The unions of windows come first, then the disjoint windows unless they are nested, then the groups."""
        options, windows = self.options, self.options.time_partitions
        lse = lse.clamp(min=EMPTY)
        total = lse[:, :, :windows].logsumexp(2, keepdim=True) if options.weighted and options.softmax else None
        if self.unions is not None:
            united, united_lse = self.unions(pooled[:, :, :windows], lse[:, :, :windows])
            if options.windows == "nested":
                pooled, lse = pooled[:, :, windows:], lse[:, :, windows:]
            pooled, lse = torch.cat([united, pooled], 2), torch.cat([united_lse, lse], 2)
        if total is not None:
            pooled = pooled * (lse - total).exp().to(pooled.dtype)[..., None]
        if self.mixer is not None:
            pooled = self.mixer(pooled, lse < EMPTY / 2)
        return pooled, lse


MODELS = {model.kind: model for model in (DIN, EDIN, DINMP)}


def _embedding(rows: int, dim: int, sparse: bool = False) -> nn.Embedding:
    weight = torch.empty(rows, dim).normal_(std=EMBEDDING_SPREAD)
    weight[0] = 0  # the row of unseen ids, which training never reads
    return nn.Embedding.from_pretrained(weight, freeze=False, sparse=sparse)


def _add_matches(score: Tensor | None, batch: Batch, bonus: Tensor) -> Tensor:
    """score [N] -> [N, C]. Few pairs match, so the batch lists them."""
    shape = (len(batch.key_index), batch.candidates)
    matches = [pairs for pairs in (batch.same_item, batch.same_category) if pairs is not None]
    amounts = torch.cat([amount.expand(len(pairs)) for amount, pairs in zip(bonus, matches, strict=True)])
    added = bonus.new_zeros(shape[0] * shape[1]).scatter_add_(0, torch.cat(matches), amounts).view(shape)
    return added if score is None else added + score[:, None]
