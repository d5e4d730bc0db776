"""The command line of bench/sweep.py."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer
from typer import Option

from bench import shapes
from bench.stages import TimingJob, has_errors, say
from bench.workers import OUT_OF_TIME, run_jobs
from fastrec.benchmarks import machine, options, wording
from fastrec.benchmarks.cases import all_cases, matches
from fastrec.benchmarks.results import FASTREC, REFERENCE, STANDARD, Report, Result
from fastrec.benchmarks.runner import Effort, blank_result
from fastrec.cli.bench import Precision

SLACK, SLACK_SECONDS = 1.1, 50e-6  # a case may be slower than eager PyTorch by either
MEAN_TARGET = 3  # in fp32
HEADINGS = ["layer", "cases", "geometric mean", "lowest", "too slow", "failed"]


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
        groups.setdefault(result.name.partition("-")[0], []).append(result)
    rows = []
    for name, group in [*sorted(groups.items()), ("all", worst_first(results))]:
        ratios = [ratio for result in group if not result.failure and (ratio := result.speedup(STANDARD))]
        mean = geometric_mean(ratios) if ratios else None
        counts = sum(map(is_too_slow, group)), len(group) - len(ratios)
        rows.append([name, str(len(group)), *map(wording.times, (mean, min(ratios, default=None))), *map(str, counts)])
    return rows


def sweep(
    layers: Annotated[list[str] | None, typer.Argument(help="Only these, such as cnn or accelerate.")] = None,
    budget: Annotated[float, Option(min=1, help="Stop after this many seconds.")] = 180,
    count: Annotated[int, Option(min=1, max=100_000, help="Stop after this many cases.")] = 300,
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
    templates = [
        case
        for case in all_cases(gpu=False)
        if any(matches(case, pattern) for pattern in shapes.TEMPLATES)
        and any(matches(case, pattern) for pattern in layers or ["all"])
        and (case.name != "accelerate-naml-encode" or setup.dtype == options.DTYPES["fp32"])
    ]
    if not templates:
        raise ValueError(f"the sweep has no such layer: choose among {', '.join(shapes.TEMPLATES)}")
    jobs = []
    for number in range(count):
        case, threads = shapes.draw(templates, seed, number, elements)
        has_statistics = case.shape.get("activation") == "dice"  # only the reference computes the same
        effort = Effort(baselines=[STANDARD, *[REFERENCE] * has_statistics], seconds=0.15, rounds=3, memory=False)
        jobs.append(TimingJob(case, setup, threads, effort, None))

    report = Report(machine.describe(setup, machine.prepare_process()) | {"seed": seed, "threads": 2})
    for job, result, error, _ in run_jobs(jobs, 1, budget, spoils=has_errors if device != "cpu" else lambda _: False):
        if error == OUT_OF_TIME:
            continue
        result = result or blank_result(job.case, setup, error)
        precision = f"--device {device} --dtype {report.environment['dtype']}{' --autocast' * autocast}"
        shape = wording.shape(result.shape)
        result.note = f"fastrec bench {result.title} {precision} --threads {job.threads} --shape '{shape}'"
        report.results.append(result)
    if out:
        report.write(out)
    _print(report, show, count)
    if not report.results or any(result.failure or is_too_slow(result) for result in report.results):
        raise typer.Exit(1)


def _print(report: Report, show: int, count: int) -> None:
    for result in worst_first(report.results)[:show]:
        times = " against ".join(wording.duration(result.seconds(role)) for role in (FASTREC, STANDARD))
        gap = f"{wording.times(result.speedup(STANDARD))}, {times}{', TOO SLOW' * is_too_slow(result)}"
        say(f"{result.name}: {f'FAILED: {result.failure}' if result.failure else gap}\n    {result.note}")
    say()
    for row in [HEADINGS, *by_layer(report.results)]:
        say(row[0].ljust(12), *(cell.rjust(len(title) + 2) for cell, title in zip(row[1:], HEADINGS[1:], strict=True)))
    without = len(report.results) - len(worst_first(report.results))
    say(f"\n{len(report.results)} of {count} cases ran within the budget; in {without}, eager PyTorch could not run.")
    slack = f"{SLACK - 1:.0%} and {SLACK_SECONDS * 1e6:.0f} µs"
    say(f"Targets: none slower by more than both {slack}; in fp32, a geometric mean of {MEAN_TARGET}×.")
