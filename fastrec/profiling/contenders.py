"""The three models that are measured, and the batches and requests that they all get."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fastrec.benchmarks.steps import LEARNING_RATE
from fastrec.data.events import EventLog
from fastrec.models.din import DIN, DINMP, BatchBuilder, DinOptions, Tables
from fastrec.profiling.costs import FASTREC_DINMP, NAMES, PADDED_DIN
from fastrec.profiling.padded import PaddedBuilder, PaddedDIN, padded_bytes
from fastrec.profiling.sampling import Drawn
from fastrec.training import Runtime, Stepper
from fastrec.training.din.chunks import BYTES_PER_CHUNK, key_budget
from fastrec.training.transfer import to_device

BATCHES = 8


def click_loss(logits: Tensor, batch: Any) -> Tensor:
    return binary_cross_entropy_with_logits(logits.float(), batch.labels)


@dataclass(frozen=True)
class Contender:
    """A model, with the trainer's own step."""

    name: str
    model: DIN
    stepper: Stepper
    builder: BatchBuilder
    pool: np.ndarray  # the rows that lend negatives and candidates

    @property
    def runtime(self) -> Runtime:
        return self.stepper.runtime

    def reading(self, last: int | None) -> "Contender":
        """The same model on the newest `last` events. None is the whole history, which DINMP reads as key-vectors."""
        whole = 0 if self.name == FASTREC_DINMP else len(self.builder.log)
        builder = copy(self.builder)  # a new one would look every item up again
        builder.options = replace(builder.options, last=last or whole)
        return replace(self, builder=builder)

    def batch(self, rows: np.ndarray) -> Any:
        log = self.builder.log
        negatives = None if log.labelled else log.negatives(rows, self.pool, 0)
        return to_device(self.builder.from_rows(rows, negatives), self.runtime.device)

    def step(self, rows: np.ndarray) -> None:
        self.stepper(self.batch(rows))

    def score(self, row: int, donors: np.ndarray) -> Tensor:
        """Answer one request: the logits of the donors' items, for the user and at the time of the row."""
        samples, one = self.builder.log.samples, slice(row, row + 1)
        candidates = self.builder.candidates(samples.item[donors][None], samples.category[donors][None])
        batch = to_device(self.builder(samples.user[one], samples.time[one], candidates), self.runtime.device)
        with torch.no_grad(), self.runtime.autocast():
            return self.model(batch).cpu()

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """At most how many keys each row's history has."""
        samples = self.builder.log.samples
        return self.builder.most_keys(samples.user[rows], samples.time[rows])

    def positions(self, rows: np.ndarray) -> int:
        """How many positions the model reads of these rows' histories, padding included."""
        keys = self.keys(rows)
        return max(int(keys.max()) * len(rows) if self.name == PADDED_DIN else int(keys.sum()), 1)

    def bytes_needed(self, positions: int, candidates: int, training: bool) -> int:
        if self.name == PADDED_DIN:
            return padded_bytes(self.model.options, positions, candidates, training)
        return positions * BYTES_PER_CHUNK // key_budget(self.model.options, candidates, self.runtime)


def make_contenders(log: EventLog, drawn: Drawn, dinmp: DinOptions, runtime: Runtime, seed: int) -> list[Contender]:
    """Only the drawn rows' items get embedding rows, which bounds the tables of a very large log."""
    din, tables, pool = DinOptions.of("din"), Tables.fit(log, dinmp, drawn.rows), drawn.rows.astype(np.int32)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        plain = DIN(*tables.sizes, din, sparse=True)
        models = PaddedDIN(plain), plain, DINMP(*tables.sizes, dinmp, sparse=True)
    builders = PaddedBuilder(log, din, tables), BatchBuilder(log, din, tables), BatchBuilder(log, dinmp, tables)

    def stepper(model: DIN) -> Stepper:
        return Stepper(model, lambda model, batch: click_loss(model(batch), batch), LEARNING_RATE, runtime)

    parts = zip(NAMES, models, builders, strict=True)
    return [Contender(name, model, stepper(model), builder, pool) for name, model, builder in parts]


def typical_batches(by_length: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Batches of different rows, each with the whole log's spread of lengths, so that a few stand for an epoch.

    `by_length` holds rows in order of their histories' lengths.
    """
    middles = (2 * np.arange(size) + 1) * len(by_length) // (2 * size)
    return [rng.permutation(by_length[np.maximum(middles - shift, 0)]) for shift in range(BATCHES)]
