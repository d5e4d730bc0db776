"""Which rows of a log are looked at: all of them, unless there are very many."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastrec.data.events import EventLog

MOST_ROWS = 2_000_000
BLOCK = 2**22  # rows that a pass over the whole log holds at once


def draw_rows(count: int, rng: np.random.Generator) -> np.ndarray:
    """Rising row numbers: every one, or a random one from each of `MOST_ROWS` equal stretches."""
    if count <= MOST_ROWS:
        return np.arange(count)
    edges = np.arange(MOST_ROWS + 1) * count // MOST_ROWS
    return rng.integers(edges[:-1], edges[1:])


def user_blocks(offsets: np.ndarray) -> Iterator[tuple[int, int]]:
    """Ranges of users with about `BLOCK` events each. A history is never cut."""
    firsts = np.searchsorted(offsets, np.arange(0, offsets[-1], BLOCK))
    return pairwise(np.unique([*firsts, len(offsets) - 1]).tolist())


def quantiles(values: np.ndarray, shares: list[float]) -> list[int]:
    """The smallest of the values that each share of them does not exceed."""
    return np.quantile(values, shares, method="inverted_cdf").tolist()


@dataclass(frozen=True)
class Drawn:
    """Rows of `log.samples`. Each sees the events `start:stop`, which its user had strictly before its time."""

    rows: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, log: EventLog, rng: np.random.Generator) -> "Drawn":
        rows = draw_rows(len(log.samples), rng)
        return cls(rows, *log.cuts(log.samples.user[rows], log.samples.time[rows]))

    @property
    def lengths(self) -> np.ndarray:
        return self.stop - self.start
