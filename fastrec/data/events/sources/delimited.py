"""CSV, TSV and their kin. Every value is text, and every row knows its line."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastrec.data.events.errors import LogError
from fastrec.data.events.sources.chunk import Chunk, Request, listed, quoted
from fastrec.data.events.sources.lines import Lines, split_lines
from fastrec.progress import counted

SEPARATORS = (",", "\t", ";", "|", "::")
SPELLED_SEPARATORS = {"\\t": "\t", "tab": "\t", "space": " "}
STAND_IN = "\x1f"  # for a separator of several bytes, which neither parser takes
HEAD_SIZE = 1 << 18  # characters, more than `csv` allows a field
HEAD_LINES = 100  # in which the header must stand


class Dialect(NamedTuple):
    """A separator, and the one-byte delimiter that the parsers see in its place."""

    sep: str

    @property
    def delimiter(self) -> str:
        return self.sep if len(self.sep.encode()) == 1 else STAND_IN

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        translated = (line.replace(self.sep, self.delimiter) for line in lines)
        return csv.reader(translated, delimiter=self.delimiter, skipinitialspace=True, strict=strict)

    def fields(self, line: str) -> list[str]:
        """Split one line by itself. There are no fields if it ends inside quotes."""
        try:
            fields = next(self.reader([line]))
        except csv.Error:
            return []
        return [] if fields and fields[-1].endswith("\n") else [field.strip() for field in fields]


def read_delimited(lines: Lines, request: Request) -> Iterator[Chunk]:
    """Yield the rows below the header, without the empty ones."""
    dialect, names, positions = _read_header(lines, request)
    while True:
        first = lines.number
        if not (text := lines.read()):
            return
        table, numbers = _parse_regular(text, dialect, len(names)), np.arange(first, lines.number)
        if table is None or len(table) != len(numbers):
            table, numbers = _parse_irregular(split_lines(text), first, lines, dialect, names, request)
        if dialect.sep != dialect.delimiter:  # it may also have stood inside quotes
            table = pa.table(
                [pc.replace_substring(c, STAND_IN, dialect.sep) for c in table.columns], table.column_names
            )
        filled = _filled_rows(table)
        if not filled.all():
            table, numbers = table.filter(filled), numbers[filled]
        yield Chunk(table.rename_columns(names), positions, lines.name, "line", numbers)


def _read_header(lines: Lines, request: Request) -> tuple[Dialect, list[str], dict[str, int]]:
    """The header is the first line that holds the required names, under any separator."""
    head = split_lines(lines.read(HEAD_SIZE))
    filled = list(islice((i for i, line in enumerate(head) if line.strip('"\n ' + "".join(SEPARATORS))), HEAD_LINES))
    if not filled:
        raise LogError(f"{lines.name}: the file is empty")
    sep, given = request.options.sep, request.options.columns
    dialects = [Dialect(s) for s in ((SPELLED_SEPARATORS.get(sep, sep), *SEPARATORS) if sep else SEPARATORS)]

    readings = [(i, dialect, dialect.fields(head[i])) for i in filled for dialect in dialects]
    at, dialect, names = min(readings, key=lambda reading: len(request.missing_from(reading[2])))
    missing = request.missing_from(names)
    if missing and given:
        fitting = [reading for reading in readings if len(reading[2]) == len(given)]
        if not fitting:
            raise LogError(
                f"{lines.name}, line {filled[0] + 1}: --columns names {counted(len(given), 'column')}, but "
                f"{quoted(head[filled[0]].strip())} does not split into as many. --sep gives the separator"
            )
        lines.unread(head)
        return fitting[0][1], list(given), request.locate(given, f"{lines.name} (--columns)")
    # A position given in place of a name is often some row's value too, which does not make that row a header.
    if len(missing) == len(set(request.required)) or any(map(str.isdecimal, missing)):
        raise LogError(
            f"{lines.name}, line {filled[0] + 1}: found no header with the columns {listed(missing)}; the file starts "
            f"with {quoted(head[filled[0]].strip(), 200)}. Give its own names with --user, --item and --time, its "
            "separator with --sep, or for a file with no header all names with --columns"
        )
    positions = request.locate(names, f"{lines.name}, line {at + 1}")
    request.left_out["title"] += filled.index(at)
    lines.unread(head[at + 1 :])
    return dialect, names, positions


def _parse_regular(text: str, dialect: Dialect, width: int) -> pa.Table | None:
    """Parse a block in which each line is one row of the right width, at Arrow's speed. Return None for any other."""
    if '"' in text:
        last_line = text[text.rfind("\n", 0, -1) + 1 :]
        if '"' in last_line and not dialect.fields(last_line):  # the row goes on in the next block
            return None
        if ' "' in text and re.search(re.escape(dialect.sep) + ' +"', text):  # Arrow would keep these quotes
            return None
    names = list(map(str, range(width)))
    data = text.replace(dialect.sep, dialect.delimiter).encode()
    with suppress(pa.ArrowInvalid):
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    return None


def _parse_irregular(
    block: list[str], first: int, lines: Lines, dialect: Dialect, names: list[str], request: Request
) -> tuple[pa.Table, np.ndarray]:
    """Parse row by row. A bad row costs only its first line, so that a stray quote swallows no other row."""
    size, width = len(block), len(names)
    named = max(i for i, name in enumerate(names) if name) + 1  # a header may end in a separator
    values, numbers = [], []

    def lines_from(position: int) -> Iterator[str]:
        while True:
            if position == len(block):  # a quoted value runs past the block
                block.extend(split_lines(lines.read(1)))
            if position == len(block):
                return
            yield block[position]
            position += 1

    at = 0
    while at < size:
        start, reader = at, dialect.reader(lines_from(at), strict=True)
        while at < size:
            try:
                fields = next(reader)
            except csv.Error:
                # Text after a closing quote is harmless, and Arrow reads it too.
                fields = dialect.fields(block[at]) or None
                following = None
            else:
                following = start + reader.line_num
            if fields is not None and len(fields) != width and _only_padding_differs(fields, named, width):
                fields = (fields + [""] * width)[:width]
            if fields is not None and len(fields) == width:
                values += fields
                numbers.append(first + at)
            else:
                request.malformed(f"{lines.name}, line {first + at}", _cause(block[at], fields, width))
                following = None
            if following is None:
                at += 1
                break
            at = following
    lines.unread(block[at:])
    columns = {str(i): pa.array(values[i::width], pa.string()) for i in range(width)}
    return pa.table(columns), np.array(numbers, np.int64)


def _cause(line: str, fields: list[str] | None, width: int) -> str:
    if not fields and len(line) > csv.field_size_limit():
        return f"a value is longer than the limit of {csv.field_size_limit():,} characters"
    cause = "a quote is never closed" if fields is None else f"expected {counted(width, 'field')}, found {len(fields)}"
    return f"{cause} in {quoted(line.strip(), 200)}"


def _only_padding_differs(fields: list[str], named: int, width: int) -> bool:
    """Whether a row of another width is empty, or differs from the header only by empty fields at the end."""
    return not "".join(fields).strip() or (len(fields) >= named and not "".join(fields[width:]).strip())


def _filled_rows(table: pa.Table) -> np.ndarray:
    filled = np.zeros(len(table), np.bool_)
    for column in table.columns:
        filled |= pc.not_equal(pc.utf8_trim_whitespace(column), "").to_numpy()
        if filled.all():
            break
    return filled
