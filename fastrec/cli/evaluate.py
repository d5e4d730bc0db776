"""`fastrec evaluate`."""

import json
import math
from typing import Annotated

from typer import Option

from fastrec.cli.columns import Columns, if_given, with_columns
from fastrec.cli.families import dispatch
from fastrec.cli.options import Device, Dtype, RunFolder


@with_columns
def evaluate(
    run: RunFolder,
    data: Annotated[str | None, Option(metavar="PATH", help="A MIND split folder, or an event log.")] = None,
    period: Annotated[str | None, Option(help="DIN family: train, validation, test (the default) or all.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: Device = "auto",
    dtype: Dtype = "fp32",
    *,
    columns: Columns,
) -> None:
    """Print a trained model's metrics on labelled data. A log's columns are those of training, unless given."""
    from fastrec.progress import is_first_rank

    metrics = dispatch("evaluate", run, device, dtype, data=data, period=period, columns=if_given(columns))
    if not is_first_rank():
        return
    if as_json:
        print(json.dumps({name: None if math.isnan(value) else value for name, value in metrics.items()}))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:<{width}}  {value if isinstance(value, int) else format(value, '.4f')}")
