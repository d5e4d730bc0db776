"""The profile on one screen, as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import wrap
from typing import TYPE_CHECKING

from fastrec.benchmarks import wording
from fastrec.profiling import findings
from fastrec.profiling.costs import FASTREC_DINMP, NAMES, Cost, Costs
from fastrec.profiling.findings import percent, span
from fastrec.profiling.histories import Keying, Lengths, Truncation
from fastrec.profiling.partitions import Fill, Windows

if TYPE_CHECKING:
    from fastrec.profiling.report import Profile

WIDTH, LABEL, MOST_COLUMNS, CELL = 100, 10, 9, 31


def summary(profile: Profile) -> str:
    advice, layout = profile.recommendation, profile.partitions
    keyings = {"item": profile.by_item, "category": profile.by_category}
    if not profile.at_sample_time.longest:
        windows = ["all empty, as no sample has a history"]
    elif layout.default_windows == layout.suggested_windows:
        windows = [_windows("default:", layout.default_windows), "suggested: the same"]
    else:
        windows = [_windows("default:", layout.default_windows), _windows("suggested:", layout.suggested_windows)]
    keyed = ", ".join(_keys(key, keying) for key, keying in keyings.items() if keying)
    lines = [
        *wrap(f"{profile.source}: {profile.description}", WIDTH, break_long_words=False, break_on_hyphens=False),
        "",
        *_section(
            "History", _lengths("per user", profile.per_user), _lengths("at sample time", profile.at_sample_time)
        ),
        *_section("Repeats", f"{percent(profile.repeat_rate)} of events repeat an item of the same user"),
        *_section("Keying", f"shrinks {keyed}"),
        *_section("Windows", *windows),
        *_section("Groups", _groups(layout.groups)),
        *_section("Trouble", *findings.signs_of_trouble(profile) or ["no equal times, duplicates or far-off times"]),
        *_section("Sampling", findings.sampling_note(profile) or ""),
        "",
        *_truncation(profile.truncation),
        *(["", *_costs(profile.costs)] if profile.costs else []),
        "",
        *wrap(f"Recommendation: {advice.headline} {advice.reasons}", WIDTH, break_on_hyphens=False),
        *([f"  {advice.command}"] if advice.command else []),
    ]
    return "\n".join(line.rstrip() for line in lines)


def _section(label: str, *texts: str) -> list[str]:
    lines = [line for text in texts for line in wrap(text, WIDTH - LABEL, break_on_hyphens=False)]
    return [f"{'' if number else label:<{LABEL}}{line}" for number, line in enumerate(lines)]


def _lengths(label: str, lengths: Lengths) -> str:
    spread = f"median {lengths.median:,}, p90 {lengths.p90:,}, p99 {lengths.p99:,}, longest {lengths.longest:,}"
    return f"{label}: {spread}" + f"; {percent(lengths.empty)} empty" * bool(lengths.empty)


def _keys(key: str, keying: Keying) -> str:
    return f"{wording.times(keying.compression)} by {key} ({wording.figure(keying.keys_per_sample)} keys a sample)"


def _windows(label: str, windows: Windows) -> str:
    return f"{label} {windows.edges} hold {' '.join(percent(fill.keys) for fill in windows.fill)} of the keys"


def _groups(groups: Sequence[Fill]) -> str:
    if not groups:
        return "none, as there is only one category: --category or --items gives more"
    *named, rest = groups
    shares = " to ".join(dict.fromkeys(percent(pick(fill.keys for fill in named)) for pick in (min, max)))
    return f"the {len(named)} most frequent hold {shares} of the keys each, and the rest {percent(rest.keys)}"


def _truncation(rungs: list[Truncation]) -> list[str]:
    if len(rungs) > MOST_COLUMNS:
        rungs = [*rungs[:3], *rungs[5:-1:3][: MOST_COLUMNS - 4], rungs[-1]]
    rows = {
        "Last N events": [f"{rung.last:,}" for rung in rungs],
        "  events kept": [percent(rung.events_kept) for rung in rungs],
        "  padding": [percent(rung.padding) for rung in rungs],
        "  returns missed": [percent(rung.returns_missed) for rung in rungs],
        "  span, active users": [span(rung.active_span_seconds) for rung in rungs],
        "  span, quiet users": [span(rung.quiet_span_seconds) for rung in rungs],
    }
    widths = [2 + max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    return [f"{label:<20}" + "".join(map(str.rjust, cells, widths)) for label, cells in rows.items()]


def _costs(costs: Costs) -> list[str]:
    sizes = findings.batch_sizes(costs)
    table = [("", NAMES), ("Last N", [f"samples/s {'peak':>8} median/p99"] * len(NAMES))]
    for last in dict.fromkeys(cost.last for cost in costs.points):
        table.append((f"{last:7,}" if last else "  whole", [_cell(costs.of(name, last)) for name in NAMES]))
    whole = costs.of(FASTREC_DINMP, None)
    stages = whole.stage_seconds or {}
    shares = ", ".join(f"{name} {percent(seconds / sum(stages.values()))}" for name, seconds in stages.items())
    refusals = (
        f"{cost.title}: {why}" for cost in costs.points[::-1] if (why := cost.training_not_run or cost.requests_not_run)
    )
    return [
        f"Measured on {findings.hardware(costs)}",
        f"  training in batches of {sizes}; latency in ms, for one user and {costs.candidates} candidates",
        *(f"{label:<7}" + "".join(cell.rjust(CELL) for cell in cells) for label, cells in table),
        *(
            [f"  not run, of {wording.size(costs.memory_limit)} allowed: {why}"]
            if (why := next(refusals, None))
            else []
        ),
        *([f"  a DINMP step, {wording.duration(whole.step_seconds)}: {shares}"] if stages else []),
    ]


def _cell(cost: Cost) -> str:
    def milliseconds(seconds: float | None) -> str:
        return wording.ABSENT if seconds is None else f"{seconds * 1e3:.{1 if seconds < 0.00995 else 0}f}"

    latency = f"{milliseconds(cost.latency_median_seconds)}/{milliseconds(cost.latency_p99_seconds)}"
    training = f"{wording.amount(cost.samples_per_second)} {wording.size(cost.peak_bytes):>8}"
    return f"{cost.training_not_run.partition(':')[0] if cost.training_not_run else training} {latency:>10}"
