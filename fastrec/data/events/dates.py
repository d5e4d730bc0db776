"""Times that are written as dates. A date with no zone is in UTC."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.events.cells import where
from fastrec.data.events.errors import LogError
from fastrec.data.events.sources import Chunk
from fastrec.data.events.sources.chunk import quoted
from fastrec.data.events.sources.sql import select

ORDERS = {"day-first": "%d %m", "month-first": "%m %d"}
YEAR_LAST = r"^(?:[A-Za-z]+\.?,? )?(?P<first>\d\d?)[-/. ]+(?P<second>\d\d?)[-/. ]+(?P<year>\d{4}|\d\d)(?:\D|$)"

_PARTS = (
    r"^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*\.?,? )?"
    r"(\d{8}|\w+[-/., ]+\w+[-/., ]+\d{1,4})\.?"  # date
    r"(?:(?:[T_:]|,? +(?:AT )?)(\d\d?[:.]\d\d(?:[:.]\d\d(?:[.,]\d+)?)?|\d{6}|\d\d?) ?([AP]\.?M\.?)?)?"  # clock
    r" ?(?:Z|UTC|GMT)? ?(?:([+-](?:0?\d|1[0-4]))(?::?([0-5]\d))?)?(?: UTC)?$"  # zone
)
_DATES = ["%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d"]
_SHORT_DATES = ["%d %b %y", "%d %B %y", "%b %d %y", "%B %d %y"]  # apart, since %Y would read 24 as the year 24
_CLOCKS = ["%H:%M:%S", "%H:%M", "%H:%M:%S:%f", "%I:%M:%S%p", "%I:%M%p", "%I:%M:%S:%f%p", "%I%p"]
_SPELLED = r"""
WITH split AS (
    SELECT regexp_extract(upper(regexp_replace(translate(text, '年月日', '-- '), '[\s\p{Zs}]+', ' ', 'g')), $parts,
                          ['date', 'clock', 'half', 'hours', 'minutes']) AS part FROM source
), tidied AS (
    SELECT regexp_replace(regexp_replace(replace(part.date, 'SEPT ', 'SEP '), '(\d)(ST|ND|RD|TH)', '\1'),
                          '[-/., ]+', ' ', 'g') AS date,
           regexp_replace(regexp_replace(translate(part.clock, '.,', '::'), '(:\d{6})\d+', '\1'),
                          '^(\d\d)(\d\d)(\d\d)$', '\1:\2:\3')
               || replace(part.half, '.', '') AS clock,
           coalesce(try_cast(part.hours AS BIGINT), 0) * 60
               + coalesce(try_cast(part.hours[1] || part.minutes AS BIGINT), 0) AS zone_minutes
    FROM split
)
SELECT epoch_us(CASE WHEN regexp_matches(date, '\d{4}') THEN try_strptime(date, $dates::VARCHAR[])
                     ELSE try_strptime(date, $short_dates::VARCHAR[]) END)
       + CASE WHEN clock = '' THEN 0
              ELSE epoch_us(try_strptime(clock, $clocks::VARCHAR[])) - epoch_us(DATE '1900-01-01') END
       - zone_minutes * 60000000 AS time
FROM tidied
"""


def parse_iso(text: pa.Array) -> pa.Array | None:
    """Return microseconds if every value is ISO 8601, all with a zone or all without. This is the quick case."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            text.drop_null()[:1].cast(pa.timestamp("us", zone))  # a failing cast is slow, so one value goes first
            return text.cast(pa.timestamp("us", zone)).cast(pa.int64())
    return None


def parse_spelled(text: pa.Array, order: str | None) -> pa.Array:
    """Return microseconds, null where a value is no date. `order` is needed for the dates that match `YEAR_LAST`."""
    dates = [*_DATES, f"{ORDERS[order]} %Y"] if order else _DATES
    short_dates = [*_SHORT_DATES, f"{ORDERS[order]} %y"] if order else _SHORT_DATES
    return _each_distinct(_SPELLED, text, parts=_PARTS, dates=dates, short_dates=short_dates, clocks=_CLOCKS)


def parse_pattern(text: pa.Array, pattern: str) -> pa.Array:
    """Return microseconds, null where a value does not fit the strptime pattern."""
    try:
        return _each_distinct(
            "SELECT epoch_us(try_strptime(text, $pattern)) AS time FROM source", text, pattern=pattern
        )
    except pa.ArrowInvalid as error:
        raise LogError(f"--time-format {pattern!r} is not a valid pattern: {error}") from None


def _each_distinct(query: str, text: pa.Array, **parameters: object) -> pa.Array:
    encoded = pc.dictionary_encode(text)
    return select(query, encoded.dictionary, **parameters)["time"].combine_chunks().take(encoded.indices)


def settle_order(column: Iterable[tuple[Chunk, pa.Array]]) -> str:
    """Decide from a whole column whether its dates put the day or the month first, or refuse to guess."""
    examples: dict[str, str] = {}
    firsts: set[int] = set()  # of the dates with a two-digit year
    years: set[int] = set()
    for chunk, text in column:
        parts = pc.extract_regex(text, YEAR_LAST)
        rows = np.flatnonzero(where(parts.is_valid()))
        first, second, year = (field.cast(pa.int64()).to_numpy() for field in parts.take(rows).flatten())
        for finding, holds in (
            ("day-first", (first > 12) & (first <= 31) & (second <= 12)),
            ("month-first", (second > 12) & (second <= 31) & (first <= 12)),
            ("either", (first != second) & (np.maximum(first, second) <= 12)),
            ("short", year < 100),
        ):
            if finding not in examples and holds.any():
                row = rows[holds.argmax()]
                examples[finding] = f"{chunk.place(row)}: the date {quoted(text[row])}"
        firsts.update(np.unique(first[year < 100]))
        years.update(np.unique(year[year < 100]))

    orders = [order for order in ORDERS if order in examples]
    if len(orders) == 2:
        raise LogError(f"{examples['day-first']} has the day first, but {examples['month-first']} has the month first")
    if not orders and "either" in examples:
        raise LogError(
            f"{examples['either']} is ambiguous: every date fits both day first and month first. "
            "Give --time-format day-first or --time-format month-first"
        )
    # 24/03/13 may also start with its year, unless that would spread the log over more years than the other way.
    if years and orders != ["month-first"] and max(firsts) - min(firsts) <= max(years) - min(years):
        raise LogError(
            f"{examples['short']} is ambiguous: its year may stand first or last. "
            "Give --time-format day-first, or a pattern such as '%y/%m/%d %H:%M:%S'"
        )
    return orders[0] if orders else "day-first"
