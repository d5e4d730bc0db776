"""The command line of bench/gpu.py and bench/cpu.py."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Annotated

import torch
import typer
from typer import Option

from bench import stages
from bench.processes import ROOT
from bench.stages import say
from fastrec.benchmarks import machine, options, terminal, wording
from fastrec.benchmarks.cases import select
from fastrec.benchmarks.results import Report
from fastrec.benchmarks.runner import Effort, release
from fastrec.cli.bench import Baselines, Cases, Precision, Profile, Rounds, Seconds, Shape, Tiny

STAGES = ("check", "tests", "warm", "compile", "time")
CHECKS = {
    "check": ["-m", "fastrec", "check"],
    "tests": ["-m", "pytest", "-m", "gpu", "-n", str(min(os.cpu_count() or 1, 10)), "-q", "--tb=short"],
}
RECORDED = ("targets", "naml-per-position")


@dataclass(frozen=True)
class Suite:
    device: str
    dtype: str
    stages: str
    limit: int  # seconds for the whole run
    case_seconds: int  # kept back for timing each case, whatever the stages before take
    timing_seconds: float


SUITES = {
    "gpu": Suite("cuda", "bf16", ",".join(STAGES), 570, 11, 1.0),
    "cpu": Suite("cpu", "fp32", "compile,time", 1800, 11, 2.0),
}


def main(name: str) -> None:
    suite = SUITES[name]

    def record(
        cases: Cases = None,
        chosen: Annotated[str, Option("--stages", help=f"Some of {','.join(STAGES)}.")] = suite.stages,
        out: Annotated[Path | None, Option(help=f"The default is bench/results/{name}.json, for a whole run.")] = None,
        update: Annotated[
            bool, Option("--update", help="Keep the other cases and checks that the results file holds.")
        ] = False,
        limit: Annotated[float, Option(min=0, help="Seconds for the whole run.")] = suite.limit,
        jobs: Annotated[int, Option(min=1, help="Processes that compile at once.")] = min(os.cpu_count() or 1, 16),
        device: Annotated[str, Option(help="cpu, with --tiny, rehearses a GPU's run.")] = suite.device,
        dtype: Precision = suite.dtype,
        threads: Annotated[int | None, Option(min=1, help="CPU threads, for every contender.")] = None,
        shape: Shape = None,
        baselines: Baselines = "all",
        plain: Annotated[list[str] | None, Option("--no-autotune", help="Cases to compile without it.")] = None,
        seconds: Seconds = suite.timing_seconds,
        rounds: Rounds = 5,
        profile: Profile = False,
        tiny: Tiny = False,
    ) -> None:
        """Run `fastrec check`, the GPU tests, warm (fastrec's kernels) and compile (the baselines under torch.compile)
        side by side, since all four mostly compile. Then time one case at a time, with nothing else running.
        """
        deadline, wanted = monotonic() + limit, {stage.strip() for stage in chosen.lower().split(",")}
        if not wanted <= set(STAGES):
            raise ValueError(f"--stages takes some of {','.join(STAGES)}; got {chosen!r}")
        setup = options.make_setup(device, dtype)
        selected = options.reshape(select(cases or RECORDED, gpu=name == "gpu"), shape or [], tiny)
        quick = {case.name for case in select(plain, gpu=name == "gpu")} if plain else set()
        selected = [replace(case, autotune=case.name not in quick) for case in selected]
        roles = options.roles(baselines)
        effort = Effort("compile" in wanted, roles, seconds, rounds, show_profile=say if profile else None)
        torch.set_num_threads(threads or torch.get_num_threads())
        report = Report(machine.describe(setup, machine.prepare_process()))
        whole = not (cases or shape or tiny) and roles is None and wanted >= {"compile", "time"}
        if out is None and ((whole and setup.device.type == suite.device) or update):
            out = ROOT / "bench" / "results" / f"{name}.json"
        if update and out:
            _carry_over(Report.read(out), report)

        def left() -> float:
            return deadline - monotonic() - suite.case_seconds * len(selected) * ("time" in wanted)

        with ExitStack() as stack:
            started = {s: stack.enter_context(stages.running_python(CHECKS[s])) for s in CHECKS if s in wanted}
            warmed = {}
            if wanted & {"warm", "compile"}:
                warmed = stages.warm(selected, setup, effort, "warm" in wanted, jobs, left())
            checks = {stage: finish(left()) for stage, finish in started.items()}
        report.environment["checks"] = report.environment.get("checks", {}) | checks
        if update and out:
            report.write(out)
        if "time" in wanted:
            report.limits = None if tiny else machine.measure_limits(setup)
            release(setup.device)
            terminal.print_machine(report)
            for result in stages.time_cases(selected, setup, effort, report.limits, warmed, deadline - monotonic()):
                terminal.print_result(result)
                report.results = list(({r.name: r for r in report.results} | {result.name: result}).values())
                if out:
                    report.write(out)
            terminal.print_summary(report)
            say(f"Wrote {out}" if out else "Nothing was written: part of a run needs --out or --update.")
        say(*(f"{stage}: {status}." for stage, status in checks.items()), f"{monotonic() - deadline + limit:.0f} s.")
        if set(checks.values()) - {"passed"} or any(result.failure for result in report.results):
            raise typer.Exit(1)

    run_command(record)


def run_command(command: Callable[..., None]) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the workers are ended too
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    try:
        app()
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


def _carry_over(earlier: Report, report: Report) -> None:
    before, now = wording.hardware(earlier), wording.hardware(report)
    if before != now:
        raise ValueError(f"--update cannot mix results from {before} with ones from {now}")
    report.results, report.limits = earlier.results, earlier.limits
    report.environment["checks"] = earlier.environment.get("checks", {})
