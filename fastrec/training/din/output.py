"""Writes samples with their scores."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fastrec.files import atomic_file
from fastrec.progress import say

SCORE = "score"
ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
# What a spreadsheet would run. Numbers, and ids such as -4xQ_z or @name, cannot call anything and stay as they are.
FORMULA = r"^\s*(=|[-+@].*[^\pL\pN_.,\-])"
SIGNED_NUMBER = r"^\s*[-+][\d.,]+([eE][-+]?\d+)?\s*$"


def check_name(path: Path) -> None:
    """The name chooses the format, so one that promises another is refused."""
    if not path.name.lower().endswith(ENDINGS):
        raise ValueError(f"the name of the scores must end in one of {', '.join(ENDINGS)}, unlike {path}")


def write_scores(path: Path, samples: pa.Table, scores: np.ndarray) -> None:
    table, name = samples.append_column(SCORE, pa.array(scores)), path.name.lower()
    with atomic_file(path) as draft:
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(table, draft)
            return
        options = pyarrow.csv.WriteOptions(delimiter="\t" if name.removesuffix(".gz").endswith(".tsv") else ",")
        with pa.output_stream(draft, compression="gzip" if name.endswith(".gz") else None) as stream:
            pyarrow.csv.write_csv(_as_cells(table), stream, options)


def _as_cells(table: pa.Table) -> pa.Table:
    columns, changed = [pa.chunked_array([table.column_names]), *table.columns], 0
    for position, column in enumerate(columns):
        if pa.types.is_nested(column.type):
            raise ValueError(f"CSV cannot hold the column {table.column_names[position - 1]!r}: write to .parquet")
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if column.type in (pa.string(), pa.large_string(), pa.string_view()):
            column = column.cast(pa.large_string())
            runs = pc.and_not(*(pc.match_substring_regex(column, f"(?s){each}") for each in (FORMULA, SIGNED_NUMBER)))
            if count := pc.sum(runs).as_py():
                column, changed = pc.if_else(runs, pc.utf8_replace_slice(column, 0, 0, "'"), column), changed + count
        columns[position] = column
    if changed:
        say(f"Put ' before cells that a spreadsheet would run as formulas: {changed:,}. Parquet keeps them as they are")
    return pa.Table.from_arrays(columns[1:], names=columns[0].to_pylist())
