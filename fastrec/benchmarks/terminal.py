"""A run as `fastrec bench` prints it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from fastrec.benchmarks import wording
from fastrec.benchmarks.results import COMPILED, FASTREC, REFERENCE, STANDARD, TUNED, Report, Result

if TYPE_CHECKING:
    from fastrec.benchmarks.case import Case


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a file or a pipe has no width to fit
        console.width = 160
    return console


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, heading in enumerate(headings):
        table.add_column(heading, justify="right" if i else "left", overflow="fold")
    return table


def print_cases(cases: Sequence["Case"]) -> None:
    console = _console()
    for case in cases:
        console.print(f"{case.name}{' (default)' * case.default}: {case.title}", style="bold")
        console.print(f"    {wording.shape(case.shape)}", style="dim")


def working_on(name: str) -> AbstractContextManager[object]:
    """A status line on a terminal. It is redrawn seldom, since drawing takes time from what is measured."""
    return _console().status(f"Measuring {name}", refresh_per_second=0.1)


def print_machine(report: Report) -> None:
    _console().print("\n".join(wording.machine(report)))


def print_result(result: Result) -> None:
    console, ours = _console(), result.seconds(FASTREC)
    console.print(f"\n{result.name}: {result.title}", style="bold")
    console.print(wording.shape(result.shape), style="dim")
    table = _table("", "time", "spread", f"{result.unit}/s", "fastrec is", "memory", "difference")
    for m in result.measurements:
        if m.timing:
            table.add_row(
                m.name,
                wording.duration(m.timing.median),
                wording.percent(m.timing.spread),
                wording.amount(result.items / m.timing.median),
                wording.times(m.timing.median / ours) if ours and m.role != FASTREC else "",
                wording.size(m.working_bytes),
                "basis" if m.name == result.compared_with else "" if m.difference is None else f"{m.difference:.0e}",
            )
    if table.rows:
        console.print(table)
    for m in result.measurements:
        if m.error and m.role != FASTREC:
            console.print(f"{m.name} did not run: {m.error}", style="yellow")
    if result.note:
        console.print(result.note, style="dim")
    if result.failure:
        console.print(f"FAILED: {result.failure}", style="bold red")
        return
    if not result.compared_with:
        console.print("No baseline gave outputs to compare with.", style="yellow")
    if result.limit_share:
        console.print(f"fastrec reaches {wording.percent(result.limit_share)} of the machine's limit.")
    for target in result.targets:
        console.print(f"Target {wording.goal(target)}: {wording.achieved(result, target)}, {result.verdict(target)}")


def print_summary(report: Report) -> None:
    console = _console()
    timed = [m for result in report.results for m in result.measurements if m.timing]
    roles = [role for role in (STANDARD, TUNED, REFERENCE) if any(m.role == role for m in timed)]
    table = _table("case", FASTREC, *(f"vs {role}" for role in roles), "memory", "of limit")
    for result in report.results:
        if result.failure:
            table.add_row(result.name, "FAILED", style="red")
            continue
        ratios = [wording.times(result.speedup(role)) for role in roles]
        shares = wording.percent(result.memory_share(STANDARD)), wording.percent(result.limit_share)
        table.add_row(result.name, wording.duration(result.seconds(FASTREC)), *ratios, *shares)
    console.print("", table, "")
    baselines = dict.fromkeys(m.name for m in timed if m.role != FASTREC)
    console.print(f"Baselines that ran: {', '.join(baselines) or 'none'}.")
    console.print("Memory is the peak beyond inputs and gradients; in this table, as a share of standard's.")
    compilable = [m for result in report.results for m in result.measurements if m.name.endswith(COMPILED)]
    if compilable and not any(m.timing or m.error for m in compilable):
        console.print("torch.compile did not run, so targets are met in part at best. `--compile` adds it.")
