"""`fastrec predict`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fastrec.cli.columns import Columns, if_given, with_columns
from fastrec.cli.families import dispatch
from fastrec.cli.options import Device, Dtype, RunFolder
from fastrec.files import require_writable


@with_columns
def predict(
    run: RunFolder,
    out: Annotated[Path, Option(help="The file to write: MIND's prediction.txt, or scores as .csv, .tsv or .parquet.")],
    data: Annotated[str | None, Option(metavar="PATH", help="A MIND split folder, or an event log.")] = None,
    samples: Annotated[Path | None, Option(help="DIN family: the rows to score.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    device: Device = "auto",
    dtype: Dtype = "fp32",
    *,
    columns: Columns,
) -> None:
    """Rank MIND impressions, or score samples against an event log."""
    from fastrec.progress import say

    if out.is_dir():
        raise IsADirectoryError(f"{out} is a folder: give --out the name of a file")
    if data and out.exists() and Path(data).exists() and out.samefile(data):
        raise ValueError(f"{out} is the log itself: choose another --out")
    if out.exists() and out.stat().st_size and not overwrite:
        raise FileExistsError(f"{out} already exists: pass --overwrite, or choose another --out")
    require_writable(out)
    dispatch("predict", run, device, dtype, out=out, data=data, samples=samples, columns=if_given(columns))
    say(f"Wrote {out}")
