"""`fastrec prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastrec.cli.columns import Columns, with_columns


@with_columns
def prepare(
    source: Annotated[str, Argument(metavar="LOG", help="An event log: a file, a folder of files or a quoted glob.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. An earlier prepared log there is replaced.")],
    columns: Columns,
) -> None:
    """Sort and index an event log once, into a folder that every command opens in place of the log."""
    from fastrec.data.events.store import check_destination

    check_destination(out)
    log = columns.read(source)
    log.save(out)
    print(f"Prepared {out}: {log.describe()}")
