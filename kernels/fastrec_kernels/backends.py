"""Which implementation an operation runs, and in which precision."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "reference", "numba", "triton")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_HAS_TRITON = find_spec("triton") is not None
triton_takes_cpu_tensors = os.environ.get("TRITON_INTERPRET") == "1"
_DEFAULT = os.environ.get("FASTREC_BACKEND") or "auto"
_logged: set[str] = set()


class _Request(threading.local):
    def __init__(self) -> None:
        self.name = _DEFAULT


_request = _Request()


class Plan(NamedTuple):
    """How one call of a layer runs."""

    backend: str
    dtype: torch.dtype  # of the rows that kernels read and write
    result: torch.dtype  # of what the caller gets back

    def hand_over(self, pooled: Tensor, *shape: int) -> Tensor:
        """A result of this shape that the caller may change in place, though the backward pass reads the original."""
        if pooled.dtype != self.result:
            pooled = pooled.to(self.result)
        elif pooled.requires_grad and self.backend != "reference":
            return pooled.clone() if pooled.dim() == len(shape) == 2 else torch.view_copy(pooled, shape)
        return pooled.reshape(*shape)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's fastrec layers on "reference", "numba" or "triton"; "auto" chooses by device."""
    _check_name(name, "backend")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def plan(values: Tensor, **others: Tensor | None) -> Plan:
    """Check that `others` go with `values`, then choose the backend and the precision."""
    if not values.is_floating_point():
        raise TypeError(f"the input must be a floating-point tensor, got {values.dtype}")
    device, dtype = values.device, values.dtype
    kind = "cpu" if values.is_cpu else device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64
    for name, other in others.items():
        if other is None:
            continue
        check_device(name, other, device)
        if other.dtype != dtype and not (autocast and other.dtype in KERNEL_DTYPES):
            raise TypeError(f"{name} is {other.dtype} but the input is {dtype}: cast one, or use autocast")
    result = torch.get_autocast_dtype(kind) if autocast else dtype
    name = choose(device, dtype)
    return Plan(name, torch.float32 if name == "numba" else result, result)


def choose(device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs an operation on such tensors now."""
    name = _request.name
    _check_name(name, "FASTREC_BACKEND")
    if name == "reference":
        return name
    if is_recording():
        return fall_back("a graph is being traced or exported")
    if dtype not in KERNEL_DTYPES:
        return fall_back(f"the kernels do not take {dtype}")
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return fall_back("a torch.func transform is active")
    if name == "auto" and device.type == "cpu":
        return "numba"
    if name == "numba" and device.type != "cpu":
        raise ValueError(f"the numba backend needs tensors on the CPU, got {device}")
    if name == "triton" and not _HAS_TRITON:
        raise ValueError("the triton backend needs the triton package, which is not installed")
    if name == "triton" and device.type == "cpu" and not triton_takes_cpu_tensors:
        raise ValueError("the triton backend needs tensors on a GPU, or TRITON_INTERPRET=1 set before Python starts")
    if name != "auto":
        return name
    if device.type != "cuda":
        return fall_back(f"there are no kernels for {device.type} devices")
    if not torch.version.hip and torch.cuda.get_device_capability(device)[0] < 8:
        return fall_back("Triton needs a card of compute capability 8.0 or newer")
    return "triton" if _HAS_TRITON else fall_back("Triton is not installed")


def is_automatic() -> bool:
    """Whether a call may take a route by its size: no backend was named, and nothing records or transforms it."""
    if torch.compiler.is_compiling() or _request.name != "auto" or is_recording():
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def is_recording() -> bool:
    """Whether a graph is being captured for use outside Python, where kernels cannot follow."""
    # Under torch 2.11's torch.compile, `is_exporting()` is always true. The flag behind it is right.
    return torch._C._get_tracing_state() is not None or torch.compiler._is_exporting_flag


def without_autocast(device: str, function: Callable[..., Any], *args: Any) -> Any:
    """Suspend autocast, which is on, for one call. This costs a tenth of what `torch.autocast` does."""
    torch.set_autocast_enabled(device, False)
    try:
        return function(*args)
    finally:
        torch.set_autocast_enabled(device, True)


def fall_back(reason: str) -> str:
    """Choose the reference backend, and log each reason once."""
    if not torch.compiler.is_compiling() and reason not in _logged:
        _logged.add(reason)
        logging.getLogger("fastrec").warning("fastrec uses its plain PyTorch backend: %s", reason)
    return "reference"


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the input is on {device}")


def _check_name(name: str, source: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown {source} {name!r}: choose one of {', '.join(BACKENDS)}")
