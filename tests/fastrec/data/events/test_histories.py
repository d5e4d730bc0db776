"""Batches from a log, against plain Python over its raw rows."""

import os
import pickle
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.data.events import DAY, EventLog, LogError, Vocabulary, synthetic_log
from tests.support.logs import Batches

quick = settings(derandomize=True, deadline=None, max_examples=40)
names = st.sampled_from(["7", "007", "10", "9", "é", "z"])
events = st.lists(st.tuples(st.sampled_from("abc"), names, st.integers(-3, 9), st.sampled_from("xyz")), max_size=50)
samples = st.lists(st.tuples(st.sampled_from("abcd"), st.integers(-4, 11)), max_size=8)


def build(rows):
    return EventLog.from_arrays(*([row[column] for row in rows] for column in range(4)))


def visible(rows, user, time):
    return sorted((at, item, category) for who, item, at, category in rows if who == user and at < time)


def expected_keys(history, key):
    """(last time, item, category, count) of each key's last event."""
    column = {"item": 1, "category": 2}[key]
    counts, last = Counter(event[column] for event in history), {event[column]: event for event in history}
    return sorted((*event, counts[name]) for name, event in last.items())


def unpack(log, kv):
    columns = kv.last_time.tolist(), log.items.decode(kv.item), log.categories.decode(kv.category), kv.count.tolist()
    keys = list(zip(*columns, strict=True))
    return [keys[start:stop] for start, stop in zip(kv.offsets, kv.offsets[1:], strict=False)]


def query(log, asked):
    return log.users.encode([user for user, _ in asked]), [time for _, time in asked]


@pytest.fixture(scope="module")
def log():
    return synthetic_log(users=200, items=2000, mean_history=150)


@quick
@given(events, samples, st.sampled_from(["item", "category"]))
def test_key_vectors_hold_exactly_the_past(rows, asked, key):
    log = build(rows)
    kv = log.aggregate(*query(log, asked), key=key)
    assert unpack(log, kv) == [expected_keys(visible(rows, *sample), key) for sample in asked]
    start, stop = log.cuts(*query(log, asked))
    assert (stop - start).tolist() == [len(visible(rows, *sample)) for sample in asked]


@quick
@given(events, samples, st.integers(1, 6))
def test_last_events_are_the_newest_visible_ones(rows, asked, n):
    log = build(rows)
    found = [[key[:3] for key in keys] for keys in unpack(log, log.last_events(*query(log, asked), n))]
    assert found == [visible(rows, *sample)[-n:] for sample in asked]


@quick
@given(events, samples, st.sets(st.integers(1, 12), max_size=4).map(sorted))
def test_time_windows_go_by_age(rows, asked, edges):
    log = build(rows)
    kv = log.aggregate(*query(log, asked))
    window = [sum(age > edge for edge in edges) for age in kv.age]
    assert kv.time_partition(edges).tolist() == window
    for nested in (False, True):
        start, stop = kv.time_windows(edges, nested)
        for sample, w in np.ndindex(len(asked), len(edges) + 1):
            own = range(kv.offsets[sample], kv.offsets[sample + 1])
            inside = [row for row in own if window[row] == w or (nested and window[row] < w)]
            assert list(range(start[sample, w], stop[sample, w])) == inside


@quick
@given(st.data())
def test_row_order_changes_nothing(data):
    row = st.tuples(st.sampled_from("ab"), st.sampled_from("pq"), st.integers(0, 1), *[st.integers(0, 1)] * 3)
    rows = data.draw(st.lists(row, min_size=1, max_size=30))
    logs = []
    for order in (rows, data.draw(st.permutations(rows))):
        user, item, time, category, label, slot = zip(*order, strict=True)
        logs.append(EventLog.from_arrays(user, item, time, category, label=label, features={"slot": slot}))
    np.testing.assert_equal(vars(logs[0].samples), vars(logs[1].samples))
    np.testing.assert_equal(logs[0].item_category, logs[1].item_category)
    found = logs[0].samples
    slots = logs[0].features["slot"].decode(found.features[:, 0]).astype(int)
    assert Counter(zip(found.time, found.label, slots, strict=True)) == Counter((r[2], r[4], r[5]) for r in rows)


