"""Recorded results as Markdown tables and as a plot."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from bench import sweeping
from fastrec.benchmarks import wording
from fastrec.benchmarks.plot import plot_ratios
from fastrec.benchmarks.results import COMPILED, FASTREC, REFERENCE, STANDARD, TUNED, Report, Result
from fastrec.files import atomic_file

START, END = "<!-- results: made by bench/tables.py -->", "<!-- end of results -->"
RUNS = {"cpu": "CPU", "avx2": "CPU, AVX2 only", "gpu": "GPU"}
PEERS = "accelerate-"  # these cases have their table in drop-in.md
PLOTTED = (
    "naml-*",
    "dinmp-*",
    "aggregate-1024",
    "pooling-*",
    "cnn-*",
    "encoder-*",
    "target-*-1000",
    "dice-*-real-1000",
)


def publish(results: Path, docs: Path) -> None:
    for page, fill in (docs / "benchmarks.md", with_tables), (docs / "drop-in.md", with_gains):
        if page.exists():
            text = fill(page.read_text(encoding="utf-8"), results)
            with atomic_file(page) as draft:
                draft.write_text(text, encoding="utf-8")
    reports = [_headline(Report.read(path)) for name in ("cpu", "gpu") if (path := results / f"{name}.json").exists()]
    if reports:
        plot_ratios(reports, docs / "ratios.svg")


def _headline(report: Report) -> Report:
    chosen = [result for pattern in PLOTTED for result in report.results if fnmatchcase(result.name, pattern)]
    return replace(report, results=chosen)


def with_gains(page: str, results: Path) -> str:
    """The page, with the ratio of case `accelerate-NAME` after each `<!--NAME-->`."""
    gains = {result.name: result.speedup(STANDARD) for result in Report.read(results / "cpu.json").results}
    return re.sub(r"<!--([\w-]+)-->[\d.]+×", lambda at: f"<!--{at[1]}-->{wording.times(gains[PEERS + at[1]])}", page)


def with_tables(page: str, results: Path) -> str:
    """The page, with what lies between its two markers made afresh."""
    if START not in page or END not in page:
        raise ValueError(f"the page needs the lines {START} and {END}")
    blocks = []
    for name, heading in RUNS.items():
        if (path := results / f"{name}.json").exists():
            blocks += [f"### {heading}", *_run(Report.read(path))]
    for path in sorted(results.glob("sweep*.json")):
        report = Report.read(path)
        facts = report.environment
        blocks.append(f"### Random shapes, {facts['dtype']}{' autocast' * facts['autocast']}")
        blocks.append(f"{facts['hardware']}, one thread or two, seed {facts['seed']}. Ratios are to eager PyTorch.")
        blocks.append(_table(sweeping.HEADINGS, sweeping.by_layer(report.results)))
    body = "\n\n".join(blocks or ["No run has been recorded."])
    return f"{page.partition(START)[0]}{START}\n\n{body}\n\n{END}{page.partition(END)[2]}"


def _run(report: Report) -> list[str]:
    report = replace(report, results=[result for result in report.results if not result.name.startswith(PEERS)])
    roles = [role for role in (STANDARD, TUNED, REFERENCE) if any(r.speedup(role) for r in report.results)]
    headings = ["case", FASTREC, *(f"vs {role}" for role in roles), "memory", "of limit", "targets"]
    table = _table(headings, (_row(result, roles) for result in report.results))
    notes: dict[str, list[str]] = {}
    for result in report.results:
        absent = [f"{m.name.capitalize()} did not run: {m.error}." for m in result.measurements if m.error]
        for note in filter(None, [result.note, *absent]):
            notes.setdefault(note, []).append(f"`{result.name}`")
    listed = "\n".join(f"- {', '.join(names)}: {note}" for note, names in notes.items())
    return [" ".join(wording.machine(report)), table, *filter(None, [listed])]


def _row(result: Result, roles: Sequence[str]) -> list[str]:
    ours = result.fastest(FASTREC)
    if result.failure or not (ours and ours.timing):
        return [f"`{result.name}`", f"failed: {result.failure}", *[""] * (len(roles) + 3)]
    ratios = []
    for role in roles:
        fastest = result.fastest(role)
        form = "" if fastest is None or fastest.name == role else f" ({fastest.name.removeprefix(role + ' ')})"
        ratios.append(wording.times(result.speedup(role)) + form.replace(COMPILED.strip(), "c"))
    share = result.memory_share(STANDARD)
    return [
        f"`{result.name}`",
        f"{wording.duration(ours.timing.median)} ± {ours.timing.spread / 2:.0%}",
        *ratios,
        wording.size(ours.working_bytes) + (f" ({wording.percent(share)})" if share is not None else ""),
        wording.percent(result.limit_share),
        "; ".join(f"{wording.goal(target)}: {result.verdict(target)}" for target in result.targets),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
