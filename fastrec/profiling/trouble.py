"""Signs that a log is not what its owner thinks. Every row is counted."""

from dataclasses import dataclass

import numpy as np

from fastrec.data.events import DAY, EventLog
from fastrec.data.events.clock import time_text
from fastrec.profiling.sampling import BLOCK, Drawn, quantiles
from fastrec.training.din.periods import Periods

FAR = 3  # a time is far outside if it lies this many widths of the middle 80% of times beyond them


@dataclass(frozen=True)
class Trouble:
    equal_times: int  # rows with the user and time of an earlier row
    duplicates: int  # rows with its item too
    far_early: int
    far_late: int
    earliest: str
    latest: str
    uncategorised: int  # rows whose category is unknown
    busiest_user: str
    left_out: dict[str, int]  # rows of the source that are not in the log, by reason
    untrainable: str | None  # why `fastrec train` would refuse the log


def trouble(log: EventLog, drawn: Drawn) -> Trouble:
    rows = log.samples
    low, middle, high = quantiles(rows.time[drawn.rows], [0.1, 0.5, 0.9])
    margin = FAR * max(high - low, DAY)
    counts = np.zeros(5, np.int64)
    for begin in range(0, len(rows), BLOCK):
        block, joined = rows.take(slice(begin, begin + BLOCK)), rows.take(slice(begin, begin + BLOCK + 1))
        tied = (np.diff(joined.user) == 0) & (np.diff(joined.time) == 0)
        repeated = tied & (np.diff(joined.item) == 0)
        early, late = block.time < low - margin, block.time > high + margin
        unknown = block.category == log.unknown_category
        counts += [np.count_nonzero(found) for found in (tied, repeated, early, late, unknown)]
    equal_times, duplicates, far_early, far_late, uncategorised = counts.tolist()
    earliest, latest = int(rows.time.min()), int(rows.time.max())
    return Trouble(
        equal_times,
        duplicates,
        far_early,
        far_late,
        time_text(earliest),
        time_text(latest),
        uncategorised,
        log.users.decode([np.diff(log.offsets).argmax()])[0],
        dict(log.left_out),
        _untrainable(log, crowded_start=middle == earliest),
    )


def _untrainable(log: EventLog, crowded_start: bool) -> str | None:
    if log.labelled and len(log) == len(log.samples):
        return "every label is 1, and a model needs both 0 and 1: leave out --label"
    try:
        if crowded_start:  # otherwise the split cannot fail, and trying it would copy every time
            Periods.fit(log)
    except ValueError as error:
        return str(error)
    return None
