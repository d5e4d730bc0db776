from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec import profile
from fastrec.data.events import DAY, EventLog, synthetic_log
from fastrec.models.din.options import parse_edges
from fastrec.profiling import partitions, sampling, trouble
from tests.support.plain_profile import PlainProfile

HOUR = DAY // 24


def log_of(rows, labelled=False):
    user, item, time, category, label = zip(*rows, strict=True)
    return EventLog.from_arrays(list(user), list(item), time, list(category), label=label if labelled else None)


def random_rows(labelled):
    rng = np.random.default_rng(0)
    return [
        (
            f"u{user}",
            f"i{item}",
            int(rng.integers(200)) * 12 * HOUR,
            f"c{item % 19}",
            not labelled or rng.random() < 0.7,
        )
        for user, length in enumerate([1, 2, 5, 19, 20, 21, 22, 25, 30, 33, 40, 49, 50, 51, 70, 160])
        for item in rng.zipf(1.3, length) % 60
    ]


def shares(fills):
    return [share for fill in fills for share in (fill.keys, fill.occupied)]


def assert_matches_definitions(rows, labelled):
    found, plain = profile(log_of(rows, labelled), measure=False), PlainProfile(rows)
    for lengths, histories in (found.per_user, list(plain.histories.values())), (found.at_sample_time, plain.visible):
        figures = asdict(lengths)
        for length, share in figures.pop("at_least"):
            assert share == pytest.approx(np.mean([len(history) >= length for history in histories]))
        assert figures == pytest.approx(plain.lengths(histories))
    for rung in found.truncation:
        assert asdict(rung) == pytest.approx(plain.truncation(rung.last))
    assert found.repeat_rate == pytest.approx(1 - len({row[:2] for row in plain.events}) / len(plain.events))
    assert asdict(found.by_item) == pytest.approx(plain.keying(1))
    assert (found.trouble.equal_times, found.trouble.duplicates) == (plain.repeated(0, 2), plain.repeated(0, 1, 2))

    for windows in found.partitions.default_windows, found.partitions.suggested_windows:
        edges = parse_edges(windows.edges)
        expected = plain.fill(lambda age, _, edges=edges: sum(age > edge for edge in edges), len(edges) + 1)
        assert shares(windows.fill) == pytest.approx(expected)
    if named := plain.frequent_categories():
        assert asdict(found.by_category) == pytest.approx(plain.keying(2))
        assert [fill.name for fill in found.partitions.groups] == [*named, "the rest"]
        expected = plain.fill(lambda _, category: [*named, category].index(category), len(named) + 1)
        assert shares(found.partitions.groups) == pytest.approx(expected)
    else:
        assert (found.by_category, found.partitions.groups, found.partitions.suggested_groups) == (None, [], 0)
    return found


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("block", [7, sampling.BLOCK])
def test_statistics_match_their_definitions(labelled, block, monkeypatch):
    for module in sampling, partitions, trouble:
        monkeypatch.setattr(module, "BLOCK", block)
    found = assert_matches_definitions(random_rows(labelled), labelled)
    assert [rung.last for rung in found.truncation] == [20, 50, 100, found.per_user.longest]
    assert 0 < found.truncation[0].returns_missed < 1
    assert "Sampling" not in str(found)


ROW = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from(["7", "007", "x", "y"]),
    st.integers(-2, 9).map(lambda days: days * DAY),
    st.sampled_from("pq"),
    st.booleans(),
)


@given(st.lists(ROW, min_size=1, max_size=60), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=60)
def test_small_logs_match_the_definitions(rows, labelled):
    rows = [(*row[:4], row[4] or not labelled or number == 0) for number, row in enumerate(rows)]
    assert "Recommendation" in str(assert_matches_definitions(rows, labelled))


def test_a_return_is_missed_only_beyond_the_last_n():
    def returning_after(user, others):
        return [(user, item, day * DAY, "c", True) for day, item in enumerate(["x", *map(str, range(others)), "x"])]

    found = profile(log_of(returning_after("seen", 19) + returning_after("missed", 20)), measure=False)
    assert [(rung.last, rung.returns_missed) for rung in found.truncation] == [(20, 0.5), (22, 0)]


def test_estimates_from_drawn_rows_are_close_and_declared(monkeypatch):
    log = synthetic_log(users=300, mean_history=100)
    exact = profile(log, measure=False)
    monkeypatch.setattr(sampling, "MOST_ROWS", 5000)
    monkeypatch.setattr(partitions, "MOST_EVENTS", 100_000)
    drawn = profile(log, measure=False)
    assert drawn.rows_drawn == 5000 and 100 < drawn.partitions.samples < 2000
    assert "figures at sample time on 5,000" in str(drawn)
    assert (drawn.per_user, drawn.trouble, drawn.repeat_rate) == (exact.per_user, exact.trouble, exact.repeat_rate)
    assert drawn.at_sample_time.longest == exact.at_sample_time.longest
    assert asdict(drawn.by_item) == pytest.approx(asdict(exact.by_item), rel=0.02)
    for estimate, rung in zip(drawn.truncation, exact.truncation, strict=True):
        assert asdict(estimate) == pytest.approx(asdict(rung), abs=0.03)


def test_far_off_times_are_counted_and_do_not_move_the_edges():
    rows = [(*row[:2], row[2] + 20_000 * DAY, *row[3:]) for row in random_rows(False)]
    strays = [("u0", "i1", 0, "c1", True), ("u1", "i1", 0, "c1", True), ("late", "i1", 40_000 * DAY, "c1", True)]
    clean, soiled = (profile(log_of(each), measure=False) for each in (rows, rows + strays))
    assert (clean.trouble.far_early, clean.trouble.far_late) == (0, 0)
    assert (soiled.trouble.far_early, soiled.trouble.far_late) == (2, 1)
    assert "2 rows back to 1970-01-01" in str(soiled)
    assert soiled.partitions.suggested_windows.edges == clean.partitions.suggested_windows.edges


@pytest.mark.parametrize("days", [0.01, 9, 3650])
def test_suggested_windows_follow_the_time_scale(days):
    fill = profile(synthetic_log(users=40, days=days), measure=False).partitions.suggested_windows.fill
    assert len(fill) >= 6 and all(window.keys > 0 for window in fill)
    assert fill[0].keys < 0.03 and 0.3 < fill[-1].keys < 0.7


def test_only_categories_with_a_hundredth_of_the_events_get_a_group():
    categories = ["a"] * 150 + ["b"] * 46 + ["c"] * 2 + ["d", "e"]
    rows = [("u", str(day), day * DAY, category, True) for day, category in enumerate(categories)]
    assert profile(log_of(rows), measure=False).partitions.suggested_groups == 3


def test_a_user_who_dominates_the_log_is_named():
    rows = [(str(user), "x", user, "c", True) for user in range(50)]
    rows += [("robot\x1b[2J", "x", time, "c", True) for time in range(200)]
    assert "The user 'robot\\x1b[2J' has 80% of all events" in str(profile(log_of(rows), measure=False))
