"""`fastrec evaluate`."""

import json
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from fastrec.cli.families import dispatch
from fastrec.cli.options import Device, Dtype, RunFolder


def evaluate(
    run: RunFolder,
    data: Annotated[str | None, Option(metavar="PATH", help="A MIND split folder, or an event log.")] = None,
    items: Annotated[Path | None, Option(help="DIN family: a file with each item's category.")] = None,
    period: Annotated[str | None, Option(help="DIN family: validation or test (the default).")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: Device = "auto",
    dtype: Dtype = "fp32",
) -> None:
    """Print a trained model's metrics on labelled data."""
    from fastrec.progress import is_first_rank

    metrics = dispatch("evaluate", run, device, dtype, data=data, items=items, period=period)
    if not is_first_rank():
        return
    if as_json:
        print(json.dumps({name: None if math.isnan(value) else value for name, value in metrics.items()}))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:<{width}}  {value if isinstance(value, int) else format(value, '.4f')}")
