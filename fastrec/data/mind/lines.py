"""The rows of MIND's tab-separated files, with the line numbers that error messages need."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

HEADER_WITHIN = 10  # rows; MIND has no header, but a file that went through a spreadsheet often does
MAX_LINE = 1 << 24  # characters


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


def read_rows(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and wanted fields. A wanted column that a row lacks is empty."""
    rows = ((number, _fields(line)) for number, line in numbered_lines(path))
    opening = list(islice(rows, HEADER_WITHIN))
    positions, width, least = [column.position for column in layout.wanted], layout.width, layout.least
    for skipped, (number, fields) in enumerate(opening):
        if named := _positions_in_header(fields, layout):
            for position, column in zip(named, layout.wanted, strict=True):
                if position < 0 and not column.optional:
                    raise ValueError(f"{path}, line {number}: the header has no column named {column.names[0]}")
            positions, width, least = named, len(fields), min(least, len(fields))
            # What stands above a header is a title, unless it has the shape of a row.
            above = [row for row in opening[:skipped] if sum(bool(field.strip()) for field in row[1]) >= least]
            opening = above + opening[skipped + 1 :]
            break
    empty = True
    for number, fields in chain(opening, rows):
        if len(fields) < least or "".join(fields[width:]).strip():
            raise ValueError(
                f"{path}, line {number}: {len(fields)} tab-separated field(s), but expected {layout.expected}"
            )
        empty = False
        yield number, [fields[position].strip() if 0 <= position < len(fields) else "" for position in positions]
    if empty:
        raise ValueError(f"{path} has no rows")


def _fields(line: str) -> list[str]:
    """MIND's texts hold unbalanced quotes, so quotes count only in a row that starts with one."""
    fields = line.rstrip("\n").split("\t")
    if not line.startswith('"'):
        return fields
    return [field[1:-1].replace('""', '"') if field[:1] == field[-1:] == '"' else field for field in fields]


def _positions_in_header(fields: list[str], layout: Layout) -> list[int] | None:
    """Where each wanted column is (-1: nowhere), or None if this row is no header."""
    names = [re.sub(r"[\W_]", "", field).lower() for field in fields]
    positions = [
        next((position for position, name in enumerate(names) if name in column.names), -1) for column in layout.wanted
    ]
    if sum(position >= 0 for position in positions[1:]) < 2:
        return None
    return [max(positions[0], 0), *positions[1:]]  # the id column has many names, but comes first
