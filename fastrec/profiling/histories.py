"""How long histories are, what the last N events keep of them, and how far keying shrinks them."""

from dataclasses import dataclass

import numpy as np

from fastrec.data.events import EventLog
from fastrec.data.events.clock import SECOND
from fastrec.profiling.sampling import Drawn, draw_rows, quantiles, user_blocks
from fastrec_kernels import behavior

CURVE_POINTS = 80


@dataclass(frozen=True)
class Lengths:
    mean: float
    median: int
    p90: int
    p99: int
    longest: int
    empty: float
    at_least: list[tuple[int, float]]  # a length, and the share of histories that reach it


@dataclass(frozen=True)
class Truncation:
    """What a model that reads only the newest `last` events gets."""

    last: int
    events_kept: float | None  # of all the events that the samples can see
    padding: float  # of a [samples, last] array
    returns_missed: float | None  # of the returns to an item, those where it had left the last events
    active_span_seconds: float  # the median time that the last events span, among the users who have that many
    quiet_span_seconds: float


@dataclass(frozen=True)
class Keying:
    """One row for each distinct item, or category, of a history."""

    pairs: int  # distinct (user, key) pairs
    compression: float  # events for each pair
    keys_per_sample: float
    compression_at_sample_time: float | None


def user_lengths(log: EventLog) -> Lengths:
    lengths = np.diff(log.offsets)
    return _describe(lengths, int(lengths.max()))


def sample_lengths(log: EventLog, drawn: Drawn) -> Lengths:
    """The longest is exact even where rows were drawn, since it belongs to some user's last row."""
    users = np.arange(len(log.users), dtype=np.int32)
    last_rows = np.searchsorted(log.samples.user, users, "right") - 1
    start, stop = log.cuts(log.samples.user[last_rows], log.samples.time[last_rows])
    return _describe(drawn.lengths, int((stop - start).max()))


def _describe(lengths: np.ndarray, longest: int) -> Lengths:
    points = np.unique(np.geomspace(1, max(longest, 1), CURVE_POINTS).round().astype(int))
    reaching = (len(lengths) - np.searchsorted(np.sort(lengths), points)) / len(lengths)
    median, p90, p99 = quantiles(lengths, [0.5, 0.9, 0.99])
    curve = list(zip(points.tolist(), reaching.tolist(), strict=True))
    return Lengths(float(lengths.mean()), median, p90, p99, longest, float((lengths == 0).mean()), curve)


def truncations(log: EventLog, drawn: Drawn, rng: np.random.Generator) -> list[Truncation]:
    """For N = 20, 50, 100, 200, 500 ... and the longest history."""
    visible, depths, longest = drawn.lengths, _return_depths(log, rng), int(np.diff(log.offsets).max())
    rungs = [step * 10**power for power in range(1, 10) for step in (2, 5, 10)]
    found = []
    for last in [*(rung for rung in rungs if rung < longest), longest]:
        kept = int(np.minimum(visible, last).sum())
        missed = _ratio(int(np.count_nonzero(depths > last)), len(depths))
        padding = 1 - kept / (last * len(visible))
        found.append(Truncation(last, _ratio(kept, visible.sum()), padding, missed, *_spans(log, last)))
    return found


def _return_depths(log: EventLog, rng: np.random.Generator) -> np.ndarray:
    """For each return to an item: how many of the newest events a model must read to see its previous touch.

    Every return is the `next_same` of exactly one event, so drawing events draws returns evenly.
    """
    earlier = draw_rows(len(log), rng)
    earlier = earlier[log.next_same[earlier] != behavior.NEVER]
    times = log.time[log.next_same[earlier]]
    is_return = times > log.time[earlier]  # a second row at the same moment is a duplicate
    earlier, times = earlier[is_return], times[is_return]
    users = np.searchsorted(log.offsets, earlier, "right") - 1
    return log.cuts(users, times)[1] - earlier


def _spans(log: EventLog, last: int) -> tuple[float, float]:
    """Of the users with at least `last` events: for the tenth with the most, and for the tenth with the fewest."""
    lengths = np.diff(log.offsets)
    ends, lengths = log.offsets[1:][lengths >= last], lengths[lengths >= last]
    seconds = (log.time[ends - 1] - log.time[ends - last]) / SECOND
    fewest, most = quantiles(lengths, [0.1, 0.9])
    return float(np.median(seconds[lengths >= most])), float(np.median(seconds[lengths <= fewest]))


def keying(log: EventLog, drawn: Drawn, by_category: bool) -> Keying:
    """Counts first touches a block of users at a time, since the log's own category index takes 8 bytes an event."""
    pairs = keys = 0
    for first, after in user_blocks(log.offsets):
        begin, end = log.offsets[first], log.offsets[after]
        count = log.running_count[begin:end]
        if by_category:
            offsets = log.offsets[first : after + 1] - begin
            offsets.flags.writeable = False  # like the log's own, so that Numba compiles nothing new
            count = behavior.index_events(offsets, log.category[begin:end], len(log.categories))[1]
        keys_before = np.r_[0, np.cumsum(count == 1)]
        inside = slice(*np.searchsorted(drawn.start, [begin, end]))
        pairs += int(keys_before[-1])
        keys += int((keys_before[drawn.stop[inside] - begin] - keys_before[drawn.start[inside] - begin]).sum())
    return Keying(pairs, len(log) / pairs, keys / len(drawn.rows), _ratio(drawn.lengths.sum(), keys))


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
