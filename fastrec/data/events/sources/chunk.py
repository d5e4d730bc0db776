"""What every source is asked for, and what it yields: tables whose rows know where they came from."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastrec.data.columns import Columns
from fastrec.data.events.errors import LogError


class Chunk(NamedTuple):
    """Consecutive rows of one file or frame."""

    table: pa.Table
    positions: dict[str, int]  # of the requested columns in `table`
    source: str
    unit: str  # "line" or "row"
    numbers: np.ndarray  # each row's line or row number

    def place(self, row: int) -> str:
        """Say where a row of this chunk stands in its source."""
        return f"{self.source}, {self.unit} {self.numbers[row]}"


@dataclass(frozen=True)
class Request:
    """The columns to read, and the tally of the rows that were left out on the way."""

    required: Sequence[str]
    options: Columns
    optional: Sequence[str] = ()
    whole_rows: bool = False  # every column is wanted and no row may be left out, as for samples to score
    left_out: Counter[str] = field(default_factory=Counter)

    def malformed(self, place: str, cause: str, rows: int = 1) -> None:
        """Count rows that cannot be read, or refuse them by naming the first."""
        if self.whole_rows:
            raise LogError(f"{place}: {cause}")
        if not self.options.skip_malformed:
            raise LogError(f"{place}: {cause}. --skip-malformed skips and counts such rows")
        self.left_out["malformed"] += rows

    def missing_from(self, names: Sequence[str]) -> list[str]:
        """The required columns that none of these names matches."""
        present = set(map(plain_name, names))
        return [name for name in dict.fromkeys(self.required) if plain_name(name) not in present]

    def locate(self, names: Sequence[str], place: str) -> dict[str, int]:
        """Find the requested columns among a source's."""
        if missing := self.missing_from(names):
            raise LogError(f"{place}: there is no column {listed(missing, 'or')}. The columns are {listed(names)}")
        positions = {}
        for wanted in (*self.required, *self.optional):
            exact = [i for i, name in enumerate(names) if name == wanted]
            matches = exact or [i for i, name in enumerate(names) if plain_name(name) == plain_name(wanted)]
            if len(matches) > 1:
                raise LogError(f"{place}: {len(matches)} columns are named {wanted!r}: rename all but one")
            if matches:
                positions[wanted] = matches[0]
        return positions


def plain_name(name: str) -> str:
    """A column's name without what varies between exports: letter case, and the way that words are joined."""
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip(" \ufeff#")


def quoted(value: object, limit: int = 60) -> str:
    """Quote a user's value in a message."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def listed(names: Sequence[str], word: str = "and", limit: int = 30) -> str:
    """Quote several names in a message."""
    shown = [quoted(name) for name in names[:limit]] + [f"{len(names) - limit} more"] * (len(names) > limit)
    return f"{', '.join(shown[:-1])} {word} {shown[-1]}" if len(shown) > 1 else "".join(shown) or "none"
