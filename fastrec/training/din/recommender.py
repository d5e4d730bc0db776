"""A trained model beside a log: scores one user's candidates, rows of samples, or a whole period."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastrec.data.events import EventLog, KeyVectors, Vocabulary
from fastrec.data.events.clock import as_microseconds
from fastrec.data.events.vocabulary import UNKNOWN, as_text
from fastrec.files import PathLike
from fastrec.models.din import DIN, MODELS, Batch, BatchBuilder, Candidates, DinOptions, Tables
from fastrec.models.din.serving import serve
from fastrec.models.din.tables import rows_of
from fastrec.training.din.chunks import chunks, key_budget
from fastrec.training.din.metrics import click_metrics
from fastrec.training.run import Run
from fastrec.training.runtime import Runtime
from fastrec.training.transfer import to_device

EVALUATION_SEED = 0  # every model meets the same negatives
SAMPLES_PER_BATCH = {"cpu": 1024, "accelerator": 4096}
PAIRS_PER_CALL = 2**24  # of a key and a candidate
CANDIDATES_PER_CALL = 8192


class Recommender:
    """Every score reads only what the log holds strictly before the score's time. Ids may be unseen."""

    def __init__(self, model: DIN, builder: BatchBuilder, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.model, self.builder, self.log = model.to(self.runtime.device).eval(), builder, builder.log

    @classmethod
    def open(cls, run: Run | PathLike, log: EventLog, runtime: Runtime | None = None) -> "Recommender":
        """`log` gives the histories. It may be newer than the one that the run was trained on."""
        run = run if isinstance(run, Run) else Run.open(run)
        if run.model not in MODELS:
            raise ValueError(f"{run.path} holds a {run.model} model, not one of {', '.join(MODELS)}")
        options, tables = run.stored("options", DinOptions), Tables.open(run.path)
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
            model = MODELS[run.model](*tables.sizes, options)
        run.load_weights(model)
        return cls(model, BatchBuilder(log, options, tables), runtime)

    def score(
        self, user: Any, items: Any, time: Any, categories: Any = None, features: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """The click probability of each of `items`, for one user at one time. The history is read once."""
        users, times = self.log.users.encode([user]), as_microseconds(time)
        if len(times) != 1:
            raise ValueError(f"score takes one time, not {len(times)}: score_rows takes one for each item")
        candidates = self._candidates(items, categories, times[0])
        feature_rows = self._feature_rows({name: [value] for name, value in (features or {}).items()}, 1)
        keys = self.builder.history(users, times)
        step = min(max(PAIRS_PER_CALL // (len(keys.item) + 1), 1), CANDIDATES_PER_CALL)
        logits = np.empty(len(candidates.item), np.float32)
        for start in range(0, len(logits), step):
            some = Candidates._make(column[start : start + step] for column in candidates)
            logits[start : start + step] = self._rank(keys, some, feature_rows)
        return _probabilities(logits)

    def _rank(self, keys: KeyVectors, candidates: Candidates, feature_rows: np.ndarray) -> np.ndarray:
        if (logits := serve(self.model, self.builder, keys, candidates, feature_rows[0])) is not None:
            return logits
        batch = self.builder.from_keys(keys, Candidates._make(column[None] for column in candidates), feature_rows)
        with torch.inference_mode(), self.runtime.autocast():
            return self.model(to_device(batch, self.runtime.device))[0].float().cpu().numpy()

    def score_rows(
        self,
        users: Any,
        items: Any,
        times: ArrayLike,
        categories: Any = None,
        features: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """The click probability of each row of these equally long columns."""
        codes, times = self.log.users.encode(users), as_microseconds(times)
        _check_length("users", codes, len(items))
        _check_length("times", times, len(items))
        return self.score_codes(codes, items, times, categories, self._feature_rows(features or {}, len(codes)))

    def score_codes(
        self, users: np.ndarray, items: Any, times: np.ndarray, categories: Any, feature_rows: np.ndarray
    ) -> np.ndarray:
        """`score_rows`, for users given as the log's codes and features as their embedding rows."""
        candidates = self._candidates(items, categories, times)

        def build(rows: slice) -> Batch:
            some = Candidates._make(column[rows, None] for column in candidates)
            return self.builder(users[rows], times[rows], some, feature_rows[rows])

        return _probabilities(self._logits(build, users, times, "Scoring").ravel())

    def evaluate(self, rows: np.ndarray, pool: np.ndarray, description: str = "Evaluating") -> dict[str, float]:
        """Metrics on these rows of `log.samples`. A log with no labels draws a negative for each from `pool`."""
        samples = self.log.samples
        negatives = None if self.log.labelled else self.log.negatives(rows, pool, EVALUATION_SEED)

        def build(part: slice) -> Batch:
            return self.builder.from_rows(rows[part], None if negatives is None else negatives[part])

        users = samples.user[rows]
        logits = self._logits(build, users, samples.time[rows], description)
        labels = np.tile([True, False], len(rows)) if samples.label is None else samples.label[rows]
        return click_metrics(logits.ravel(), labels, users.repeat(logits.shape[1])) | {"samples": len(rows)}

    def _logits(
        self, build: Callable[[slice], Batch], users: np.ndarray, times: np.ndarray, description: str
    ) -> np.ndarray:
        most_samples = SAMPLES_PER_BATCH["cpu" if self.runtime.device.type == "cpu" else "accelerator"]
        budget = key_budget(self.builder.options, 2, self.runtime)
        parts = chunks(self.builder.most_keys(users, times), budget, most_samples)
        return self.runtime.infer(self.model, lambda numbers: build(parts[numbers[0]]), len(parts), 1, description)

    def _candidates(self, items: Any, categories: Any, times: ArrayLike) -> Candidates:
        """The run may know an item that this log does not hold, which is then found by its text."""
        items, log, tables = as_text(items), self.log, self.builder.tables
        item = log.items.encode(items)
        candidates = self.builder.candidates(item, log.category_of(item, times))
        if categories is not None:
            names = as_text(categories)
            _check_length("categories", names, len(item))
            named = names.is_valid().to_numpy(zero_copy_only=False)
            candidates.category[named] = log.categories.encode(names)[named]
            candidates.category_row[named] = rows_of(tables.categories, names)[named]
        if (absent := item < 0).any():
            candidates.item_row[absent] = rows_of(tables.items, items.filter(absent))
        return candidates

    def _feature_rows(self, given: Mapping[str, Any], count: int) -> np.ndarray:
        fitted: dict[str, Vocabulary] = self.builder.tables.features
        if given.keys() != fitted.keys():
            raise ValueError(f"the model reads the features {[*fitted]}, but was given {[*given]}")
        rows = np.empty((count, len(fitted)), np.int32)
        for column, (name, values) in enumerate(fitted.items()):
            _check_length(name, given[name], count)
            rows[:, column] = rows_of(values, as_text(given[name]).fill_null(UNKNOWN))
        return rows


def _check_length(name: str, column: Any, count: int) -> None:
    if len(column) != count:
        raise ValueError(f"{name} has {len(column):,} values, but there are {count:,} items")


def _probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits, dtype=np.float64))
