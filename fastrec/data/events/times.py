"""A log's time column, however it is typed or spelled, as microseconds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.events import dates
from fastrec.data.events.cells import Fault, cells, matching, missing, where
from fastrec.data.events.clock import DAY, SECOND
from fastrec.data.events.errors import LogError
from fastrec.data.events.sources import Chunk, Request, Source
from fastrec.data.events.sources.chunk import listed, quoted
from fastrec.data.events.vocabulary import TEXT

# Microseconds in a unit, and at its zero.
UNITS = {
    "s": (SECOND, 0),
    "ms": (1000, 0),
    "us": (1, 0),
    "ns": (0.001, 0),
    "days": (DAY, 0),
    "excel": (DAY, int(np.datetime64("1899-12-30", "us").astype(np.int64))),
}
# The count in each unit at 3 March 1973. Up to the year 5138, a count's size tells its unit.
SMALLEST_COUNT = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}
# Dates such as 20240301, by their number of digits.
COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?$"
EARLIEST, LATEST = (int(np.datetime64(year, "us").astype(np.int64)) for year in ("0001", "10000"))
INTEGER = r"^-?(\d{1,18}|[1-8]\d{18})$"
NUMBER = r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$"
SHORTENED = r"^\d([.,]\d{1,5})?E\+\d\d$"  # as a spreadsheet saves a long number: 1.70928E+12
PROBE = 1000  # values of a file that decide whether its times are numbers, and in which unit

Parser = Callable[[pa.Array], pa.Array]


class TimeColumn:
    """Parses chunk after chunk. What a number means is settled once a file, and a date's order once a source."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request = source, request
        self._name, self._format = request.options.time, request.options.time_format
        self._parsers: dict[str, tuple[Parser, str]] = {}
        if self._format and "%" not in self._format and self._format not in (*dates.ORDERS, *UNITS):
            choices = listed([*dates.ORDERS, *UNITS], "or")
            raise LogError(f"--time-format takes {choices}, or a pattern such as '%d/%m/%Y', not {self._format!r}")

    def parse(self, chunk: Chunk) -> tuple[np.ndarray, list[Fault]]:
        """Return each row's microseconds, and the rows that have no valid time."""
        values = cells(chunk, self._name)
        if values.null_count == len(values):
            return np.zeros(len(values), np.int64), [missing(values, "time")]
        if chunk.source not in self._parsers:
            self._parsers[chunk.source] = self._choose_parser(chunk, values)
        parser, expected = self._parsers[chunk.source]
        times = parser(values).fill_null(LATEST).to_numpy()
        invalid = Fault((times < EARLIEST) | (times >= LATEST), f"the time {{}} is not {expected}", values)
        return times, [missing(values, "time"), _rounded(values), invalid]

    def _choose_parser(self, chunk: Chunk, values: pa.Array) -> tuple[Parser, str]:
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            return _parse_typed, "within the years 1 to 9999"
        if values.type != TEXT and not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            raise LogError(f"{chunk.source}: column {self._name!r} holds {values.type}, not dates or numbers")
        if self._format and "%" in self._format:
            return self._parse_pattern, f"of the form {self._format!r}"

        present = values.drop_null()
        probe = _digits(present.take(np.linspace(0, len(present) - 1, min(PROBE, len(present))).astype(np.int64)))
        numbers = probe.filter(pc.match_substring_regex(probe, NUMBER))
        if 2 * len(numbers) <= len(probe):
            return self._parse_dates, "a date, or needs a pattern in --time-format"
        if self._format in UNITS:
            return lambda values: _parse_counts(values, str(self._format)), f"a number of {self._format}"

        typical = np.sort(numbers.cast(pa.float64()).to_numpy())[len(numbers) // 2]
        compact = numbers.filter(pc.match_substring_regex(numbers, COMPACT_DATE))
        if len(compact) >= 0.9 * len(numbers):
            pattern = COMPACT[len(f"{typical:.0f}")]
            return lambda values: dates.parse_pattern(_digits(values), pattern), f"of the form {pattern!r}"
        for unit, smallest in SMALLEST_COUNT.items():
            if typical >= smallest:
                expected = f"a count of {unit} since 1970, as the other times are"
                return lambda values, unit=unit: _parse_counts(values, unit, inferred=True), expected  # type: ignore[misc]
        raise LogError(
            f"{chunk.place(int(where(values.is_valid()).argmax()))}: the time {quoted(probe[0])} is a number too small "
            f"to tell its unit. Give --time-format with {listed(list(UNITS), 'or')}, or with a pattern such as %y%m%d"
        )

    def _parse_pattern(self, values: pa.Array) -> pa.Array:
        text = values if values.type == TEXT and "." in str(self._format) else _digits(values)
        times = dates.parse_pattern(text, str(self._format))
        # A run applies its log's pattern to later files too, which may be in ISO 8601.
        iso = dates.parse_iso(text) if times.null_count == len(times) else None
        return times if iso is None else iso

    def _parse_dates(self, text: pa.Array) -> pa.Array:
        if (times := dates.parse_iso(text)) is not None:
            return times
        return dates.parse_spelled(
            text, self._order if pc.match_substring_regex(text, dates.YEAR_LAST).true_count else None
        )

    @cached_property
    def _order(self) -> str:
        return self._format if self._format in dates.ORDERS else dates.settle_order(self._whole_column())

    def _whole_column(self) -> Iterator[tuple[Chunk, pa.Array]]:
        uncounted = replace(self._request, left_out=self._request.left_out.copy())
        for chunk in self._source.chunks(uncounted):
            if (values := cells(chunk, self._name)).type == TEXT:
                yield chunk, values


def _rounded(values: pa.Array) -> Fault:
    """The times that have lost digits, and with them the order of their events."""
    narrow = values.type == pa.float32()
    rows = where(pc.greater(pc.abs(values), 2.0**24)) if narrow else matching(values, SHORTENED)
    return Fault(rows, "the time {} was rounded as a number: export the column with all its digits", values)


def _digits(values: pa.Array) -> pa.Array:
    """Spell numbers in full, where Arrow would write 2.0240301e+13."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.less(pc.abs(values), 2.0**63), values, None).cast(pa.int64(), safe=False)
    elif values.type == TEXT and pc.ends_with(values, ".0").true_count:  # pandas writes integers with gaps so
        return pc.replace_substring_regex(values, r"^(\d+)\.0$", r"\1")
    return values.cast(TEXT)


def _parse_typed(values: pa.Array) -> pa.Array:
    return values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False).cast(pa.int64())


def _parse_counts(values: pa.Array, unit: str, inferred: bool = False) -> pa.Array:
    """Integers are converted exactly, and other numbers to the nearest microsecond."""
    if values.type == TEXT:
        if pc.match_substring_regex(values, INTEGER).false_count == 0:
            values = values.cast(pa.int64())
        else:
            values = pc.if_else(pc.match_substring_regex(values, NUMBER), values, None).cast(pa.float64())
    scale, zero = UNITS[unit]
    counts = values.fill_null(0).to_numpy()
    estimate = counts.astype(np.float64) * scale + zero
    valid = where(values.is_valid()) & (estimate >= EARLIEST) & (estimate < LATEST)
    if inferred:  # a count of a coarser unit would land in January 1970
        valid &= (counts >= SMALLEST_COUNT[unit] / 10) | (counts < SMALLEST_COUNT["s"]) | (unit == "s")
    if counts.dtype.kind == "f":
        return pa.array(np.rint(np.where(valid, estimate, 0)).astype(np.int64), mask=~valid)
    counts = counts.astype(np.int64)
    return pa.array(counts // 1000 if unit == "ns" else counts * scale + zero, mask=~valid)
