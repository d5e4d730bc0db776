"""Peak memory of a call, and the allocator's settings."""

import ctypes
import os
import platform
import tracemalloc
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

M_TRIM_THRESHOLD, M_MMAP_MAX, NEVER = -1, -4, -1  # from malloc.h and mallopt(3)


def keep_freed_memory() -> bool:
    """Make glibc reuse freed memory in this process, for good. Returns whether it could.

    By default every large temporary is mapped afresh, and the page faults double the times of padded PyTorch.
    This equals MALLOC_MMAP_MAX_=0 with a huge MALLOC_TRIM_THRESHOLD_, but child processes do not inherit it.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, NEVER))


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most that one call holds at once on the device, beyond what existed before it. None if it cannot be seen."""
    if device.type == "cpu":
        return _host_peak(call)
    if device.type != "cuda":
        return None
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def _host_peak(call: Callable[[], object]) -> int:
    """PyTorch's peak plus that of NumPy and Numba, which only tracemalloc sees. The sum errs against the kernels."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports every start and stop
    tracing = tracemalloc.is_tracing()
    profiler: Any = profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True)
    with profiler:
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            call()
            arrays = tracemalloc.get_traced_memory()[1] - before
        finally:
            if not tracing:
                tracemalloc.stop()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return arrays + max(accumulate((event.nbytes() for event in events), initial=0))
