"""The plot of measured ratios."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrec.benchmarks import wording
from fastrec.benchmarks.results import COMPILED, STANDARD, TUNED, Report, Result
from fastrec.files import atomic_file, require_writable

FORMATS = ("svg", "png", "pdf")
COLOURS = {STANDARD: "#2a6fb0", TUNED: "#e39a35"}
LEGEND = {STANDARD: "standard padded PyTorch", TUNED: "tuned PyTorch"}
TIE = 1.1  # a ratio this close to 1, either way, is marked as a tie


def check_plot_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FORMATS:
        raise ValueError(f"the plot's name must end in .{', .'.join(FORMATS)}: got {path}")
    require_writable(path)


def plot_ratios(reports: Sequence[Report], path: Path, order: Sequence[str] = ()) -> None:
    """Machines side by side, with a row for each case: those named in `order`, or else all.

    Ties, losses and failures are shown like the rest.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    check_plot_path(path)
    titles = {result.name: result.title for report in reversed(reports) for result in report.results}
    names = [name for name in order or titles if name in titles]
    panels = [[report.find(name) for name in names] for report in reports]
    ratios = [ratio for results in panels for role in COLOURS for _, _, ratio in _bars(results, role)]
    if not ratios:
        raise ValueError("there is nothing to plot: no case has a ratio to the standard or the tuned baseline")
    with rc_context({"font.size": 9, "svg.hashsalt": "fastrec"}):  # the salt keeps the file the same from run to run
        figure = Figure(figsize=(7 + 2.2 * len(reports), 0.3 * len(names) + 1.2), layout="constrained")
        row = figure.subplots(1, len(reports), squeeze=False, sharex=True, sharey=True)[0]
        marked = [_draw(axes, report, results) for axes, report, results in zip(row, reports, panels, strict=True)]
        row[0].set_yticks(range(len(names)), [titles[name] for name in names])
        row[0].set_ylim(len(names) - 0.4, -0.6)
        row[0].set_xlim(min(*ratios, 1) / (2.5 if min(ratios) < 1 else 1.05), max(*ratios, 1) * 2)
        _add_legend(figure, any(marked))
        kind = path.suffix[1:].lower()
        with atomic_file(path) as draft:
            figure.savefig(draft, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)


def _bars(results: list[Result | None], role: str) -> list[tuple[int, Result, float]]:
    """Each bar's row, case and ratio."""
    return [(row, r, ratio) for row, r in enumerate(results) if r and not r.failure and (ratio := r.speedup(role))]


def _draw(axes: Any, report: Report, results: list[Result | None]) -> bool:
    """Returns whether a ratio is marked as partial. Where nothing was compiled, the axis says so once instead."""
    compiled = any(m.timing and m.name.endswith(COMPILED) for r in results if r for m in r.measurements)
    labelled: dict[int, str] = {}
    for role, shift in (STANDARD, -0.2), (TUNED, 0.2):
        for row, result, ratio in _bars(results, role):
            place = row + shift * bool(result.speedup(STANDARD) and result.speedup(TUNED))
            label = wording.ratio(result, role) if compiled else wording.times(ratio)
            bar = axes.barh(place, ratio - 1, 0.4, left=1, color=COLOURS[role], label=LEGEND[role])
            axes.bar_label(bar, [label + " (tie)" * (1 / TIE <= ratio <= TIE)], padding=3, fontsize=7.5)
            labelled[row] = labelled.get(row, "") + label
    for row, found in enumerate(results):
        if row not in labelled:
            reason = "not measured" if found is None else "failed" if found.failure else "no baseline ran"
            axes.annotate(reason, (1, row), (3, 0), textcoords="offset points", va="center", size=7.5, color="grey")
    axes.set_title(wording.hardware(report), loc="left", fontweight="bold", fontsize=9.5)
    axes.set_xlabel("speed over the faster of eager and compiled" if compiled else "speed over eager PyTorch")
    axes.set_xscale("log")
    ticks = [step * 10.0**power for power in range(-2, 4) for step in (1, 2, 5)]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return any(wording.PARTIAL in label for label in labelled.values())


def _add_legend(figure: Any, marked: bool) -> None:
    from matplotlib.patches import Patch

    bars = {label: bar for axes in figure.axes for bar, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if marked:
        bars[f"{wording.PARTIAL} {wording.PARTIAL_MEANING}"] = Patch(visible=False)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=len(bars), frameon=False)
