"""The threads that kernels run on: PyTorch's own OpenMP team where there is one.

Numba's threading layers are never started: they reset torch's thread count, and kill forked workers or concurrent
callers. A second pool would also lose its cores to torch's, whose threads spin for a while after each operation.
"""

import ctypes
import functools
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numba

MIN_TASK_NANOSECONDS = 10_000  # a shorter task costs more to hand to another thread than to do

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
    return torch.get_num_threads() if torch else numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


def task_count(nanoseconds: float) -> int:
    """How many tasks to make of a job that would take one core about this long: at least 1, at most one a thread."""
    if nanoseconds < 2 * MIN_TASK_NANOSECONDS:
        return 1
    shortest = MIN_TASK_NANOSECONDS if team_entry() else 10 * MIN_TASK_NANOSECONDS  # Python's threads are slow to wake
    return max(1, min(int(nanoseconds // shortest), thread_count()))


def team_entry() -> int:
    """The address of what `#pragma omp parallel` calls in torch's OpenMP runtime, or 0 if there is none."""
    return _find_team_entry() if "torch" in sys.modules else 0


@functools.cache
def _find_team_entry() -> int:
    try:
        entry = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


@functools.cache
def own_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastrec")
