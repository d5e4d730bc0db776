"""Runs the tasks of a kernel on PyTorch's own threads.

Numba's threading layers are never started: they reset torch's thread count, and kill forked workers or concurrent
callers. A second pool would also lose its cores to torch's, whose threads spin for a while after each operation.
"""

import ctypes
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

MIN_TASK_NANOSECONDS = 40_000  # a shorter task costs more to hand to another thread than to do

_Worker = ctypes.CFUNCTYPE(None, ctypes.py_object)
_forked = multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) in ("fork", None)


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def thread_count() -> int:
    """Torch's thread count, or Numba's where torch is not imported. A forked process has lost its pool, and gets 1."""
    if _forked:
        return 1
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else numba.config.NUMBA_NUM_THREADS


def task_count(nanoseconds: float) -> int:
    """How many tasks to make of a job that would take one core about this long: at least 1, at most one a thread."""
    worthwhile = int(nanoseconds // MIN_TASK_NANOSECONDS)
    return min(worthwhile, thread_count()) if worthwhile > 1 else 1


def parallel(kernel: Callable[..., None], tasks: int, *args: Any) -> None:
    """Call `kernel(task, tasks, *args)` for each task, and wait. One task runs directly on the calling thread."""
    if tasks == 1:
        kernel(0, 1, *args)
        return
    pending = iter(range(tasks))
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for task in pending:
                kernel(task, tasks, *args)
        except BaseException as error:  # an exception cannot cross the OpenMP runtime
            errors.append(error)

    threads = thread_count()
    if threads == 1:
        work()
    elif "torch" in sys.modules and (start_team := _openmp_entry()):
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out, and torch would restart them.
        start_team(_call, work, threads, 0)
    else:
        for future in [_own_pool().submit(work) for _ in range(min(threads, tasks))]:
            future.result()
    if errors:
        raise errors[0]


@_Worker
def _call(work: Callable[[], None]) -> None:
    work()


@functools.cache
def _openmp_entry() -> Any:
    """What `#pragma omp parallel` calls in the runtime that torch is linked to, or None if it has no such entry."""
    try:
        entry = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    entry.argtypes, entry.restype = [_Worker, ctypes.py_object, ctypes.c_uint, ctypes.c_uint], None
    return entry


@functools.cache
def _own_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastrec")
