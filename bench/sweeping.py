"""The command line of bench/sweep.py."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer
from typer import Option

from bench import shapes
from bench.stages import TimingJob, has_errors, say
from bench.workers import OUT_OF_TIME, run_jobs
from fastrec.benchmarks import machine, options, wording
from fastrec.benchmarks.results import FASTREC, REFERENCE, STANDARD, Report, Result
from fastrec.benchmarks.runner import Effort, blank_result, run_case
from fastrec.cli.bench import Precision

SLACK, SLACK_SECONDS = 1.1, 50e-6  # a case may be slower than eager PyTorch by either
MEAN_TARGET = 3  # in fp32
CLOSE = 1.25  # three rounds cannot judge a case with a lower ratio, so it is timed again and that result stands
FIRST_LOOK = Effort(baselines=[STANDARD], seconds=0.1, rounds=3, memory=False)
SECOND_LOOK = replace(FIRST_LOOK, seconds=0.5, rounds=7)
HEADINGS = ["layer", "cases", "geometric mean", "lowest", "too slow", "failed"]


@dataclass(frozen=True, eq=False)
class SweepJob(TimingJob):
    def __call__(self) -> Result:
        result = super().__call__()
        gc.freeze()  # each case ends with a garbage collection, which would walk through all that is imported
        if not result.failure and (result.speedup(STANDARD) or CLOSE) < CLOSE:
            result = run_case(self.case, self.setup, SECOND_LOOK)
        return without_shared_errors(result)


def without_shared_errors(result: Result) -> Result:
    """Only what ran. Where a host refuses a shape, as batch norm does a single row, its adapter is right to as well."""
    refusals = {each.error for each in result.measurements if each.role == STANDARD} - {None}
    ran = [each for each in result.measurements if each.timing or each.error]
    return replace(result, measurements=[each for each in ran if each.role == STANDARD or each.error not in refusals])


def is_too_slow(result: Result) -> bool:
    ours, theirs = result.seconds(FASTREC), result.seconds(STANDARD)
    return bool(ours and theirs and ours > max(SLACK * theirs, theirs + SLACK_SECONDS))


def worst_first(results: Sequence[Result]) -> list[Result]:
    """Failures, then the cases past the slack, then the rest, each by rising ratio."""
    usable = [result for result in results if result.failure or result.speedup(STANDARD)]
    return sorted(
        usable, key=lambda result: (not result.failure, not is_too_slow(result), result.speedup(STANDARD) or 0)
    )


def by_layer(results: Sequence[Result]) -> list[list[str]]:
    """Rows of: layer, cases, geometric mean, lowest ratio, cases past the slack, failures."""
    groups: dict[str, list[Result]] = {}
    for result in worst_first(results):
        groups.setdefault(result.name.rpartition("-")[0], []).append(result)
    rows = []
    for name, group in [*sorted(groups.items()), ("all", worst_first(results))]:
        ratios = [ratio for result in group if not result.failure and (ratio := result.speedup(STANDARD))]
        mean = geometric_mean(ratios) if ratios else None
        counts = sum(map(is_too_slow, group)), len(group) - len(ratios)
        rows.append([name, str(len(group)), *map(wording.times, (mean, min(ratios, default=None))), *map(str, counts)])
    return rows


def sweep(
    layers: Annotated[list[str] | None, typer.Argument(help="Only these, such as cnn or din-adapters.")] = None,
    budget: Annotated[float | None, Option(min=1, help="Stop after so many seconds: 400, or 225 in autocast.")] = None,
    count: Annotated[int, Option(min=1, max=100_000, help="Stop after this many cases.")] = 1000,
    only: Annotated[list[int] | None, Option("--case", min=0, help="Only the case of this number.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    elements: Annotated[
        float, Option(min=shapes.MIN_ELEMENTS, help="In a case's largest tensor.")
    ] = shapes.MAX_ELEMENTS,
    dtype: Precision = None,
    autocast: Annotated[bool, Option("--autocast", help="Keep the layers in fp32, under bf16 autocast.")] = False,
    device: str = "cpu",
    show: Annotated[int, Option(min=0, help="How many of the worst cases to list.")] = 15,
    out: Annotated[Path | None, Option(help="Write the results here.")] = None,
) -> None:
    """Time every layer and adapter against eager PyTorch on seeded random shapes, and list the worst gaps first."""
    setup = options.make_setup(device, dtype, autocast)
    families = shapes.families()
    if unknown := set(layers or ()) - set(families):
        raise ValueError(f"the sweep has no {', '.join(sorted(unknown))}: choose among {', '.join(families)}")
    jobs = []
    for number in only or range(count):
        case, threads = shapes.draw(families, seed, number, elements)
        if not layers or case.name.rpartition("-")[0] in layers:
            # With padding in their batch statistics, the baselines compute something else. The reference does not.
            differs = case.shape.get("activation") == "dice" and case.shape["training"] and case.shape["fill"] < 1
            effort = replace(FIRST_LOOK, baselines=[STANDARD, REFERENCE]) if differs else FIRST_LOOK
            jobs.append(SweepJob(case, setup, threads, effort, None))

    flags = f"--seed {seed} --elements {elements:g} --device {device}" + " --autocast" * autocast
    flags += f" --dtype {dtype}" if dtype else ""
    budget = budget or (225 if autocast else 400)
    report = Report(machine.describe(setup, machine.prepare_process()) | {"seed": seed, "threads": 2})
    for job, result, error, _ in run_jobs(jobs, 1, budget, spoils=has_errors if device != "cpu" else lambda _: False):
        if error == OUT_OF_TIME:
            continue
        result = result or blank_result(job.case, setup, error)
        result.shape["threads"] = job.threads
        result.note = f"python bench/sweep.py {flags} --case {result.name.rpartition('-')[2]}"
        report.results.append(result)
    if out:
        report.write(out)
    _print(report, show, len(jobs))
    if not report.results or any(result.failure or is_too_slow(result) for result in report.results):
        raise typer.Exit(1)


def _print(report: Report, show: int, count: int) -> None:
    for result in worst_first(report.results)[:show]:
        times = " against ".join(wording.duration(result.seconds(role)) for role in (FASTREC, STANDARD))
        gap = f"{wording.times(result.speedup(STANDARD))}, {times}{', TOO SLOW' * is_too_slow(result)}"
        say(f"{result.name}: {f'FAILED: {result.failure}' if result.failure else gap}")
        say(f"    {result.title}: {wording.shape(result.shape)}\n    {result.note}")
    say()
    for row in [HEADINGS, *by_layer(report.results)]:
        say(row[0].ljust(14), *(cell.rjust(len(title) + 2) for cell, title in zip(row[1:], HEADINGS[1:], strict=True)))
    without = len(report.results) - len(worst_first(report.results))
    say(f"\n{len(report.results)} of {count} cases ran within the budget; in {without}, eager PyTorch could not run.")
    slack = f"{SLACK - 1:.0%} and {SLACK_SECONDS * 1e6:.0f} µs"
    say(f"Targets: none slower by more than both {slack}; in fp32, a geometric mean of {MEAN_TARGET}×.")
