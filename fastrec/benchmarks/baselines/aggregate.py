"""Key-vectors by a join and a group-by, on integer columns that are already in the library's own memory."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

Columns = Mapping[str, np.ndarray]  # events: user, item, time, category. Samples: sample, user, until
QUERY = """
    SELECT sample, item, count(*) AS count, max(time) AS last_time, any_value(category) AS category
    FROM events JOIN samples USING ("user") WHERE time < until GROUP BY sample, item
"""


def with_polars(events: Columns, samples: Columns, threads: int, engine: Any) -> Callable[[], Any]:
    os.environ.setdefault("POLARS_MAX_THREADS", str(threads))  # read once, at import
    import polars as pl

    visible = pl.LazyFrame(events).join(pl.LazyFrame(samples), on="user").filter(pl.col("time") < pl.col("until"))
    query = visible.group_by("sample", "item").agg(
        count=pl.len(), last_time=pl.col("time").max(), category=pl.col("category").first()
    )
    return lambda: query.collect(engine=engine)


def with_duckdb(events: Columns, samples: Columns, threads: int) -> Callable[[], Any]:
    import duckdb

    connection = duckdb.connect(config={"threads": threads, "autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")
    for name, columns in ("events", events), ("samples", samples):
        connection.from_arrow(pa.table(columns)).create(name)
    return lambda: connection.sql(QUERY).to_arrow_table()
