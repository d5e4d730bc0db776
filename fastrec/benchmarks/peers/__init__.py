"""Other libraries' models, as the benchmarks and the tests of `accelerate` build them. None is a dependency."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fastrec.adapters import accelerate

LIBRARIES = {  # a short name -> the package, and the library's own name
    "deepctr": ("deepctr_torch", "DeepCTR-Torch"),
    "fuxictr": ("fuxictr", "FuxiCTR"),
    "rechub": ("torch_rechub", "torch-rechub"),
    "recbole": ("recbole", "RecBole"),
}


def is_installed(library: str) -> bool:
    return find_spec(LIBRARIES[library][0]) is not None


def load(library: str, module: str) -> Any:
    """One of a library's modules. DeepCTR-Torch asks PyPI for its newest version on import, so that is stubbed."""
    package = LIBRARIES[library][0]
    if library == "deepctr" and package not in sys.modules:
        stub: Any = ModuleType("deepctr_torch.utils")
        stub.check_version = lambda version: None
        sys.modules[stub.__name__] = stub
    # Importing RecBole's sequential models turns anomaly detection on, which would slow everything that follows.
    with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
        return import_module(f"{package}.{module}")


def accelerated(model: nn.Module) -> nn.Module:
    """`accelerate`, which must swap every layer that it knows: a kept one would be compared with itself."""
    report = accelerate(model)
    if report.kept or not report.swapped:
        raise RuntimeError(str(report))
    return model
