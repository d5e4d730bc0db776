"""The stages of a recorded run: commands, warming the compilers' caches, and timing."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

import torch

from bench.processes import ROOT
from bench.workers import kill_group, run_jobs
from fastrec.benchmarks.case import Case, Setup
from fastrec.benchmarks.machine import prepare_process
from fastrec.benchmarks.results import COMPILED, FASTREC, Limits, Result
from fastrec.benchmarks.runner import Effort, blank_result, release, run_case
from fastrec.benchmarks.timing import synchronize

CASE_SECONDS = 150  # a case that takes longer is taken to hang
say = partial(print, flush=True)


@contextmanager
def running_python(arguments: Sequence[str]) -> Iterator[Callable[[float], str]]:
    """Start Python in the checkout. Yields a function that waits at most so many seconds, and says how it went."""
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0)

    def finish(seconds: float) -> str:
        try:
            code = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return "out of time"
        return f"failed with status {code}" if code else "passed"

    try:
        yield finish
    finally:
        if process.returncode is None:
            kill_group(process.pid)
            process.wait()


@contextmanager
def _returning_memory() -> Iterator[None]:
    """Processes that compile share the card, and would not all fit if each kept the most that it ever used."""
    done = Event()

    def keep_returning() -> None:
        while not done.wait(1):
            torch.cuda.empty_cache()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_returning)
        try:
            yield
        finally:
            done.set()


@dataclass(frozen=True, eq=False)
class _Job:
    case: Case
    setup: Setup
    threads: int  # compiled code depends on it, so warming uses the same number as timing

    def enter(self) -> None:
        torch.set_num_threads(self.threads)
        if self.setup.device.type == "cuda":
            torch.cuda.set_device(self.setup.device)


@dataclass(frozen=True, eq=False)
class _WarmingJob(_Job):
    contender: str

    def __call__(self) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(2 * self.threads, 6)))
        self.enter()
        with _returning_memory():
            self._run()
        release(self.setup.device)

    def _run(self) -> None:
        for contender in self.case.workload(self.setup).contenders:
            if contender.name == self.contender:
                contender.run()
                if contender.outputs and not contender.compiled:
                    contender.outputs()
        synchronize(self.setup.device)


@dataclass(frozen=True, eq=False)
class TimingJob(_Job):
    effort: Effort
    limits: Limits | None

    def __call__(self) -> Result:
        self.enter()
        prepare_process()
        return run_case(self.case, self.setup, self.effort, self.limits)


def warm(
    cases: Sequence[Case], setup: Setup, effort: Effort, kernels: bool, processes: int, seconds: float
) -> dict[str, dict[str, str | None]]:
    """Fill the caches of torch.compile and of the kernels, in parallel. Returns each case's compiled roles' errors."""
    threads, jobs = torch.get_num_threads(), {}
    errors: dict[str, dict[str, str | None]] = {}
    for case in reversed(cases):  # the models come last, and take longest
        roles = [role for role in case.compiles if effort.baselines is None or role in effort.baselines]
        errors[case.name] = dict.fromkeys(roles if effort.compile else [])
        for role in errors[case.name]:
            jobs[case.graph or case.name, role] = _WarmingJob(case, setup, threads, role + COMPILED)
    # The slow baselines start at once if there is room for all of them. If not, the kernels must not be crowded out.
    first = [_WarmingJob(case, setup, threads, FASTREC) for case in cases if kernels]
    order = [*first, *jobs.values()] if processes < len(jobs) else [*jobs.values(), *first]
    failures = {}
    for job, _, error, taken in run_jobs(order, processes, seconds, attempts=2):  # the first may run out of memory
        failures[job] = error
        if error or job.contender != FASTREC:
            say(f"{job.case.name}, {job.contender}: {error or 'ready'} after {taken:.0f} s")
    for case in cases:
        for role in errors[case.name]:
            errors[case.name][role] = failures[jobs[case.graph or case.name, role]]
    return errors


def time_cases(
    cases: Sequence[Case],
    setup: Setup,
    effort: Effort,
    limits: Limits | None,
    warmed: dict[str, dict[str, str | None]],
    seconds: float,
) -> Iterator[Result]:
    """One case at a time. A baseline that `warm` could not compile is left out, with the reason."""
    jobs = []
    for case in cases:
        ready = {role for role, error in warmed.get(case.name, {}).items() if not error}
        jobs.append(TimingJob(case, setup, torch.get_num_threads(), replace(effort, compile=ready), limits))
    for job, result, error, _ in run_jobs(jobs, 1, seconds, CASE_SECONDS, spoils=has_errors):
        case = job.case
        result = result or blank_result(case, setup, error)
        for measurement in result.measurements:
            if measurement.name.endswith(COMPILED) and (error := warmed.get(case.name, {}).get(measurement.role)):
                measurement.error = f"while compiling: {error}"
        yield result


def has_errors(result: Result) -> bool:
    return bool(result.error) or any(measurement.error for measurement in result.measurements)
