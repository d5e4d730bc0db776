"""The rows of MIND's files, as published or as a spreadsheet saves them, with their line numbers."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from fastrec.progress import counted, say

HEADER_WITHIN = 10  # rows; MIND has no header, but a file that went through a spreadsheet often does
MAX_LINE = 1 << 24  # characters
SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}

Row = tuple[int, list[str]]  # line number and fields


@dataclass(frozen=True)
class Column:
    position: int  # in MIND's own file
    names: tuple[str, ...]  # in a header, in lower case and with letters only
    optional: bool = False


@dataclass(frozen=True)
class Layout:
    expected: str  # the columns, in words
    width: int  # columns in MIND's own file
    least: int  # columns that every row must have
    wanted: tuple[Column, ...]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. A file named .gz, .bz2 or .zst is decompressed."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as text:
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), start=1):
                if len(line) == MAX_LINE:
                    raise ValueError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters")
                if "\0" in line:
                    raise UnicodeError
                if not line.isspace():
                    yield number, line
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
        except OSError as error:
            raise OSError(f"{path} cannot be read: {error}") from None


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """Each row's line number and wanted fields. A wanted column that a row lacks is empty."""
    lines = numbered_lines(path)
    head = list(islice(lines, HEADER_WITHIN))
    separator = _find_separator([line for _, line in head], layout.least)
    rows = _split_tabs(chain(head, lines)) if separator == "\t" else _split_csv(chain(head, lines), separator, path)
    header, opening = _find_header(list(islice(rows, HEADER_WITHIN)), layout, path)
    if not (opening := opening or list(islice(rows, 1))):
        raise ValueError(f"{path} has no rows")
    positions, width, least = [column.position for column in layout.wanted], layout.width, layout.least
    if header:
        positions, width, least = _positions_in_header(header, layout), len(header), min(least, len(header))
    for number, fields in chain(opening, rows):
        expected = layout.expected if len(fields) < least or "".join(fields[width:]).strip() else None
        if separator != "\t" and len(fields) != len(opening[0][1]):  # an unquoted comma would shift the columns
            expected = f"{len(opening[0][1])}, as in line {opening[0][0]}"
        if expected:
            found = counted(len(fields), f"{SEPARATORS[separator]}-separated field")
            raise ValueError(f"{path}, line {number}: {found}, but expected {expected}")
        yield number, [fields[position].strip() if 0 <= position < len(fields) else "" for position in positions]


def _find_separator(lines: list[str], least: int) -> str:
    """A tab if any line has enough of them. Otherwise the one that most often comes first, since ids hold none."""
    if any(line.count("\t") >= least - 1 for line in lines):
        return "\t"
    firsts = [next((letter for letter in line if letter in SEPARATORS), "") for line in lines]
    votes = [first for first, line in zip(firsts, lines, strict=True) if first and line.count(first) >= least - 1]
    return max(SEPARATORS, key=votes.count)


def _split_tabs(lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
    """MIND's texts hold unbalanced quotes, so quotes count only in a row that starts with one."""
    for number, line in lines:
        fields = line.rstrip("\n").split("\t")
        if line.startswith('"'):
            fields = [field[1:-1].replace('""', '"') if field[:1] == field[-1:] == '"' else field for field in fields]
        yield number, fields


def _split_csv(lines: Iterator[tuple[int, str]], separator: str, path: Path) -> Iterator[Row]:
    for number, line in lines:
        following = (text for _, text in lines)  # read only while a quoted value goes on
        try:
            fields = next(csv.reader(chain([line], following), delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise ValueError(f"{path}, line {number}: not valid CSV ({error}). MIND's own format has tabs") from None
        if any(map(str.strip, fields)):
            yield number, fields


def _find_header(opening: list[Row], layout: Layout, path: Path) -> tuple[list[str] | None, list[Row]]:
    """The header among the first rows, if there is one, and those rows without it and without any title."""
    header = None
    # With no header below it, a title is known by its shape: every row has something past its second field.
    start = next((at for at, (_, fields) in enumerate(opening) if "".join(fields[2:]).strip()), 0)
    titles, rows = opening[:start], opening[start:]
    for at, (number, fields) in enumerate(opening):
        if named := _positions_in_header(fields, layout):
            for position, column in zip(named, layout.wanted, strict=True):
                if position < 0 and not column.optional:
                    raise ValueError(f"{path}, line {number}: the header has no column named {column.names[0]}")
            header = fields
            titles = [row for row in opening[:at] if sum(bool(field.strip()) for field in row[1]) < layout.least]
            rows = [row for row in opening[:at] if row not in titles] + opening[at + 1 :]
            break
    for number, fields in titles:
        say(f"{path}, line {number}: left out as a title: {' '.join(fields).strip()[:60]!r}")
    return header, rows


def _positions_in_header(fields: list[str], layout: Layout) -> list[int]:
    """Where each wanted column is (-1: nowhere). Empty if this row is no header."""
    names = [re.sub(r"[\W_]", "", field).lower() for field in fields]
    positions = [
        next((position for position, name in enumerate(names) if name in column.names), -1) for column in layout.wanted
    ]
    if sum(position >= 0 for position in positions[1:]) < 2:
        return []
    if positions[0] < 0:  # the id column has many names, but comes first, after a data frame's unnamed index
        positions[0] = next(position for position, name in enumerate(names) if name)
    return positions
