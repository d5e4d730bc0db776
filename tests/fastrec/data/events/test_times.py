"""Times in every ordinary spelling, and those that are ambiguous."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pytest

from fastrec.data.events import EventLog, LogError
from tests.support.logs import EVENTS, in_order, log_text, rows_of, write

pytest.importorskip("duckdb")

TIMES = [event[2] for event in EVENTS]
SECONDS = [(time - datetime(1970, 1, 1)) // timedelta(seconds=1) for time in TIMES]


def parsed(values, **options):
    """Read a time column, with one user a row so that the order is kept."""
    frame = {"user": [f"{row:03}" for row in range(len(values))], "item": [1] * len(values), "time": values}
    return [row[2] for row in rows_of(EventLog.read(frame, **options))]


def spelled(pattern, hours=0):
    zone = timezone(timedelta(hours=hours))
    return [(time + timedelta(hours=hours)).replace(tzinfo=zone).strftime(pattern) for time in TIMES]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M",
        "%Y-%m-%d %H:%M:%S.000000499 UTC",
        "%Y/%m/%d %H:%M:%S",
        "%Y年%m月%d日 %H:%M",
        "%d/%m/%Y %H:%M",
        "%d.%m.%y, %H.%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%m-%d-%y %I:%M\u202f%p",
        "%d-%b-%y %H:%M",
        "%A, %B %d, %Y at %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
        "%Y%m%d%H%M%S.0",
    ],
)
def test_spelled_dates(pattern):
    assert parsed(spelled(pattern)) == TIMES


@pytest.mark.parametrize("hours", [8, -5.5, -0.5])
def test_zones_are_applied(hours):
    assert parsed(spelled("%Y-%m-%d %H:%M:%S%z", hours)) == parsed(spelled("%d/%b/%Y:%H:%M:%S %z", hours)) == TIMES


def test_spellings_may_be_mixed():
    mixed = ["2023-05-02 08:05", "2023-05-09T02:30:00+02:00", "4th June 2023 12:15:00,25"]
    assert parsed(mixed) == [*TIMES[:2], TIMES[2].replace(microsecond=250_000)]


@pytest.mark.parametrize("kind", [int, float, str])
@pytest.mark.parametrize("scale", [1, 10**3, 10**6, 10**9])
def test_the_size_of_a_count_tells_its_unit(kind, scale):
    assert parsed([kind(seconds * scale) for seconds in SECONDS]) == TIMES


def test_numbers_that_are_not_counts_since_1970():
    days = [datetime(2023, 5, 2), datetime(2023, 12, 31)]
    assert parsed([20230502, 20231231]) == parsed([date(2023, 5, 2), date(2023, 12, 31)]) == days
    assert parsed([23050200, 23123100], time_format="%y%m%d%H") == days
    assert parsed(["45048", "45291.0"], time_format="excel") == days
    assert parsed([0, 90], time_format="s") == [datetime(1970, 1, 1), datetime(1970, 1, 1, 0, 1, 30)]


def test_outliers_take_the_unit_of_the_rest():
    assert parsed([*SECONDS, -60, 5]) == [*TIMES, datetime(1969, 12, 31, 23, 59), datetime(1970, 1, 1, 0, 0, 5)]


def test_the_option_settles_ambiguous_dates():
    assert parsed(["01/03/24"], time_format="day-first") == [datetime(2024, 3, 1)]
    assert parsed(["01/03/2024"], time_format="month-first") == [datetime(2024, 1, 3)]
    assert parsed(["24/03/01 9"], time_format="%y/%m/%d %H") == [datetime(2024, 3, 1, 9)]
    assert parsed(["2024-03-01"], time_format="%y/%m/%d %H") == [datetime(2024, 3, 1)]


def test_a_later_file_settles_the_order_of_an_earlier_one(tmp_path):
    for name, events in (("a.csv", EVENTS[:4]), ("b.csv", EVENTS[4:])):
        write(tmp_path / name, "A title\n" + log_text(time=lambda at: at.strftime("%m/%d/%Y %H:%M"), events=events))
    log = EventLog.read(tmp_path, category="category")
    assert (rows_of(log), log.left_out) == (in_order(EVENTS), {"title": 2})


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["01/01/2024", "01/03/2024"], {}, "row 1: the date '01/03/2024' is ambiguous.*--time-format day-first"),
        (["24/03/01", "24/04/17"], {}, "year may stand first or last"),
        (["13/03/2024", "03/14/2024"], {"skip_malformed": True}, "row 0.*day first, but.*row 1.*month first"),
        (["2024-02-28", "2024-02-30"], {}, "row 1: the time '2024-02-30' is not a date"),
        (["2024-02-28", "infinity"], {}, "row 1: the time 'infinity'"),
        (["2024-02-28 09:00 CST"], {}, "row 0: the time"),
        ([*SECONDS, SECONDS[0] * 1000], {}, "row 6: .* is not a count of s since 1970"),
        ([*(s * 1000 for s in SECONDS), SECONDS[0]], {}, "row 6: .* is not a count of ms since 1970"),
        ([*map(str, SECONDS), "n/a"], {}, "row 6: the time 'n/a'"),
        ([*map(float, SECONDS), float("inf")], {}, "row 6: the time 'inf'"),
        (["1.70928E+12"], {}, r"row 0: the time '1.70928E\+12' was rounded"),
        (np.float32(SECONDS), {}, "row 0: the time .* was rounded"),
        ([45048.5], {}, "too small to tell its unit.*'excel'"),
        ([True], {}, "holds bool"),
        (["2024"], {"time_format": "dmy"}, "--time-format takes"),
        (["2024"], {"time_format": "%Q"}, "not a valid pattern"),
    ],
)
def test_refusals(values, options, message):
    with pytest.raises(LogError, match=message):
        parsed(values, **options)
