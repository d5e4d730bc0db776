"""From what a user types to a setup and shapes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fastrec.benchmarks.case import Case, Setup
from fastrec.benchmarks.results import REFERENCE, STANDARD, TUNED
from fastrec.training.runtime import DTYPES as TRAINING_DTYPES
from fastrec.training.runtime import choose_device

DTYPES = TRAINING_DTYPES | {"fp16": torch.float16, "float16": torch.float16}
SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
RANGES = {"fill": (0.0, 1.0), "dropout": (0.0, 1.0), "skew": (0.0, 4.0)}


def make_setup(device: str, dtype: str | None, autocast: bool = False) -> Setup:
    """Also makes a GPU the current one. The default precision is that of the targets: bf16 on a GPU, else fp32."""
    chosen = choose_device(device)
    dtype = (dtype or ("bf16" if autocast or chosen.type == "cuda" else "fp32")).lower()
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be fp32, bf16 or fp16, not {dtype!r}")
    if autocast and DTYPES[dtype] == torch.float32:
        raise ValueError("--autocast needs --dtype bf16 or fp16")
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return Setup(chosen, DTYPES[dtype], autocast)


def reshape(cases: Sequence[Case], settings: Sequence[str], tiny: bool = False) -> list[Case]:
    """Apply settings such as "batch=256" and "hidden=64,32" to every case that has such a size."""
    changes = {}
    known = {name for case in cases for name in case.shape}
    for setting in " ".join(settings).split():
        name, equals, text = (part.lower() for part in setting.partition("="))
        if not equals or name not in known:
            raise ValueError(f"--shape takes NAME=VALUE with one of {', '.join(sorted(known))}; got {setting!r}")
        changes[name] = text
    reshaped = []
    for case in cases:
        values = {name: _parse(name, text, case) for name, text in changes.items() if name in case.shape}
        reshaped.append(case.reshaped({**(case.tiny if tiny else {}), **values}))
    return reshaped


def _parse(name: str, text: str, case: Case) -> Any:
    """The value has the type of the one that it replaces."""
    like = case.shape[name]
    low, high = RANGES.get(name, (1, math.inf))
    if isinstance(like, str):
        return text
    if isinstance(like, bool):
        if text not in SWITCHES:
            raise ValueError(f"{name} must be true or false, not {text!r}")
        return SWITCHES[text]
    try:
        values = tuple(map(int, text.split(","))) if isinstance(like, tuple) else (type(like)(text),)
        if all(low <= value <= high for value in values):
            return values if isinstance(like, tuple) else values[0]
    except ValueError:
        pass
    whole = "whole numbers, separated by commas, each" if isinstance(like, tuple) else "one whole number,"
    wanted = f"a number from {low:g} to {high:g}" if name in RANGES else f"{whole} at least 1"
    raise ValueError(f"in {case.name}, {name} must be {wanted}; got {text!r}")


def roles(text: str) -> set[str] | None:
    """The baselines that `--baselines` names; None for all."""
    names = {name.strip() for name in text.lower().split(",")}
    if names in ({"all"}, {"none"}):
        return None if names == {"all"} else set()
    if not names <= {STANDARD, TUNED, REFERENCE}:
        raise ValueError(f"--baselines takes all, none, or some of {STANDARD},{TUNED},{REFERENCE}; got {text!r}")
    return names
