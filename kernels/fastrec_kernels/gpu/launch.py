"""The one place from which Triton kernels are launched."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from fastrec_kernels.gpu import interpreter

if triton.knobs.runtime.interpret:
    interpreter.repair()


class Card(NamedTuple):
    """What launch settings depend on."""

    arch: str  # "sm_90", "gfx942"
    processors: int

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")


class Rehearsal(NamedTuple):
    """Takes the launches in place of a card, to compile or inspect them."""

    card: Card
    launch: Callable[..., None]


rehearsal: Rehearsal | None = None


def card(device: torch.device) -> Card:
    return _card(device) if rehearsal is None else rehearsal.card


@cache
def _card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("interpreter", 2)
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    return Card(arch, found.multi_processor_count)


def precision(like: torch.Tensor) -> str:
    """How `tl.dot` multiplies float32: in TF32 only where torch's matrix products may."""
    if like.dtype != torch.float32 or not card(like.device).is_nvidia:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run on the device of the first argument, and on that device's current stream. An empty grid does nothing."""
    if 0 in grid:
        return
    device = args[0].device
    if rehearsal is not None:
        rehearsal.launch(kernel, grid, *args, **constants)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*args, **constants)
    else:
        kernel[grid](*args, **constants)


def settle_keys(*functions: Any) -> None:
    """Call this on the helpers that read a global constant, innermost first.

    Triton's cache key for a kernel depends on whether those were hashed before it, so on what else has run.
    """
    for function in functions:
        getattr(function, "cache_key", None)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def cover(size: int, most: int = 2**30) -> int:
    """The smallest tile side that holds `size` and that `tl.dot` takes, up to `most`."""
    return min(max(1 << (size - 1).bit_length(), 16), most)