def test_a_large_batch_on_two_threads_matches_numpy(log):
    rows = np.random.default_rng(0).integers(0, len(log), 4000)
    users, times = log.samples.user[rows], log.time[rows]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        kv = log.aggregate(users, times)
    finally:
        torch.set_num_threads(threads)
    for sample in range(0, 4000, 13):
        own = slice(*kv.offsets[sample : sample + 2])
        past = (log.samples.user == users[sample]) & (log.time < times[sample])
        items, counts = np.unique(log.item[past], return_counts=True)
        assert sorted(zip(kv.item[own], kv.count[own], strict=True)) == list(zip(items, counts, strict=True))


def test_one_history_of_a_million_events_is_whole():
    time = np.random.default_rng(0).permutation(1_000_000)
    log = EventLog.from_arrays(np.zeros_like(time), time % 1000, time)
    kv = log.aggregate([0, 0], [10**6, 500])
    assert kv.lengths.tolist() == [1000, 500]
    assert kv.count.tolist() == [1000] * 1000 + [1] * 500
    assert kv.last_time.tolist() == [*range(999_000, 10**6), *range(500)]


def test_smaller_forms_leave_columns_out(log):
    asked = [3, -1, 5], np.datetime64("2024-09-01")
    full, timed, counted = (log.aggregate(*asked, form=form) for form in ("full", "time", "count"))
    np.testing.assert_equal((timed.item, timed.count, timed.last_time), (full.item, full.count, full.last_time))
    np.testing.assert_equal((counted.item, counted.count), (full.item, full.count))
    with pytest.raises(AttributeError, match='form="full"'):
        timed.category_partition([0])
    with pytest.raises(AttributeError, match='form="time"'):
        counted.time_partition([DAY])
    assert counted.padded().last_time is None


def test_padded_output_and_category_groups(log):
    kv = log.aggregate([3, -1, 5], np.datetime64("2024-09-01"))
    padded = kv.padded(side="left")
    assert padded.mask.sum(axis=1).tolist() == kv.lengths.tolist()
    assert padded.mask[:, -1].tolist() == [True, False, True]
    for name in ("item", "count", "last_time", "category"):
        np.testing.assert_equal(getattr(padded, name)[padded.mask], getattr(kv, name))
    np.testing.assert_equal(kv.category_partition(np.arange(len(log.categories)) % 3), kv.category % 3)
    np.testing.assert_equal(kv.time_partition([timedelta(days=30)]), kv.age > 30 * DAY)


