"""Reading a log and its items file. Each row is checked here, once."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.columns import Columns
from fastrec.data.events.builder import Catalog, CheckedRows, LogBuilder
from fastrec.data.events.cells import cells, id_cells, missing, null_words, parse_labels, rounded, sound_rows, where
from fastrec.data.events.errors import LogError
from fastrec.data.events.log import EventLog
from fastrec.data.events.sources import Chunk, Request, Source
from fastrec.data.events.sources.chunk import listed, plain_name, quoted
from fastrec.data.events.store import is_store
from fastrec.data.events.times import TimeColumn
from fastrec.data.events.vocabulary import TEXT, UNKNOWN, as_text
from fastrec.progress import say


def read_log(origin: Any, columns: Columns) -> EventLog:
    """See `EventLog.read`."""
    if isinstance(origin, str | os.PathLike) and is_store(folder := Path(origin).expanduser()):
        return _open_prepared(folder, columns)
    source = Source(origin)
    category = columns.category if columns.items is None else None
    required = [columns.user, columns.item, columns.time, *filter(None, (category, columns.label)), *columns.features]
    _check_roles(columns)
    request = Request(required, columns)
    times = TimeColumn(source, request)
    catalog = None if columns.items is None else _read_catalog(columns, request)
    builder = LogBuilder(columns.label is not None, columns.features, catalog)
    for chunk in source.chunks(request):
        builder.add(_checked_rows(chunk, request, times, category))

    names = {role: str(name) for role in ("user", "item", "time", "category") if (name := getattr(columns, role))}
    log = builder.finish({reason: rows for reason, rows in request.left_out.items() if rows}, names)
    if not len(log):
        detail = f": {log.describe()}" if log.left_out else ""
        raise LogError(f"{source.name} holds no {'positive rows' if len(log.samples) else 'events'}{detail}")
    if catalog is not None and (log.category == log.unknown_category).all():
        raise LogError(
            f"{Source(columns.items).name} gives a category to none of the log's items, "
            f"such as {quoted(log.items.decode(log.item[:1])[0])}: ids must be spelled alike in both"
        )
    return log


def _check_roles(columns: Columns) -> None:
    distinct = [columns.user, columns.item, columns.time, *filter(None, [columns.label])]
    if len(set(map(plain_name, distinct))) < len(distinct):
        raise LogError(f"user, item, time and label must be different columns, not {listed(distinct)}")
    if len(set(map(plain_name, columns.features))) < len(columns.features):
        raise LogError(f"a feature is named twice in {listed(columns.features)}")
    if columns.label and plain_name(columns.label) in map(plain_name, (*columns.features, columns.category or "")):
        raise LogError(
            f"the label {columns.label!r} cannot also be a feature or the category: it would give itself away"
        )


def _open_prepared(folder: Path, columns: Columns) -> EventLog:
    log = EventLog.open(folder)
    prepared = set(map(plain_name, log.features))
    lacking = [f"--feature {name}" for name in columns.features if plain_name(name) not in prepared]
    if columns.label and not log.labelled:
        lacking.append("--label")
    if (columns.category or columns.items is not None) and len(log.categories) == 1:
        lacking.append("categories")
    if lacking:
        raise LogError(f"{folder} was prepared without {' and '.join(lacking)}: run `fastrec prepare` again")
    # Not an error: a run remembers the options of the file that it was trained on.
    renamed = columns.category and plain_name(columns.category) != plain_name(log.column_names.get("category", ""))
    if renamed or columns.items is not None:
        say(f"{folder} keeps the categories that it was prepared with: --category and --items do not change them")
    return log


def _checked_rows(chunk: Chunk, request: Request, times: TimeColumn, category: str | None) -> CheckedRows:
    columns = request.options
    user, item = id_cells(chunk, columns.user), id_cells(chunk, columns.item)
    time, time_faults = times.parse(chunk)
    faults = [missing(item, "item"), rounded(user, "user"), rounded(item, "item"), *time_faults]
    label = None
    if columns.label:
        label, fault = parse_labels(cells(chunk, columns.label))
        faults.append(fault)

    anonymous, header = where(user.is_null()), _repeated_header(chunk, columns.time, time_faults[-1].rows)
    spelled_out = null_words(user, request)
    request.left_out["anonymous"] += int(anonymous.sum())
    request.left_out["null-user"] += int(spelled_out.sum())
    request.left_out["repeated header"] += int(header.sum())
    kept = sound_rows(chunk, request, ~(anonymous | spelled_out | header), faults)

    def keep(values: Any) -> Any:
        if values is None or kept.all():
            return values
        return values[kept] if isinstance(values, np.ndarray) else values.filter(kept)

    categories = id_cells(chunk, category) if category else None
    features = [keep(id_cells(chunk, name)) for name in columns.features]
    return CheckedRows(keep(user), keep(item), keep(time), keep(categories), keep(label), features)


def _repeated_header(chunk: Chunk, time: str, invalid: np.ndarray) -> np.ndarray:
    """The rows where one file was appended to another, header and all."""
    if not invalid.any() or (values := cells(chunk, time)).type != TEXT:
        return np.zeros_like(invalid)
    return invalid & where(pc.equal(values, chunk.table.column_names[chunk.positions[time]]))


def _read_catalog(columns: Columns, log_request: Request) -> Catalog:
    source, category = Source(columns.items), columns.category or "category"
    request = Request([columns.item, category], replace(columns, columns=None))
    parts = [pa.table({"item": pa.array([], TEXT), "category": pa.array([], TEXT)})]
    for chunk in source.chunks(request):
        part = pa.table(
            {"item": as_text(id_cells(chunk, columns.item)), "category": as_text(id_cells(chunk, category))}
        )
        item = part["item"].combine_chunks()
        faults = [missing(item, "item"), rounded(item, "item")]
        parts.append(part.filter(sound_rows(chunk, request, np.ones(len(part), np.bool_), faults)))
    log_request.left_out["malformed items-file"] += request.left_out["malformed"]

    items = pa.concat_tables(parts).group_by("item").aggregate([("category", "min"), ("category", "max")])
    conflicts = items.filter(pc.not_equal(items["category_min"], items["category_max"]))
    if len(conflicts):
        first = conflicts.sort_by("item").slice(0, 1).to_pylist()[0]
        raise LogError(
            f"{source.name}: the item {quoted(first['item'])} has two categories, "
            f"{listed([first['category_min'], first['category_max']])}: keep one row for each item"
        )
    return Catalog(items["item"].combine_chunks(), items["category_min"].fill_null(UNKNOWN).combine_chunks())
