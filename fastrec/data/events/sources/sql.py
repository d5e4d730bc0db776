"""DuckDB as a library of functions over text: it parses JSON and the less common spellings of a time."""

from typing import Any

import pyarrow as pa

_OFFLINE = {"autoinstall_known_extensions": False, "enable_external_access": False}


def select(query: str, text: pa.Array, **parameters: Any) -> pa.Table:
    """Run a query over `source`, a table with the one column `text`. Rows keep their order, and times are in UTC."""
    import duckdb

    with duckdb.connect(config=dict(_OFFLINE)) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        connection.register("source", pa.table({"text": text}))
        try:
            return pa.table(connection.sql(query, params=parameters or None))
        except (duckdb.InvalidInputException, duckdb.NotImplementedException) as error:
            raise pa.ArrowInvalid(str(error).splitlines()[0]) from None
