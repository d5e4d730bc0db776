"""The values of one column of a chunk: present or missing, and what is wrong with them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.events.errors import LogError
from fastrec.data.events.sources import Chunk, Request
from fastrec.data.events.sources.chunk import quoted
from fastrec.data.events.vocabulary import TEXT, as_arrow, as_text

MISSING = pa.array(["", "\\N"], TEXT)
# What R, SQL, pandas, JavaScript and spreadsheets write for a missing value. Any of them may also be a real id.
NULL_WORDS = pa.array(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "(null)", "NaN", "nan", "None", "undefined"], TEXT
)
POSITIVE = pa.array(["1", "1.0", "true", "t", "yes", "y"], TEXT)
NEGATIVE = pa.array(["0", "0.0", "false", "f", "no", "n"], TEXT)


class Fault(NamedTuple):
    """The rows of a chunk that fail one check. `cause` has a {} for the first such value."""

    rows: np.ndarray
    cause: str
    values: pa.Array


def cells(chunk: Chunk, name: str) -> pa.Array:
    """Return a column with its text trimmed, and with null for every missing value."""
    values = as_arrow(chunk.table.column(chunk.positions[name]))
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_primitive(values.type):
        return values
    try:
        text = pc.utf8_trim_whitespace(values.cast(TEXT))
    except pa.ArrowException:
        raise LogError(f"{chunk.source}: column {name!r} holds {values.type}, not one id or time a row") from None
    missing = pc.is_in(text, MISSING)
    return pc.if_else(missing, None, text) if missing.true_count else text


def id_cells(chunk: Chunk, name: str) -> pa.Array:
    """Return a column of ids, as text or as integers, which are quicker to encode."""
    values = cells(chunk, name)
    try:
        return values if pa.types.is_integer(values.type) else as_text(values)
    except LogError as error:
        raise LogError(f"{chunk.source}, column {name!r}: {error}") from None


def where(condition: pa.Array) -> np.ndarray:
    """Return an Arrow condition as a NumPy mask, false where it is null."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def missing(values: pa.Array, role: str) -> Fault:
    """The rows with no value."""
    return Fault(where(values.is_null()), f"the {role} is missing", values)


def null_words(users: pa.Array, request: Request) -> np.ndarray:
    """The rows whose user is a word for a missing value. As one user, it would join strangers' histories."""
    if users.type != TEXT or request.options.literal_ids:
        return np.zeros(len(users), np.bool_)
    return where(pc.is_in(users, NULL_WORDS))


def matching(values: pa.Array, pattern: str) -> np.ndarray:
    """The rows whose text matches. A typed column has none."""
    return where(pc.match_substring_regex(values, pattern)) if values.type == TEXT else np.zeros(len(values), np.bool_)


def rounded(ids: pa.Array, role: str) -> Fault:
    """The rows whose long id a spreadsheet has shortened, which would merge different ids."""
    cause = f"the {role} {{}} is a long id that was rounded as a number: export the column as text"
    return Fault(matching(ids, r"^\d[.,]\d+[Ee]\+\d\d$"), cause, ids)


def parse_labels(values: pa.Array) -> tuple[np.ndarray, Fault]:
    """Return the labels as bool, and the rows that hold something else."""
    text = pc.utf8_lower(values.cast(TEXT))
    positive, negative = where(pc.is_in(text, POSITIVE)), where(pc.is_in(text, NEGATIVE))
    return positive, Fault(~(positive | negative), "the label {} is neither 1 nor 0 (nor true or false)", values)


def sound_rows(chunk: Chunk, request: Request, considered: np.ndarray, faults: list[Fault]) -> np.ndarray:
    """Return the considered rows that have no fault, after refusing or counting the others."""
    faulty = np.logical_or.reduce([fault.rows for fault in faults]) & considered
    if faulty.any():
        row = int(faulty.argmax())
        fault = next(fault for fault in faults if fault.rows[row])
        value = fault.values.slice(row, 1).cast(TEXT).fill_null("")[0]
        request.malformed(chunk.place(row), fault.cause.replace("{}", quoted(value), 1), int(faulty.sum()))
    return considered & ~faulty
