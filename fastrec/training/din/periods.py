"""The split of a log by time: 80% of its rows for training, then 10% for validation and 10% for the test."""

from typing import NamedTuple

import numpy as np

from fastrec.data.events import EventLog
from fastrec.data.events.clock import time_text

PERIODS = ("train", "validation", "test", "all")


class Periods(NamedTuple):
    """When each later period starts. Rows with equal times stay together, and a run keeps its boundaries."""

    validation: int
    test: int

    @classmethod
    def fit(cls, log: EventLog) -> "Periods":
        times = log.samples.time
        if not len(times):
            raise ValueError("the log has no rows")
        places = [len(times) * 8 // 10, len(times) * 9 // 10]
        periods = cls(*np.partition(times, places)[places].tolist())
        if periods.validation == times.min():
            raise ValueError(
                f"over 80% of the log's rows have its first time, {time_text(periods.validation)}, "
                "so a split by time leaves none to train on: check --time"
            )
        return periods

    def rows(self, log: EventLog, period: str) -> np.ndarray:
        """The period's rows of `log.samples`."""
        check_period(period)
        lowest, highest = np.iinfo(np.int64).min, np.iinfo(np.int64).max
        starts = (lowest, *self, lowest)
        stops = (*self, highest, highest)
        start, stop = starts[PERIODS.index(period)], stops[PERIODS.index(period)]
        times = log.samples.time
        return np.flatnonzero((times >= start) & (times < stop)).astype(np.int32)

    def describe(self) -> str:
        return f"validation from {time_text(self.validation)}, test from {time_text(self.test)} UTC"


def check_period(period: str) -> None:
    if period not in PERIODS:
        raise ValueError(f"unknown period {period!r}: choose one of {', '.join(PERIODS)}")
