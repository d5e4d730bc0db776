"""The event index, built once per log: the order of events, and what lets one scan give key-vectors at any time."""

import numpy as np

from fastrec_kernels.cpu.jit import helper, jit, parallel, share_segments, task_count

NEVER = 2**31 - 1  # the next position of an event that has none


def group_by_user(user: np.ndarray, users: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the users' offsets, and the stable int32 order that sorts events by user."""
    offsets, order = np.zeros(users + 1, np.int64), np.empty(len(user), np.int32)
    _group_by_user(user, offsets, order)
    return offsets, order


@jit
def _group_by_user(user: np.ndarray, offsets: np.ndarray, order: np.ndarray) -> None:
    """A counting sort. Filling each user's range from its end leaves `offsets` at the starts."""
    for event in range(len(user)):
        offsets[user[event]] += 1
    for code in range(1, len(offsets)):
        offsets[code] += offsets[code - 1]
    for event in range(len(user) - 1, -1, -1):
        offsets[user[event]] -= 1
        order[offsets[user[event]]] = event


def sort_histories(
    offsets: np.ndarray, order: np.ndarray, time: np.ndarray, item: np.ndarray, category: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Sort each user's part of `order` stably by (time, item, category), and return those columns in that order."""
    longest = int(np.diff(offsets).max(initial=0))
    columns = np.empty_like(time), np.empty_like(item), np.empty_like(category)
    tasks = task_count(nanoseconds=50 * len(order))
    parallel(_sort_histories, tasks, offsets, longest, order, time, item, category, *columns)
    return columns


@jit
def _sort_histories(
    task: int,
    tasks: int,
    offsets: np.ndarray,
    longest: int,
    order: np.ndarray,
    time: np.ndarray,
    item: np.ndarray,
    category: np.ndarray,
    sorted_time: np.ndarray,
    sorted_item: np.ndarray,
    sorted_category: np.ndarray,
) -> None:
    records, spare = np.empty((longest, 3), np.int64), np.empty((longest, 3), np.int64)  # time, tie-break, event
    first_user, last_user = share_segments(offsets, task, tasks)
    for user in range(first_user, last_user):
        history = order[offsets[user] : offsets[user + 1]]
        for i in range(len(history)):
            event = history[i]
            records[i, 0], records[i, 1], records[i, 2] = time[event], (item[event] << 32) + category[event], event
        run = 1
        while run < len(history):
            _merge_runs(records, spare, len(history), run)
            records, spare, run = spare, records, 2 * run
        for i in range(len(history)):
            event = offsets[user] + i
            sorted_time[event], history[i] = records[i, 0], records[i, 2]
            sorted_item[event], sorted_category[event] = records[i, 1] >> 32, records[i, 1] & 0xFFFFFFFF


@helper
def _merge_runs(records: np.ndarray, merged: np.ndarray, length: int, run: int) -> None:
    for start in range(0, length, 2 * run):
        middle, stop = min(start + run, length), min(start + 2 * run, length)
        left, right = start, middle
        for out in range(start, stop):
            take_right = left == middle
            if left < middle and right < stop:
                earlier, tied = records[right, 0] < records[left, 0], records[right, 0] == records[left, 0]
                take_right = earlier | (tied & (records[right, 1] < records[left, 1]))
            source = right if take_right else left
            for column in range(3):
                merged[out, column] = records[source, column]
            right += take_right
            left += 1 - take_right


def index_events(offsets: np.ndarray, key: np.ndarray, keys: int) -> tuple[np.ndarray, np.ndarray]:
    """For each event: where the same user next touches its key (or `NEVER`), and the key's count so far."""
    next_same, count = np.empty(len(key), np.int32), np.empty(len(key), np.int32)
    latest = np.full((task_count(nanoseconds=5 * len(key)), keys), -1, np.int32)
    parallel(_index_events, len(latest), offsets, key, latest, next_same, count)
    return next_same, count


@jit
def _index_events(
    task: int,
    tasks: int,
    offsets: np.ndarray,
    key: np.ndarray,
    latest: np.ndarray,
    next_same: np.ndarray,
    count: np.ndarray,
) -> None:
    first_user, last_user = share_segments(offsets, task, tasks)
    for user in range(first_user, last_user):
        for event in range(offsets[user], offsets[user + 1]):
            previous = latest[task, key[event]]  # an earlier user's event lies below offsets[user]
            next_same[event], count[event], latest[task, key[event]] = NEVER, 1, event
            if previous >= offsets[user]:
                next_same[previous], count[event] = event, count[previous] + 1


def first_categories(
    item: np.ndarray, time: np.ndarray, category: np.ndarray, items: int, unknown: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's earliest category other than `unknown`, and that event's time. Events may come in any order."""
    first, since = np.full(items, unknown, np.int32), np.full(items, np.iinfo(np.int64).max)
    _first_categories(item, time, category, unknown, first, since)
    return first, since


@jit
def _first_categories(
    item: np.ndarray, time: np.ndarray, category: np.ndarray, unknown: int, first: np.ndarray, since: np.ndarray
) -> None:
    for event in range(len(item)):
        code = item[event]
        earlier = time[event] < since[code] or (time[event] == since[code] and category[event] < first[code])
        if earlier and category[event] != unknown:
            first[code], since[code] = category[event], time[event]
