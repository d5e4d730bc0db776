"""Each kind of recorded result as paragraphs of Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from bench import sweeping
from fastrec.benchmarks import wording
from fastrec.benchmarks.results import COMPILED, FASTREC, REFERENCE, STANDARD, TUNED, Report, Result

PEERS = "accelerate-"  # these cases have their table in drop-in.md
HEADLINE = {
    "naml-step": "NAML training step",
    "naml-per-position": "the same, with dropout drawn for each position, not each distinct word and article",
    "dinmp-step": "DINMP training step",
}
KEPT_TARGET = 2 / 3  # of each ratio, under AVX2
SLOWEST_LISTED = 5


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def headline(reports: Sequence[Report]) -> list[str]:
    """The models' gains on each machine, and the smallest gain of any case."""

    def gain(result: Result | None) -> str:
        return wording.ratio(result, STANDARD) if result else wording.ABSENT

    def smallest(report: Report) -> str:
        compared = [result for result in _own(report) if result.failure or result.speedup(STANDARD)]
        worst = min(compared, key=lambda r: 0 if r.failure else r.speedup(STANDARD) or 0, default=None)
        return gain(worst) + (f" (`{worst.name}`)" if worst else "")

    rows = [[title, *(gain(report.find(name)) for report in reports)] for name, title in HEADLINE.items()]
    rows.append(["the smallest gain at the benchmarks' shapes", *map(smallest, reports)])
    text = table(["speed over padded PyTorch, eager or compiled", *map(wording.hardware, reports)], rows)
    return [text, *[f"{wording.PARTIAL} Against eager PyTorch alone."] * (wording.PARTIAL in text)]


def cases(report: Report) -> list[str]:
    results = _own(report)
    roles = [role for role in (STANDARD, TUNED, REFERENCE) if any(result.speedup(role) for result in results)]
    headings = ["case", "size", FASTREC, *(f"vs {role}" for role in roles), "memory", "of limit", "targets"]
    checks = [f"Its {stage} stage: {status}." for stage, status in report.environment.get("checks", {}).items()]
    named: dict[str, list[str]] = {}
    for result in results:
        for note in _notes(result):
            named.setdefault(note, []).append(f"`{result.name}`")
    notes = "\n".join(f"- {', '.join(names)}: {note}" for note, names in named.items())
    rows = table(headings, (_row(result, roles) for result in results))
    return [" ".join([*wording.machine(report), *checks]), rows, *filter(None, [notes])]


def _own(report: Report) -> list[Result]:
    return [result for result in report.results if not result.name.startswith(PEERS)]


def _row(result: Result, roles: Sequence[str]) -> list[str]:
    axes = ("batch", "length") if "batch" in result.shape else ("keys", "candidates")
    case = [f"`{result.name}`", " × ".join(f"{result.shape[axis]:,}" for axis in axes if axis in result.shape)]
    ours = result.fastest(FASTREC)
    if result.failure or not (ours and ours.timing):
        return [*case, "**failed**", *[""] * (len(roles) + 3)]
    share = result.memory_share(STANDARD)
    return [
        *case,
        f"{wording.duration(ours.timing.median)} ± {ours.timing.spread / 2:.0%}",
        *(wording.ratio(result, role) + _fastest_form(result, role) for role in roles),
        wording.size(ours.working_bytes) + (f" ({wording.percent(share)})" if share is not None else ""),
        wording.percent(result.limit_share),
        _verdicts(result),
    ]


def _fastest_form(result: Result, role: str) -> str:
    fastest = result.fastest(role)
    if fastest is None or fastest.name == role:
        return ""
    return " (c)" if fastest.name == role + COMPILED else f" ({fastest.name})"


def _verdicts(result: Result) -> str:
    goals: dict[str, list[str]] = {}
    for target in result.targets:
        goals.setdefault(result.verdict(target), []).append(wording.goal(target))
    return "; ".join(f"{name if name == 'met' else f'**{name}**'}: {', '.join(each)}" for name, each in goals.items())


def _notes(result: Result) -> list[str]:
    if result.failure:
        return [f"Failed: {_verbatim(result.failure)}."]
    absent = [
        f"{m.name[0].upper()}{m.name[1:]} " + (f"did not run: {_verbatim(m.error)}." if m.error else "was not timed.")
        for m in result.measurements
        if not m.timing
    ]
    unchecked = ["No baseline gave outputs to compare with."] * (not result.compared_with)
    return [*filter(None, [result.note]), *absent, *unchecked]


