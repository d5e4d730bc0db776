"""Reading the samples to score. Their order is kept, and no row is ever left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fastrec.data.columns import Columns
from fastrec.data.events.batches import Samples
from fastrec.data.events.cells import id_cells, missing, rounded, sound_rows, where
from fastrec.data.events.errors import LogError
from fastrec.data.events.log import EventLog
from fastrec.data.events.sources import Chunk, Request, Source
from fastrec.data.events.times import TimeColumn
from fastrec.data.events.vocabulary import TEXT, UNKNOWN, Vocabulary, as_text


def read_samples(
    origin: Any, log: EventLog, columns: Columns, features: Mapping[str, Vocabulary] | None = None
) -> tuple[pa.Table, Samples, dict[str, pa.Array | None]]:
    """Return the source's rows as written, their codes in `log`, and the text of their "item" and "category".

    A column that `columns` does not name has the name that it had in the log. A row's category is its own where it
    has one, and otherwise its item's. `features` replaces the log's own vocabularies.
    """
    columns = columns.over(Columns(**log.column_names))  # type: ignore[arg-type]
    features = log.features if features is None else features
    source = Source(origin)
    optional = [columns.category] if columns.category else []
    request = Request([columns.user, columns.item, columns.time, *features], columns, optional, whole_rows=True)
    times = TimeColumn(source, request)
    chunks = list(source.chunks(request))
    if not any(len(chunk.table) for chunk in chunks):
        raise LogError(f"{source.name} holds no samples")
    time = np.concatenate([_checked_times(chunk, request, times) for chunk in chunks])

    def text(name: str) -> pa.Array:
        parts = [id_cells(c, name) if name in c.positions else pa.nulls(len(c.table), TEXT) for c in chunks]
        return pa.concat_arrays([as_text(part) for part in parts])

    item_ids, category_ids = text(columns.item), None
    item = log.items.encode(item_ids)
    category = log.category_of(item, time)
    if any(columns.category in chunk.positions for chunk in chunks):
        category_ids = text(optional[0])
        own, codes = where(category_ids.is_valid()), log.categories.encode(category_ids)
        category[own] = np.where(codes < 0, log.unknown_category, codes)[own]
    feature_codes = np.empty((len(time), len(features)), np.int32)
    for position, (name, vocabulary) in enumerate(features.items()):
        feature_codes[:, position] = vocabulary.encode(text(name).fill_null(UNKNOWN))
    samples = Samples(log.users.encode(text(columns.user)), item, time, category, None, feature_codes)
    return _joined(chunks, source), samples, {"item": item_ids, "category": category_ids}


def _checked_times(chunk: Chunk, request: Request, times: TimeColumn) -> np.ndarray:
    user, item = id_cells(chunk, request.options.user), id_cells(chunk, request.options.item)
    time, time_faults = times.parse(chunk)
    faults = [missing(item, "item"), rounded(user, "user"), rounded(item, "item"), *time_faults]
    sound_rows(chunk, request, np.ones(len(time), np.bool_), faults)
    return time


def _joined(chunks: list[Chunk], source: Source) -> pa.Table:
    tables = [chunk.table for chunk in chunks]
    alike = all(table.schema == tables[0].schema for table in tables)  # then two columns may even share a name
    try:
        return pa.concat_tables(tables, promote_options="none" if alike else "permissive")
    except pa.ArrowException as error:
        raise LogError(f"{source.name}: the files' columns do not fit together: {error}") from None
