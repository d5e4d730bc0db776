"""Each sample's history strictly before its time: as key-vectors, or as the newest raw events."""

from typing import NamedTuple

import numpy as np

from fastrec_kernels.behavior.search import first_at_least
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, share_segments, task_count

# offsets, item, count, last time, category
Packed = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]


class Events(NamedTuple):
    """A log's arrays, with the `index_events` of the key to aggregate by."""

    offsets: np.ndarray
    item: np.ndarray
    time: np.ndarray
    category: np.ndarray
    next_same: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


def find_cuts(
    offsets: np.ndarray, time: np.ndarray, users: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop of the events that each sample may see. User -1 has none."""
    start, stop = np.zeros(len(users), np.int64), np.zeros(len(users), np.int64)
    parallel(_find_cuts, task_count(nanoseconds=100 * len(users)), offsets, time, users, times, start, stop)
    return start, stop


@jit
def _find_cuts(
    task: int,
    tasks: int,
    offsets: np.ndarray,
    time: np.ndarray,
    users: np.ndarray,
    times: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
) -> None:
    first, last = share(len(users), task, tasks)
    for sample in range(first, last):
        user = users[sample]
        if user >= 0:
            start[sample] = offsets[user]
            stop[sample] = first_at_least(time, offsets[user], offsets[user + 1], times[sample])


def key_vectors(events: Events, users: np.ndarray, times: np.ndarray, with_time: bool, with_category: bool) -> Packed:
    """Return each key's last visible event, in the events' order.

    An event before the cut is its key's last one exactly when the next one lies at or past the cut. So one scan
    counts a sample's keys, and a second picks them out, already sorted by last time.
    """
    order = np.argsort(users)  # samples of one user then find its events in the cache
    start, stop = find_cuts(events.offsets, events.time, users[order], times[order])
    work = offsets_of(stop - start)
    tasks = task_count(nanoseconds=work[-1] + 20 * len(users))
    sizes = np.empty(len(users), np.int64)
    parallel(_count_keys, tasks, work, order, start, stop, events.next_same, sizes)
    return _pack(events, work, order, start, stop, sizes, with_time, with_category)


def last_events(events: Events, users: np.ndarray, times: np.ndarray, n: int) -> Packed:
    """Return each sample's newest `n` visible events."""
    start, stop = find_cuts(events.offsets, events.time, users, times)
    start = np.maximum(start, stop - n)
    return _pack(events, offsets_of(stop - start), np.arange(len(users)), start, stop, stop - start, True, True)


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Return the int64 offsets of sequences of these sizes, laid end to end."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def _pack(
    events: Events,
    work: np.ndarray,
    order: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    sizes: np.ndarray,
    with_time: bool,
    with_category: bool,
) -> Packed:
    """Sample `order[i]` gets `sizes[order[i]]` of the events `start[i]:stop[i]`. `work` balances the threads."""
    offsets = offsets_of(sizes)
    item, count = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int32)
    last_time, category = np.empty(len(item) * with_time, np.int64), np.empty(len(item) * with_category, np.int32)
    tasks = task_count(nanoseconds=work[-1] + 2 * len(item))
    parallel(_fill, tasks, work, order, start, stop, *events[1:], offsets, item, count, last_time, category)
    return offsets, item, count, last_time if with_time else None, category if with_category else None


@jit
def _count_keys(
    task: int,
    tasks: int,
    work: np.ndarray,
    order: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    next_same: np.ndarray,
    sizes: np.ndarray,
) -> None:
    first, last = share_segments(work, task, tasks)
    for i in range(first, last):
        visible, cut, size = next_same[start[i] : stop[i]], np.int32(stop[i]), 0
        for event in range(len(visible)):
            size += visible[event] >= cut
        sizes[order[i]] = size


@jit
def _fill(
    task: int,
    tasks: int,
    work: np.ndarray,
    order: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    item: np.ndarray,
    time: np.ndarray,
    category: np.ndarray,
    next_same: np.ndarray,
    count: np.ndarray,
    offsets: np.ndarray,
    key_item: np.ndarray,
    key_count: np.ndarray,
    key_time: np.ndarray,
    key_category: np.ndarray,
) -> None:
    first, last = share_segments(work, task, tasks)
    for i in range(first, last):
        rows = slice(offsets[order[i]], offsets[order[i] + 1])
        chosen = key_count[rows]  # holds the events' positions until their counts replace them
        _choose_events(next_same, start[i], stop[i], chosen)
        items, times, categories = key_item[rows], key_time[rows], key_category[rows]
        for row in range(len(chosen)):
            event = np.uint32(chosen[row])
            items[row], chosen[row] = item[event], count[event]
            if len(key_time):  # a column that is not wanted is empty
                times[row] = time[event]
            if len(key_category):
                categories[row] = category[event]


@helper
def _choose_events(next_same: np.ndarray, start: int, stop: int, chosen: np.ndarray) -> None:
    if len(chosen) == stop - start:
        for row in range(len(chosen)):
            chosen[row] = start + row
        return
    # Whether an event is kept cannot be predicted, so each is written, and the row advances without a branch.
    event, filled = np.uint64(start), np.uint64(0)
    while filled < np.uint64(len(chosen)):
        chosen[filled] = event
        filled += np.uint64(next_same[event] >= stop)
        event += np.uint64(1)


def pad(values: np.ndarray, offsets: np.ndarray, length: int | None = None, side: str = "right") -> np.ndarray:
    """Lay packed rows out as [B, length, ...] with zeros on `side`. A longer sequence keeps its last rows."""
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    if length is not None and length < 0:
        raise ValueError(f"length must not be negative, but is {length}")
    if len(values) != offsets[-1]:
        raise ValueError(f"got {len(values)} values for {offsets[-1]} packed rows")
    lengths = np.diff(offsets)
    length = int(lengths.max(initial=0)) if length is None else length
    kept = np.minimum(lengths, length)
    if (kept < lengths).any():
        values = values[np.arange(len(values)) >= np.repeat(offsets[1:] - kept, lengths)]
    mask = np.arange(length) < kept[:, None]
    padded = np.zeros((len(lengths), length, *values.shape[1:]), values.dtype)
    padded[mask if side == "right" else mask[:, ::-1]] = values
    return padded
