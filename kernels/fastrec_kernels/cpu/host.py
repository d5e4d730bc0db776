"""The vector registers of the CPU that Numba compiles for, which NUMBA_CPU_FEATURES can narrow."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

_requested = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
_features = set((get_host_cpu_features() if _requested is None else _requested).split(","))

LANES = 16 if "+avx512f" in _features else 8 if "+avx" in _features else 4  # float32 values in a register
REGISTERS = 32 if LANES == 16 or platform.machine().lower() in ("arm64", "aarch64") else 16
VECTOR_BYTES = 4 * LANES
LINE = 16  # floats in a cache line
