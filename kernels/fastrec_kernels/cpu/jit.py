"""The JIT policy: how every Numba function is compiled, and how its work is divided.

A kernel is compiled once, as a serial function of `(task, tasks, ...)`. `parallel` then calls it for each task.
"""

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import numba
import numpy as np

from fastrec_kernels.cpu.cache import disk_cache, name_closure
from fastrec_kernels.cpu.launch import run_on_team, type_code
from fastrec_kernels.cpu.loops import RolledLoops
from fastrec_kernels.cpu.threads import own_pool, task_count, team_entry, thread_count

__all__ = ["helper", "jit", "parallel", "routine", "share", "share_segments", "task_count", "thread_count"]

# `nnan` and `ninf` are left out, so that NaN and infinity propagate as they do in PyTorch.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": RolledLoops,
}
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


def jit(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, without the GIL, and cached on disk."""
    dispatcher: Any = numba.njit(nogil=True, **_OPTIONS)(name_closure(function))
    dispatcher._cache = disk_cache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call. It is inlined, and cached as part of them."""
    return numba.njit(forceinline=True, **_INNER_OPTIONS)(name_closure(function))


def routine(function: Callable[..., Any]) -> Any:
    """A helper that is too large to inline at every call."""
    return numba.njit(**_INNER_OPTIONS)(name_closure(function))


_addresses: dict[Any, dict[int, int]] = {}  # of each kernel's builds, by the type code of their arguments
_latest: dict[Any, tuple[int, int]] = {}


@jit
def _launch(start_team: int, threads: int, code: int, address: int, tasks: int, args: tuple) -> int:
    """Returns the type code of `args`, and runs the build at `address` only if it is the one for them."""
    if type_code(args) == code:
        run_on_team(start_team, threads, address, tasks, args)
    return type_code(args)


def parallel(kernel: Any, tasks: int, *args: Any) -> None:
    """Call `kernel(task, tasks, *args)` for each task, and wait. One task runs directly on the calling thread."""
    if tasks == 1 or (threads := thread_count()) == 1:
        for task in range(tasks):
            kernel(task, tasks, *args)
    elif start_team := team_entry():
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out, and torch would restart them.
        code, address = _latest.get(kernel, (-1, 0))
        while (needed := _launch(start_team, threads, code, address, tasks, args)) != code:
            code, address = _latest[kernel] = needed, _address(kernel, needed, args)
    else:
        _run_on_own_pool(kernel, tasks, threads, args)


def _address(kernel: Any, code: int, args: tuple) -> int:
    known = _addresses.setdefault(kernel, {})
    if code not in known:
        kinds = tuple(numba.typeof(arg) for arg in (0, 0, *args))
        kernel.compile(kinds)
        build = kernel.overloads[kinds]
        if build.signature.return_type != numba.types.none:
            raise TypeError(f"{kernel.__name__} runs as tasks, so it must return nothing")
        known[code] = build.library.get_pointer_to_function(build.fndesc.llvm_func_name)
    return known[code]


def _run_on_own_pool(kernel: Any, tasks: int, threads: int, args: tuple) -> None:
    def work(first: int) -> None:
        for task in range(first, tasks, threads):
            kernel(task, tasks, *args)

    for future in wait([own_pool().submit(work, first) for first in range(min(threads, tasks))]).done:
        future.result()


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
