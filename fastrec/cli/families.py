"""Sends `evaluate` and `predict` to the code of the model that a run holds."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

FAMILIES = {
    "naml": "fastrec.training.naml",
    "din": "fastrec.training.din",
    "edin": "fastrec.training.din",
    "dinmp": "fastrec.training.din",
}


def dispatch(action: str, folder: Path, device: str, dtype: str, **options: Any) -> Any:
    """Call the family's `action(run, runtime=..., **options)` with the options that the user gave."""
    from fastrec.training import Run, Runtime

    run = Run.open(folder)
    if run.model not in FAMILIES:
        raise ValueError(f"{folder} holds a model of the unknown kind {run.model!r}: upgrade fastrec")
    function = getattr(import_module(FAMILIES[run.model]), action)
    given = {name: value for name, value in options.items() if value is not None}
    for name in sorted(given.keys() - inspect.signature(function).parameters.keys()):
        option = "an option for a log's columns" if name == "columns" else f"--{name.replace('_', '-')}"
        raise ValueError(f"{option} does not apply to a {run.model} run")
    return function(run, runtime=Runtime.start(device, dtype), **given)