def test_every_type_of_time_means_the_same(log):
    at = datetime(2024, 6, 1, 12, tzinfo=UTC)
    east = at.astimezone(timezone(timedelta(hours=8)))
    for times in ([at], [east], np.array(["2024-06-01T12"], "datetime64[ns]"), [1_717_243_200_000_000]):
        assert log.aggregate([0], times).times.tolist() == [1_717_243_200_000_000]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log: log.aggregate([200], [0]), "from -1 to 199"),
        (lambda log: log.aggregate([-2], [0]), "from -1 to 199"),
        (lambda log: log.aggregate(["ann"], [0]), "encode"),
        (lambda log: log.aggregate([0, 1], [0]), "2 codes but 1 time"),
        (lambda log: log.aggregate([0], [1.5]), "float64"),
        (lambda log: log.aggregate([0], np.array(["NaT"], "datetime64[s]")), "NaT"),
        (lambda log: log.aggregate([0], [0], key="brand"), "brand"),
        (lambda log: log.aggregate([0], [0], form="all"), "all"),
        (lambda log: log.aggregate([0], [0]).time_partition([5, 5]), "rising"),
        (lambda log: log.last_events([0], [0], -1), "negative"),
        (lambda log: log.negatives([0], [len(log)], 0), "outside"),
        (lambda log: log.negatives([0], [], 0), "not empty"),
        (lambda log: log.negatives([-1], [0], 0), "from 0"),
        (lambda log: EventLog.from_arrays([1, 2], [1], [0, 0]), "item has 1 value,"),
        (lambda log: EventLog.from_arrays([1, None], [1, 2], [0, 0]), "missing"),
        (lambda log: EventLog.from_arrays([1], [1], [0], label=[5]), "0 or 1"),
    ],
)
def test_bad_arguments_are_refused_before_a_kernel_sees_them(log, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(log)


def test_a_log_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("fastrec.data.events.errors.MAX_ROWS", 2)
    with pytest.raises(LogError, match="at least 3 rows, and the limit is 2"):
        EventLog.from_arrays([1] * 3, [1] * 3, [1] * 3)


def test_histories_of_a_labelled_log_hold_the_positives():
    log = EventLog.from_arrays(list("aaab"), list("pqrp"), [1, 2, 3, 1], label=[1, 0, 1, 0])
    kv = log.aggregate([0, 1], 9)
    assert (log.items.decode(kv.item).tolist(), kv.lengths.tolist()) == (["p", "r"], [2, 0])
    assert (len(log), log.samples.label.tolist()) == (2, [True, False, True, False])


def test_an_item_has_no_category_before_its_first_event():
    log = EventLog.from_arrays(list("aaa"), list("ppp"), [5, 3, 9], ["old", None, "new"])
    found = log.category_of([0, 0, 0, -1], [5, 6, 99, 99])
    assert log.categories.decode(found).tolist() == ["unknown", "old", "old", "unknown"]


def test_negatives_avoid_only_the_basket_and_follow_the_pool():
    # Rows 0 and 1 are a's history; the other 2,000 are one basket of item "now".
    log = EventLog.from_arrays(
        ["a"] * 2002 + ["b"] * 4, ["old"] * 2 + ["now"] * 2000 + ["new"] * 3 + ["out"], [0] * 2 + [1] * 2004
    )
    rows, pool = np.arange(2, 2002), np.array([0, 2, 3, 2002, 2003, 2004])
    drawn = log.negatives(rows, pool, seed=1)
    counts = Counter(log.items.decode(log.item[drawn]))
    assert set(counts) == {"old", "new"}
    assert abs(counts["old"] / 2000 - 0.25) < 0.04
    np.testing.assert_equal(log.negatives(rows[::-7], pool, seed=1), drawn[::-7])
    assert (log.negatives(rows, pool, seed=2) != drawn).mean() > 0.5
    assert log.negatives([2], [3], seed=1).tolist() == [3]  # with no other choice, drawing still ends


@quick
@given(st.lists(st.text(max_size=3)), st.lists(st.none() | st.text(max_size=3)))
def test_a_code_is_the_rank_of_its_id(ids, wanted):
    vocabulary, ranked = Vocabulary.of(ids), sorted(set(ids))
    assert vocabulary.decode(np.arange(len(ranked))).tolist() == ranked
    asked = ids + wanted
    assert vocabulary.encode(asked).tolist() == [ranked.index(name) if name in ranked else -1 for name in asked]


def test_numbers_are_ids_by_their_digits():
    vocabulary = Vocabulary.of(["007", "1000000000000000", "7", str(2**70)])
    assert vocabulary.encode([7, 2**70, "007", None]).tolist() == [3, 2, 0, -1]
    assert vocabulary.encode(np.array([7.0, 1e15, np.nan])).tolist() == [3, 1, -1]
    with pytest.raises(LogError, match="rounded"):
        vocabulary.encode(np.array([2**24 + 1], np.float32))


def test_the_synthetic_log_is_seeded_and_has_signal(log):
    np.testing.assert_equal(synthetic_log(users=200, items=2000, mean_history=150).item, log.item)
    assert len(synthetic_log(users=200, items=2000, mean_history=150, seed=1)) != len(log)
    assert 0.3 < (log.running_count > 1).mean() < 0.55
    assert np.diff(log.offsets).max() > 5 * np.median(np.diff(log.offsets))

    labelled = synthetic_log(users=200, items=2000, mean_history=150, labelled=True)
    rows = labelled.samples.take(slice(None, None, 11))
    keys = labelled.aggregate(rows.user, rows.time).padded()
    seen = (keys.mask & (keys.item == rows.item[:, None])).any(axis=1)
    assert seen[rows.label].mean() > 2 * seen[~rows.label].mean()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"])
def test_data_loader_workers_build_the_same_batches(log, tmp_path, method):
    log.save(tmp_path / "store")
    stored = EventLog.open(tmp_path / "store")
    assert len(pickle.dumps(stored)) < 1000
    expected = [Batches(log)[number] for number in range(2)]  # the parent's threads have run before the fork
    loader = torch.utils.data.DataLoader(
        Batches(stored), None, num_workers=1, timeout=600, multiprocessing_context=method
    )
    np.testing.assert_equal([tuple(part.numpy() for part in batch) for batch in loader], expected)