def _verbatim(error: str) -> str:
    """An error's text may hold anything, a page's markers included."""
    return f"`{' '.join(error.replace('`', '').replace('<!--', '').split())[:120]}`"


def narrow_vectors(narrow: Report, wide: Report) -> list[str]:
    """Each ratio under AVX2 beside that with wider vectors, both to the forms of the baseline that both runs timed."""
    rows = []
    for result in _own(narrow):
        ratios = _common_ratios(result, wide.find(result.name))
        if ratios is None:
            shown = [wording.ratio(result, STANDARD), wording.ABSENT, wording.ABSENT]
        else:
            kept = ratios[0] / ratios[1]
            shown = [*map(wording.times, ratios), wording.percent(kept) + " (**missed**)" * (kept < KEPT_TARGET)]
        speed = wording.duration(result.seconds(FASTREC)), wording.percent(result.limit_share)
        rows.append([f"`{result.name}`", *speed, *shown])
    other = f"the same with {wide.environment['instructions']}"
    headings = ["case", FASTREC, "of limit", "vs standard", other, "share kept"]
    return [" ".join(wording.machine(narrow)), table(headings, rows)]


def _common_ratios(first: Result, second: Result | None) -> list[float] | None:
    if second is None or first.failure or second.failure or first.shape != second.shape:
        return None
    pair = first, second
    seconds = [{m.name: m.timing.median for m in r.measurements if m.role == STANDARD and m.timing} for r in pair]
    forms = seconds[0].keys() & seconds[1].keys()
    ours = [result.seconds(FASTREC) for result in pair]
    if not forms or not all(ours):
        return None
    return [min(theirs[form] for form in forms) / own for theirs, own in zip(seconds, ours, strict=True)]


def sweep(report: Report) -> list[str]:
    facts = report.environment
    where = f"{facts['hardware']}, {facts['instructions']}, {facts['dtype']}{' autocast' * facts['autocast']}"
    bad = [result for result in sweeping.worst_first(report.results) if result.failure or sweeping.is_too_slow(result)]
    lines = [f"- {wording.ratio(r, STANDARD)}: `{r.note}`" for r in bad[:SLOWEST_LISTED]]
    return [
        f"**{where}:** one thread or two, seed {facts['seed']}, {facts['date']}.",
        table(sweeping.HEADINGS, sweeping.by_layer(report.results)),
        *(["The worst of those that failed or were too slow:", "\n".join(lines)] if lines else []),
    ]


def commands(recorded: dict[str, Any]) -> list[str]:
    def cells(row: dict[str, Any]) -> list[str]:
        value = f"{row['value']:.1f}%" if row["unit"] == "%" else wording.duration(row["value"])
        memory = row["peak_gigabytes"] and row["peak_gigabytes"] * 1e9
        target = {True: "met: ", False: "**missed**: ", None: ""}[row["met"]] + (row["target"] or "")
        return [row["what"], row["input"], value, wording.size(memory), target]

    return [
        recorded["machine"],
        table(["what", "input", "result", "peak memory", "target"], map(cells, recorded["rows"])),
    ]


def big_log(recorded: dict[str, Any]) -> list[str]:
    def cells(row: dict[str, Any]) -> list[str]:
        return [
            *(wording.amount(row[name]) for name in ("events", "users", "items")),
            wording.duration(row["prepare_seconds"]),
            wording.size(row["peak_gigabytes"] * 1e9),
            wording.figure(row["bytes_an_event"]),
            wording.duration(row["open_seconds"]),
        ]

    headings = ["events", "users", "items", "`prepare`", "peak memory", "bytes an event, on disk", "reopening"]
    return [table(headings, map(cells, recorded["results"]))]


def ladder(recorded: dict[str, Any]) -> list[str]:
    forms = "{name}", "{auc:.4f}", "{lowest:.4f}-{highest:.4f}", "{user_auc:.4f}", "{log_loss:.4f}"
    rows = ([form.format(**row) for form in forms] for row in recorded["summary"])
    return [table(["model", "AUC", "over the seeds", "per-user AUC", "log loss"], rows)]
