"""Measures one case: warm up, compare, find the peak memory, then time."""

import gc
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from fastrec.benchmarks.case import Case, Contender, Outputs, Setup, Workload
from fastrec.benchmarks.compare import compare, tolerance
from fastrec.benchmarks.memory import peak_bytes
from fastrec.benchmarks.results import FASTREC, Limits, Measurement, Result
from fastrec.benchmarks.timing import synchronize, time_interleaved

TARGET_DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}


@dataclass(frozen=True)
class Effort:
    """How much of a case is measured, and for how long."""

    compile: bool | Collection[str] = False  # all compiled baselines, none, or those of these roles
    baselines: Collection[str] | None = None  # the roles that run beside fastrec; None for all
    seconds: float = 2.0
    rounds: int = 5
    memory: bool = True
    show_profile: Callable[[str], None] | None = None  # receives a table of fastrec's operations and kernels

    def includes(self, contender: Contender) -> bool:
        if contender.role != FASTREC and self.baselines is not None and contender.role not in self.baselines:
            return False
        if not contender.compiled:
            return True
        return self.compile if isinstance(self.compile, bool) else contender.role in self.compile


def run_case(case: Case, setup: Setup, effort: Effort, limits: Limits | None = None) -> Result:
    """Whatever fails, running out of memory included, is recorded in the result and not raised."""
    result = blank_result(case, setup)
    with _recording_errors(result):
        result = run_workload(case, case.workload(setup), setup, effort, limits)
    with _recording_errors(result):
        release(setup.device)
    return result


def blank_result(case: Case, setup: Setup, error: str | None = None) -> Result:
    """Targets hold in one precision for each kind of device."""
    has_targets = setup.dtype == TARGET_DTYPES.get(setup.device.type) and not setup.mixed
    return Result(case.name, case.title, dict(case.shape), list(case.targets) if has_targets else [], error=error)


def run_workload(case: Case, workload: Workload, setup: Setup, effort: Effort, limits: Limits | None = None) -> Result:
    result = blank_result(case, setup)
    result.items, result.unit, result.note = workload.items, workload.unit, workload.note
    result.operations = workload.operations
    if limits and (workload.operations or workload.bytes_moved):
        result.least_seconds = max(workload.operations / limits.matrix_rate, workload.bytes_moved / limits.bandwidth)
    result.measurements = [Measurement(c.name, c.role, gradient_bytes=c.gradient_bytes) for c in workload.contenders]
    entries = [(c, m) for c, m in zip(workload.contenders, result.measurements, strict=True) if effort.includes(c)]

    result.compared_with = _compare_outputs(entries, setup)
    for contender, measurement in entries:
        if measurement.error:
            continue
        with _recording_errors(measurement):
            for _ in range(max(contender.warm_ups, contender.outputs is None)):
                contender.run()
            if effort.memory and contender.traced:
                measurement.peak_bytes = peak_bytes(contender.run, setup.device)
            synchronize(setup.device)

    calls = {contender.name: contender.run for contender, measurement in entries if not measurement.error}
    timings = time_interleaved(calls, setup.device, effort.seconds, effort.rounds)
    for measurement in result.measurements:
        measurement.timing = timings.get(measurement.name)
    if effort.show_profile and FASTREC in calls:
        with _recording_errors(Measurement("profile", FASTREC)):  # some machines forbid profiling; the timings stand
            effort.show_profile(f"\n{case.name}, one call of fastrec:\n{_profile_table(calls[FASTREC], setup.device)}")
    return result


def _compare_outputs(entries: list[tuple[Contender, Measurement]], setup: Setup) -> str | None:
    """Compare each contender with the first baseline that gives outputs, and return that one's name."""
    expected: Outputs = {}
    source = None
    for contender, measurement in sorted(entries, key=lambda entry: entry[0].role == FASTREC):
        if contender.outputs is None:
            continue
        with _recording_errors(measurement):
            outputs = contender.outputs()
            if source:
                measurement.difference, measurement.mismatch = compare(outputs, expected, tolerance(setup))
            elif contender.role != FASTREC:
                expected, source = outputs, contender.name
            del outputs
    return source


@contextmanager
def _recording_errors(record: Result | Measurement) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        record.error = record.error or "out of memory"
    except Exception as error:
        if os.environ.get("FASTREC_TRACEBACK"):
            traceback.print_exc()
        record.error = record.error or one_line(error)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def release(device: torch.device) -> None:
    """Forget the last case's tensors and compiled graphs."""
    if "torch._dynamo" in sys.modules:  # after eight shapes of one function, it would silently stop compiling
        torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _profile_table(call: Callable[[], object], device: torch.device, calls: int = 5) -> str:
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], acc_events=True) as profiler:
        for _ in range(calls):
            call()
        synchronize(device)
    rows = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if not on_gpu or not (event.device_type == torch.autograd.DeviceType.CPU or event.is_user_annotation)
    ]
    total = sum(row[0] for row in rows), sum(row[1] for row in rows), "all kernels" if on_gpu else "all operations"
    shown = [total, *sorted(rows, reverse=True)[:20]]
    return "\n".join(f"{time / calls:10.1f} µs {count / calls:6.1f} ×  {name[:90]}" for time, count, name in shown)
