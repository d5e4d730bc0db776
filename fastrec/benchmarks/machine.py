"""The machine that a run is made on: what it is, and how fast it can go."""

import platform
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from fastrec import __version__
from fastrec.benchmarks.case import Setup
from fastrec.benchmarks.memory import keep_freed_memory
from fastrec.benchmarks.results import Limits
from fastrec.benchmarks.timing import time_interleaved
from fastrec_kernels.backends import choose


def prepare_process(tune_allocator: bool = True) -> bool:
    """Give the baselines their best settings, for the rest of this process. Returns whether the allocator is tuned."""
    torch.backends.cudnn.benchmark = True
    return tune_allocator and keep_freed_memory()


def describe(setup: Setup, allocator_tuned: bool) -> dict[str, Any]:
    device = setup.device
    versions = {"fastrec": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in "triton", "numba", "polars", "duckdb":
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "date": date.today().isoformat(),
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "vector_bits": _vector_bits() if device.type == "cpu" else None,
        "threads": torch.get_num_threads(),
        "dtype": str(setup.dtype).removeprefix("torch."),
        "autocast": setup.mixed,
        "backend": choose(device, setup.storage),
        "allocator_tuned": allocator_tuned,
        "versions": versions,
    }


def _vector_bits() -> int:
    from fastrec_kernels.cpu.host import LANES  # which loads Numba

    return 32 * LANES


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


@torch.no_grad()
def measure_limits(setup: Setup, seconds: float = 1.0) -> Limits:
    """The best single timing of several large products, and of a copy far larger than the caches."""
    device = setup.device
    size, copied = (1024, 2**28) if device.type == "cpu" else (8192, 2**30)
    left, right = (torch.randn(size, size, device=device, dtype=setup.dtype) for _ in range(2))
    source = torch.ones(copied // 4, device=device)
    destination = torch.empty_like(source)
    calls: dict[str, Callable[[], object]] = {"product": lambda: left @ right.T}
    if device.type == "cpu" and setup.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On AMD processors oneDNN runs at twice the rate of torch.mm, which uses MKL.
        blocked = left.to_mkldnn(), right.to_mkldnn()
        images = left.view(16, 8, size // 128, size).permute(0, 3, 1, 2)
        calls["oneDNN product"] = lambda: functional.linear(*blocked)
        calls["oneDNN convolution"] = lambda: functional.conv2d(images, right.view(size, size, 1, 1))
    product = min(timing.best for timing in time_interleaved(calls, device, 0.7 * seconds, rounds=3).values())
    copy = time_interleaved({"copy": lambda: destination.copy_(source)}, device, 0.3 * seconds, rounds=3)["copy"]
    return Limits(2 * size**3 / product, 2 * copied / copy.best)
