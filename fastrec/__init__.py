"""Fast attention pooling, TextCNN and behaviour aggregates, and the recommenders built on them."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names resolve on first use, so that `fastrec --help` does not wait for torch.
_HOMES = {
    "EventLog": "fastrec.data.events",
    "accelerate": "fastrec.adapters",
    "backend": "fastrec_kernels.backends",
    "profile": "fastrec.profiling",
    "restore": "fastrec.adapters",
}
_PACKAGES = ("models", "nn")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _PACKAGES:
        return import_module(f"fastrec.{name}")
    raise AttributeError(f"module 'fastrec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_PACKAGES, "__version__"])
