"""The event log: every user's events in flat arrays, from which batches are built on demand."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastrec.data.columns import Columns
from fastrec.data.events.batches import KeyVectors, Samples
from fastrec.data.events.clock import as_microseconds, time_text
from fastrec.data.events.vocabulary import UNKNOWN, Vocabulary, as_codes
from fastrec.progress import counted
from fastrec_kernels import behavior

Key = Literal["item", "category"]
Form = Literal["count", "time", "full"]


@dataclass(frozen=True, eq=False, repr=False)
class EventLog:
    """Events sorted by user, time and item. Make one with `read`, `from_arrays` or `open`."""

    users: Vocabulary
    items: Vocabulary
    categories: Vocabulary
    features: dict[str, Vocabulary]
    offsets: np.ndarray  # int64 [U + 1]: user u owns events offsets[u]:offsets[u + 1]
    item: np.ndarray  # int32 [N]
    time: np.ndarray  # int64 [N]
    category: np.ndarray  # int32 [N]
    next_same: np.ndarray  # int32 [N]: where the same user next touches the item
    running_count: np.ndarray  # int32 [N]: how often the user has touched it so far
    item_category: np.ndarray  # int32 [I]
    item_category_since: np.ndarray  # int64 [I]: when that category became known
    rows: Samples | None  # every row, where labels or features make that more than the events
    left_out: dict[str, int]  # the number of the source's rows that are not here, by reason
    column_names: dict[str, str]  # what the source called user, item, time and category
    origin: tuple[Path, str] | None = None  # the store that the arrays map, and its identity

    def __post_init__(self) -> None:
        # The routines trust these arrays, and Numba compiles writable and read-only ones separately.
        for array in (*vars(self).values(), *(vars(self.rows).values() if self.rows is not None else ())):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    @classmethod
    def from_arrays(
        cls,
        user: Any,
        item: Any,
        time: ArrayLike,
        category: Any = None,
        *,
        label: ArrayLike | None = None,
        features: Mapping[str, Any] | None = None,
    ) -> "EventLog":
        """Build a log from columns of equal length, in any row order. Ids of any type become text."""
        from fastrec.data.events.builder import log_from_arrays

        return log_from_arrays(user, item, time, category, label, features or {})

    @classmethod
    def read(
        cls,
        source: Any,
        user: str = Columns.user,
        item: str = Columns.item,
        time: str = Columns.time,
        category: str | None = None,
        **options: Any,
    ) -> "EventLog":
        """Read a file, a glob, a pandas, Polars or Arrow frame, or a prepared folder.

        The options are the other fields of `Columns`: label, features, items, columns, sep, time_format, encoding,
        skip_malformed and literal_ids.
        """
        return Columns(user, item, time, category, **options).read(source)

    @classmethod
    def open(cls, folder: str | PathLike[str], *, verify: bool = True) -> "EventLog":
        """Map a prepared folder into memory. `verify` reads it once, to compare its checksums."""
        from fastrec.data.events.store import open_store

        return open_store(Path(folder).expanduser(), verify)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a prepared folder. An earlier one there is replaced only once the new one is whole."""
        from fastrec.data.events.store import save_store

        save_store(self, Path(folder).expanduser())

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        if self.origin is None:
            return EventLog, tuple(getattr(self, name) for name in self.__dataclass_fields__)
        from fastrec.data.events.store import reopen_store

        return reopen_store, self.origin

    def __len__(self) -> int:
        return len(self.item)

    def __repr__(self) -> str:
        return f"EventLog({self.describe()})"

    def describe(self) -> str:
        """Say in one line what the log holds, and which rows of its source were left out."""
        text = f"{counted(len(self), 'event')}, {counted(len(self.users), 'user')}, {counted(len(self.items), 'item')}"
        if len(self.categories) > 1:
            text += f", {len(self.categories):,} categories"
        if len(self):
            active = np.flatnonzero(np.diff(self.offsets))
            first, last = self.time[self.offsets[active]].min(), self.time[self.offsets[active + 1] - 1].max()
            text += f", from {time_text(first)} to {time_text(last)} UTC"
        if self.labelled:
            text += f"; {counted(len(self.samples), 'labelled sample')}"
        reasons = [counted(rows, f"{reason} row") for reason, rows in self.left_out.items() if rows]
        hint = " (if NA, null and the like are real users, give --literal-ids)" * ("null-user" in self.left_out)
        return f"{text}; left out {' and '.join(reasons)}{hint}" if reasons else text

    @property
    def labelled(self) -> bool:
        """Whether the rows are labelled samples, of which the events are the positive ones."""
        return self.rows is not None and self.rows.label is not None

    @cached_property
    def unknown_category(self) -> int:
        """The code of the category "unknown"."""
        return int(self.categories.encode([UNKNOWN])[0])

    @cached_property
    def samples(self) -> Samples:
        """Every row, sorted like the events. Without labels, sample i is event i."""
        if self.rows is not None:
            return self.rows
        user = np.repeat(np.arange(len(self.users), dtype=np.int32), np.diff(self.offsets))
        user.flags.writeable = False
        return Samples(user, self.item, self.time, self.category, None, np.empty((len(self), 0), np.int32))

    def index(self, key: Key = "item") -> tuple[np.ndarray, np.ndarray]:
        """For each event: the position of the user's next event with the same key, and the key's count so far."""
        if key not in ("item", "category"):
            raise ValueError(f'key must be "item" or "category", not {key!r}')
        return (self.next_same, self.running_count) if key == "item" else self._category_index

    @cached_property
    def _category_index(self) -> tuple[np.ndarray, np.ndarray]:
        next_same, count = behavior.index_events(self.offsets, self.category, len(self.categories))
        next_same.flags.writeable = count.flags.writeable = False
        return next_same, count

    def category_of(self, item_codes: ArrayLike, times: ArrayLike | None = None) -> np.ndarray:
        """Each item's category in the items file, or else at its first event, if that came before its time."""
        items = as_codes(item_codes, len(self.items), "item codes")
        known = items >= 0
        if times is not None:
            known[known] = self.item_category_since[items[known]] < self._times_of(items, times)[known]
        categories = np.full(len(items), self.unknown_category, np.int32)
        categories[known] = self.item_category[items[known]]
        return categories

    def cuts(self, user_codes: ArrayLike, times: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return `start` and `stop`: each sample's user had events `start:stop` strictly before its time."""
        return behavior.find_cuts(self.offsets, self.time, *self._as_samples(user_codes, times))

    def aggregate(self, user_codes: ArrayLike, times: ArrayLike, key: Key = "item", form: Form = "full") -> KeyVectors:
        """Return one row per distinct `key` that each user touched strictly before the time, oldest first.

        Form "count" holds each key's count, "time" adds its last time, and "full" its category too.
        """
        if form not in ("count", "time", "full"):
            raise ValueError(f'form must be "count", "time" or "full", not {form!r}')
        users, times = self._as_samples(user_codes, times)
        next_same, count = self.index(key)
        events = behavior.Events(self.offsets, self.item, self.time, self.category, next_same, count)
        return KeyVectors(times, *behavior.key_vectors(events, users, times, form != "count", form == "full"))

    def last_events(self, user_codes: ArrayLike, times: ArrayLike, n: int) -> KeyVectors:
        """Return each user's newest `n` raw events strictly before the time, oldest first."""
        if n < 0:
            raise ValueError(f"n must not be negative, but is {n}")
        users, times = self._as_samples(user_codes, times)
        events = behavior.Events(self.offsets, self.item, self.time, self.category, *self.index())
        return KeyVectors(times, *behavior.last_events(events, users, times, min(int(n), len(self))))

    def negatives(self, rows: ArrayLike, pool: ArrayLike, seed: int) -> np.ndarray:
        """For each of these rows of `samples`, draw a row from `pool` whose item serves as its negative.

        The draw depends on the seed and the row alone. An item is redrawn only if the user touches it at exactly
        that time: rejecting items of the history would let "seen before" give the label away.
        """
        samples = self.samples
        rows = as_codes(rows, len(samples), "rows", lowest=0)
        return behavior.draw_negatives(
            self.offsets, self.item, self.time, samples.item, pool, rows, samples.user[rows], samples.time[rows], seed
        )

    def _as_samples(self, user_codes: ArrayLike, times: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        users = as_codes(user_codes, len(self.users), "user codes")
        return users, self._times_of(users, times)

    @staticmethod
    def _times_of(codes: np.ndarray, times: ArrayLike) -> np.ndarray:
        microseconds = as_microseconds(times)
        if np.ndim(times) == 0:
            return np.repeat(microseconds, len(codes))
        if len(microseconds) != len(codes):
            raise ValueError(f"got {counted(len(codes), 'code')} but {counted(len(microseconds), 'time')}")
        return microseconds
