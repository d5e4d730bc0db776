"""The JIT policy: how every Numba function is compiled, and how its work is divided.

A kernel is compiled once, as a serial function of `(task, tasks, ...)`. `parallel` then calls it for each task.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastrec_kernels.cpu.cache import disk_cache, name_closure
from fastrec_kernels.cpu.threads import parallel, task_count, thread_count

__all__ = ["helper", "jit", "parallel", "routine", "share", "share_segments", "task_count", "thread_count"]

# `nnan` and `ninf` are left out, so that NaN and infinity propagate as they do in PyTorch.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def jit(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, without the GIL, and cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(name_closure(function))
    if not numba.config.DISABLE_JIT:
        dispatcher._cache = disk_cache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call. It is inlined, and cached as part of them."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(name_closure(function))


def routine(function: Callable[..., Any]) -> Any:
    """A helper that is too large to inline at every call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(name_closure(function))


@helper
def share(total: int, task: int, tasks: int) -> tuple[int, int]:
    """The start and stop of this task's even share of `range(total)`."""
    return total * task // tasks, total * (task + 1) // tasks


@helper
def _first_segment(offsets: np.ndarray, task: int, tasks: int) -> int:
    low, high = 0, len(offsets) - 1
    wanted = (offsets[high] - offsets[0] + high) * task // tasks
    while low < high:
        middle = (low + high) // 2
        if offsets[middle] - offsets[0] + middle < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def share_segments(offsets: np.ndarray, task: int, tasks: int) -> tuple[int, int]:
    """The start and stop of this task's whole segments, balanced by their rows. Empty segments count as one row."""
    return _first_segment(offsets, task, tasks), _first_segment(offsets, task + 1, tasks)
