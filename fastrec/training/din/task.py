"""What the shared trainer needs to train DIN, EDIN or DINMP on a log."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fastrec.data.events import EventLog
from fastrec.models.din import DIN, MODELS, Batch, BatchBuilder, DinOptions, Tables
from fastrec.training.din.chunks import chunks, key_budget
from fastrec.training.din.periods import Periods
from fastrec.training.din.recommender import Recommender
from fastrec.training.run import checksum, write_json
from fastrec.training.runtime import Runtime
from fastrec.training.step import Parts

SOURCE_FILE = "source.json"
# Unless told otherwise, a validation reads about this many keys, from between this few and this many samples.
VALIDATION_KEYS, VALIDATION_SAMPLES = 2**26, (256, 50_000)


class DinTask:
    """A sample is a row of the training period. Without labels it is a positive, and gets one negative an epoch.

    `source` says how the log was read, and is kept in the run for `evaluate` and `predict`. `runtime` is where it
    will be trained, which decides how much of a batch fits in memory.
    """

    monitor: str | None = "auc"

    def __init__(
        self,
        log: EventLog,
        options: DinOptions,
        source: dict[str, Any] | None = None,
        validation_samples: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        if validation_samples is not None and validation_samples < 1:
            raise ValueError(f"validation samples must be positive, not {validation_samples}")
        self.log, self.name, self.source = log, options.model, source or {}
        self.periods = Periods.fit(log)
        self.rows, self.validation_rows = (self.periods.rows(log, period) for period in ("train", "validation"))
        self.samples, self.validation_samples = len(self.rows), validation_samples
        labels = log.samples.label
        if labels is not None and (kinds := np.unique(labels[self.rows])).size < 2:
            raise ValueError(
                f"every label of the training period is {int(kinds[0])}, and a model needs both 0 and 1. "
                "For a log of positives only, leave out --label"
            )
        self.tables = Tables.fit(log, options, self.rows)
        groups, categories = options.category_groups, len(self.tables.categories)
        if options.model == "dinmp" and isinstance(groups, int) and groups >= categories:  # some would stay empty
            options = replace(options, category_groups=categories - 1)
            self.tables = Tables.fit(log, options, self.rows)
        self.options, self.builder = options, BatchBuilder(log, options, self.tables)
        self.key_budget = key_budget(options, 1 if log.labelled else 2, runtime or Runtime())
        self.config = {"options": asdict(options), "periods": self.periods._asdict(), "data": _fingerprint(log)}

    def build_model(self) -> DIN:
        return MODELS[self.name](*self.tables.sizes, self.options, sparse=True)

    def write_assets(self, folder: Path) -> None:
        self.tables.save(folder)
        write_json(folder / SOURCE_FILE, self.source)

    def batch(self, samples: np.ndarray, seed: int) -> Batch | Parts:
        """In parts, whose gradients add up, if the histories are too long to hold at once."""
        rows = self.rows[samples]
        parts = chunks(self._most_keys(rows), self.key_budget, len(rows))
        if len(parts) > 1:
            return Parts(lambda some: self._collate(some, seed), [rows[part] for part in parts])
        return self._collate(rows, seed)

    def _collate(self, rows: np.ndarray, seed: int) -> Batch:
        return self.builder.from_rows(rows, None if self.log.labelled else self.log.negatives(rows, self.rows, seed))

    def loss(self, model: Any, batch: Batch) -> Tensor:
        assert batch.labels is not None
        return binary_cross_entropy_with_logits(model(batch).float(), batch.labels)

    def validate(self, model: Any, runtime: Runtime) -> dict[str, float]:
        """On the same random part of the validation period each time."""
        pool = self.validation_rows
        if not len(pool):
            return {}
        count = min(self.validation_samples or VALIDATION_SAMPLES[1], len(pool))
        rows = np.random.default_rng(0).choice(pool, count, replace=False)
        if self.validation_samples is None:
            affordable = np.searchsorted(self._most_keys(rows).cumsum(), VALIDATION_KEYS)
            rows = rows[: max(affordable, VALIDATION_SAMPLES[0])]
        return Recommender(model, self.builder, runtime).evaluate(np.sort(rows), pool, "Validating")

    def _most_keys(self, rows: np.ndarray) -> np.ndarray:
        return self.builder.most_keys(self.log.samples.user[rows], self.log.samples.time[rows])


def _fingerprint(log: EventLog) -> dict[str, int]:
    columns = [column for column in vars(log.samples).values() if column is not None]
    return {"rows": len(log.samples), "checksum": checksum(*columns)}
