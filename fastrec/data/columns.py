"""How to read an event log. This module imports nothing heavy, because the command line builds its options from it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrec.data.events import EventLog


class _Default(str):
    """A name that nobody gave, as opposed to the same name given on purpose."""


@dataclass(frozen=True)
class Columns:
    """Which column holds what, and how the file is spelled. Names match in any letter case."""

    user: str = _Default("user")
    item: str = _Default("item")
    time: str = _Default("time")
    category: str | None = None  # a column of `items` where that is given, and then "category" by default
    label: str | None = None  # 1 or 0: the rows are samples, and the events are the positive ones
    features: Sequence[str] = ()  # further categorical columns of a sample
    items: Any = None  # a file or frame with one row an item
    columns: Sequence[str] | None = None  # the names of all columns, for a file with no header
    sep: str | None = None
    time_format: str | None = None  # day-first, month-first, a unit of numbers, or a strptime pattern
    encoding: str | None = None  # UTF-8 by default
    skip_malformed: bool = False
    literal_ids: bool = False  # a user spelled NA, null or the like is an id, not a missing value

    def __post_init__(self) -> None:
        for field in ("features", "columns"):
            names = getattr(self, field)
            if isinstance(names, str):
                names = [name.strip() for name in names.split(",")]
            if names is not None:
                object.__setattr__(self, field, tuple(names))

    def over(self, earlier: "Columns") -> "Columns":
        """Return `earlier` with everything that was given here in place of its own."""
        values = {field.name: (getattr(self, field.name), field.default) for field in fields(self)}
        return replace(earlier, **{name: value for name, (value, default) in values.items() if value is not default})

    def read(self, source: Any) -> "EventLog":
        """Read a file, a glob, a data frame or a prepared folder."""
        from fastrec.data.events.reader import read_log

        return read_log(source, self)
