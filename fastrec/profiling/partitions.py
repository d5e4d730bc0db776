"""How full DINMP's time windows and category groups are, and which ones suit the log."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastrec.data.events import DAY, EventLog, KeyVectors
from fastrec.data.events.clock import SECOND
from fastrec.models.din.options import DinOptions, format_edges
from fastrec.profiling.sampling import BLOCK, Drawn, quantiles

MOST_SAMPLES, MOST_EVENTS = 20_000, 2**23  # of the histories whose key-vectors are built
MOST_WINDOWS, MOST_GROUPS = 8, 15
LEAST_GROUP = 0.01  # the share of events that earns a category its own group
ROUND_AGES = np.array(
    [SECOND // 1000, SECOND // 100, SECOND // 10]
    + [count * unit * SECOND for unit in (1, 60) for count in (1, 2, 5, 10, 15, 30)]
    + [hours * 3600 * SECOND for hours in (1, 2, 3, 6, 12)]
    + [days * DAY for days in (1, 2, 4, 7, 14, 30, 60, 90, 120, 180, 270, 365, 730, 1825, 3650)]
)


@dataclass(frozen=True)
class Fill:
    name: str
    keys: float  # its share of all keys
    occupied: float  # the share of samples that have a key in it


@dataclass(frozen=True)
class Windows:
    edges: str  # as --time-edges takes them
    fill: list[Fill]


@dataclass(frozen=True)
class Partitions:
    samples: int  # that the figures rest on
    default_windows: Windows
    suggested_windows: Windows
    groups: list[Fill]  # the most frequent categories, then the rest; none for a log with one category
    suggested_groups: int  # as --category-groups takes it


def partitions(log: EventLog, drawn: Drawn, rng: np.random.Generator) -> Partitions:
    chosen = rng.choice(len(drawn.rows), min(MOST_SAMPLES, len(drawn.rows)), replace=False)
    affordable = np.searchsorted(drawn.lengths[chosen].cumsum(), MOST_EVENTS, "right")
    rows = drawn.rows[chosen[: max(int(affordable), 1)]]
    keys = log.aggregate(log.samples.user[rows], log.samples.time[rows])
    windows = (_windows(keys, edges) for edges in (DinOptions().time_edges, suggest_edges(keys)))
    return Partitions(len(rows), next(windows), next(windows), *_groups(log, keys))


def suggest_edges(keys: KeyVectors) -> list[int]:
    """Round ages at which each window holds about twice the keys of the one before it.

    That resolves the recent past finely on any time scale. There are as many windows as leave the newest about one
    key a sample, and none is empty.
    """
    windows = min(int(np.log2(keys.lengths.mean() + 1)), MOST_WINDOWS)
    if windows < 2:
        return []
    ages = quantiles(keys.age, [(2**window - 1) / (2**windows - 1) for window in range(1, windows)])
    nearest = np.abs(np.log(np.divide.outer(ages, ROUND_AGES))).argmin(1)
    edges, held = [], 0
    for edge in ROUND_AGES[np.unique(nearest)].tolist():
        if held < (within := int(np.count_nonzero(keys.age <= edge))) < len(keys.age):
            edges.append(edge)
            held = within
    return edges


def _windows(keys: KeyVectors, edges: Sequence[int]) -> Windows:
    ages = [format_edges([edge]) for edge in edges]
    names = [*(f"to {age}" for age in ages), "older" if ages else "all"]
    return Windows(format_edges(edges), _fill(keys, np.searchsorted(np.array(edges, np.int64), keys.age), names))


def _groups(log: EventLog, keys: KeyVectors) -> tuple[list[Fill], int]:
    counts = np.zeros(len(log.categories), np.int64)
    for begin in range(0, len(log), BLOCK):
        counts += np.bincount(log.category[begin : begin + BLOCK], minlength=len(counts))
    frequent = np.argsort(-counts, kind="stable")[: min(MOST_GROUPS, int(np.count_nonzero(counts)) - 1)]
    if not len(frequent):
        return [], 0
    group = np.full(len(counts), len(frequent))
    group[frequent] = np.arange(len(frequent))
    fill = _fill(keys, keys.category_partition(group), [*log.categories.decode(frequent), "the rest"])
    return fill, int(np.count_nonzero(counts[frequent] >= LEAST_GROUP * len(log)))


def _fill(keys: KeyVectors, partition: np.ndarray, names: Sequence[str]) -> list[Fill]:
    samples = len(keys.lengths)
    cell = np.repeat(np.arange(samples) * len(names), keys.lengths)
    cell += partition
    counts = np.bincount(cell, minlength=samples * len(names)).reshape(samples, len(names))
    shares, occupied = counts.sum(0) / max(len(cell), 1), (counts > 0).mean(0)
    return [Fill(*fill) for fill in zip(names, shares.tolist(), occupied.tolist(), strict=True)]
