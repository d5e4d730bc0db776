"""Sources whose columns have types: Parquet files, and pandas, Polars and Arrow frames."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fastrec.data.events.errors import check_size
from fastrec.data.events.sources.chunk import Chunk, Request
from fastrec.data.events.vocabulary import as_arrow

BATCH_ROWS = 1 << 20
FRAME = "the data frame"


def read_parquet(path: Path, request: Request) -> Iterator[Chunk]:
    """Yield the requested columns in batches. Rows count from 1."""
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        check_size(file.metadata.num_rows)
        names = file.schema_arrow.names
        kept = [names[i] for i in _kept_columns(names, request, str(path))]
        yield from _numbered(file.iter_batches(BATCH_ROWS, columns=kept), request, str(path), first=1)


def read_frame(frame: Any, request: Request) -> Iterator[Chunk]:
    """Yield the requested columns in batches. Rows count from 0, as the frame's own positions do."""
    if hasattr(frame, "iloc"):  # pandas, where an unrelated column may hold what Arrow cannot
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        names = [str(name) for name in frame.columns]
        kept = _kept_columns(names, request, FRAME)
        table = pa.table([as_arrow(frame.iloc[:, i]) for i in kept], [names[i] for i in kept])
    else:
        table = pa.table(frame)
        table = table.select(_kept_columns(table.column_names, request, FRAME))
    slices = (table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS))
    yield from _numbered(slices, request, FRAME, first=0)


def _kept_columns(names: Sequence[str], request: Request, source: str) -> list[int]:
    positions = request.locate(names, source)
    return list(range(len(names))) if request.whole_rows else sorted(set(positions.values()))


def _numbered(batches: Iterable[Any], request: Request, source: str, first: int) -> Iterator[Chunk]:
    for batch in batches:
        table = pa.table(batch)
        yield Chunk(table, request.locate(table.column_names, source), source, "row", first + np.arange(len(table)))
        first += len(table)
