"""Compiles kernels for a card that is not there, with the arguments of their real launches."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from fastrec_kernels import backends
from fastrec_kernels.gpu import launch

SHARED_KB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_89": 99,
    "sm_90": 227,
    "sm_120": 99,
    "gfx90a": 64,
    "gfx942": 64,
}


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    multiplies: bool  # the kernel has a `tl.dot`
    matrix_instruction: str  # empty if it does not use tensor cores


@contextmanager
def rehearsing(arch: str, take_launch: Callable[..., None]) -> Iterator[None]:
    """Layers on CPU tensors go the Triton way, but hand each launch over. What they return is meaningless."""
    with (
        patch.object(launch, "rehearsal", launch.Rehearsal(launch.Card(arch, 128), take_launch)),
        patch.object(backends, "triton_takes_cpu_tensors", True),
        backends.backend("triton"),
    ):
        yield


class _Driver(NamedTuple):
    """As much of a driver as compiling needs."""

    arch: str

    def get_current_target(self) -> GPUTarget:
        if self.arch.startswith("sm_"):
            return GPUTarget("cuda", int(self.arch[3:]), 32)
        return GPUTarget("hip", self.arch, 64)

    def get_current_device(self) -> str:
        return self.arch  # keys Triton's cache in memory

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_launch(arch: str, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> Any:
    with patch.object(triton.runtime.driver, "_active", _Driver(arch)):
        return kernel.warmup(*args, grid=grid, **constants)


def resources(compiled: Any) -> Resources:
    if "ptx" in compiled.asm:
        code = compiled.asm["ptx"]
        report = _assemble(code)
        registers, spilled = _number(r"Used (\d+) registers", report), _number(r"(\d+) bytes spill stores", report)
    else:
        code = compiled.asm["amdgcn"]
        registers, spilled = _number(r"\.vgpr_count:\s+(\d+)", code), 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", code)
    instruction = next((name for name in ("wgmma", "mma.sync", "v_mfma") if name in code), "")
    return Resources(registers, spilled, compiled.metadata.shared, "tt.dot" in compiled.asm["ttir"], instruction)


def _assemble(ptx: str) -> str:
    """Triton keeps no report of its own run of ptxas."""
    arch = re.findall(r"\.target (sm_\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name", arch, "kernel.ptx"]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
