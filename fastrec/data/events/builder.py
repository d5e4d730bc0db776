"""Builds an `EventLog` from batches of rows, holding only their codes and times."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from fastrec.data.events.batches import Samples
from fastrec.data.events.clock import as_microseconds
from fastrec.data.events.errors import LogError, check_size
from fastrec.data.events.log import EventLog
from fastrec.data.events.vocabulary import UNKNOWN, Encoder, Vocabulary, as_arrow
from fastrec.progress import counted
from fastrec_kernels import behavior


class CheckedRows(NamedTuple):
    """A batch of checked rows. Ids are Arrow arrays of any type, where a null category or feature is "unknown"."""

    user: pa.Array
    item: pa.Array
    time: np.ndarray
    category: pa.Array | None
    label: np.ndarray | None
    features: Sequence[pa.Array]


class Catalog(NamedTuple):
    """The items file: distinct items and their categories, as text."""

    item: pa.Array
    category: pa.Array


class LogBuilder:
    """Takes rows in any order through `add`, and `finish` sorts and indexes them."""

    def __init__(self, labelled: bool, features: Sequence[str], catalog: Catalog | None = None) -> None:
        self._users, self._items, self._categories = Encoder(), Encoder(), Encoder(UNKNOWN)
        self._features = {name: Encoder(UNKNOWN) for name in features}
        self._time = bytearray()
        self._label = bytearray() if labelled else None
        self._catalog = catalog
        if catalog is not None:
            self._items.include(catalog.item)
            self._categories.include(catalog.category)

    def __len__(self) -> int:
        return len(self._time) // 8

    def add(self, rows: CheckedRows) -> None:
        """Append a batch."""
        check_size(len(self) + len(rows.time))
        self._time += rows.time.tobytes()
        if self._label is not None and rows.label is not None:
            self._label += rows.label.tobytes()
        encoders = self._items, self._users, self._categories, *self._features.values()
        ids = zip(encoders, (rows.item, rows.user, rows.category, *rows.features), strict=True)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow hashes without the GIL
            for job in [pool.submit(encoder.add, values) for encoder, values in ids if values is not None]:
                job.result()

    def finish(self, left_out: dict[str, int], column_names: dict[str, str]) -> EventLog:
        """Return the log. The builder is spent afterwards."""
        # The arrays live in this dictionary alone, so that sorting frees each one as it goes.
        columns = {"time": np.frombuffer(self._time, np.int64)}
        self._time = bytearray()
        items, columns["item"] = self._items.finish()
        categories, columns["category"] = self._categories.finish()
        item_category, since = self._item_categories(items, categories, columns)
        if len(columns["category"]) != len(columns["item"]):  # the rows came with none
            columns["category"] = item_category[columns["item"]]
        if self._label is not None:
            columns["label"] = np.frombuffer(self._label, np.bool_)
        features = {}
        for name, encoder in self._features.items():
            features[name], columns[f"feature {name}"] = encoder.finish()
        users, columns["user"] = self._users.finish()
        pa.default_memory_pool().release_unused()  # the hash tables' memory, before the peak
        offsets = _sort_rows(columns, len(users))

        rows = _all_rows(offsets, columns, list(features)) if len(columns) > 3 else None
        item, time, category = columns["item"], columns["time"], columns["category"]
        if rows is not None and rows.label is not None:
            item, time, category = item[rows.label], time[rows.label], category[rows.label]
            offsets = np.searchsorted(rows.user[rows.label], np.arange(len(users) + 1, dtype=np.int32))
        offsets.flags.writeable = item.flags.writeable = False
        index = behavior.index_events(offsets, item, len(items))
        events = offsets, item, time, category, *index
        return EventLog(users, items, categories, features, *events, item_category, since, rows, left_out, column_names)

    def _item_categories(
        self, items: Vocabulary, categories: Vocabulary, columns: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        unknown = int(categories.encode([UNKNOWN])[0])
        if len(columns["category"]):
            return behavior.first_categories(columns["item"], columns["time"], columns["category"], len(items), unknown)
        category = np.full(len(items), unknown, np.int32)
        if self._catalog is not None:
            category[items.encode(self._catalog.item)] = categories.encode(self._catalog.category)
        return category, np.full(len(items), np.iinfo(np.int64).min)


def _sort_rows(columns: dict[str, np.ndarray], users: int) -> np.ndarray:
    """Sort the columns in place of the old ones, and return the offsets that replace the user column."""
    keys = "time", "item", "category"
    # Rows that differ only in a label or a feature must not keep the file's order either.
    if extras := [name for name in columns if name not in ("user", *keys)]:
        order = np.lexsort([columns[name] for name in extras])
        for name in columns:
            columns[name] = columns[name][order]
    offsets, order = behavior.group_by_user(columns.pop("user"), users)
    columns.update(zip(keys, behavior.sort_histories(offsets, order, *map(columns.pop, keys)), strict=True))
    for name in extras:
        columns[name] = columns[name][order]
    return offsets


def _all_rows(offsets: np.ndarray, columns: dict[str, np.ndarray], features: list[str]) -> Samples:
    user = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    codes = np.empty((len(user), len(features)), np.int32)
    for position, name in enumerate(features):
        codes[:, position] = columns.pop(f"feature {name}")
    return Samples(user, columns["item"], columns["time"], columns["category"], columns.get("label"), codes)


def log_from_arrays(
    user: Any, item: Any, time: ArrayLike, category: Any, label: ArrayLike | None, features: Mapping[str, Any]
) -> EventLog:
    """See `EventLog.from_arrays`."""
    labels = None if label is None else np.asarray(label)
    if labels is not None and not np.isin(labels, (0, 1)).all():
        raise LogError("labels must be 0 or 1")
    rows = CheckedRows(
        as_arrow(user),
        as_arrow(item),
        as_microseconds(time),
        None if category is None else as_arrow(category),
        None if labels is None else labels.astype(np.bool_),
        [as_arrow(values) for values in features.values()],
    )
    for name, values in (
        *zip(CheckedRows._fields[:-1], rows, strict=False),
        *zip(features, rows.features, strict=True),
    ):
        if values is not None and len(values) != len(rows.user):
            raise LogError(f"{name} has {counted(len(values), 'value')}, but user has {len(rows.user):,}")
    if rows.user.null_count or rows.item.null_count:
        raise LogError("a user or an item is missing; EventLog.read takes a data frame with such rows and counts them")
    builder = LogBuilder(labels is not None, list(features))
    builder.add(rows)
    return builder.finish({}, {})
