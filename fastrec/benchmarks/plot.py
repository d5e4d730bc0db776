"""The plot of measured ratios."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrec.benchmarks import wording
from fastrec.benchmarks.results import COMPILED, STANDARD, TUNED, Report, Result
from fastrec.files import atomic_file

FORMATS = ("svg", "png", "pdf")
COLOURS = {STANDARD: "#2a6fb0", TUNED: "#e39a35"}
LEGEND = {STANDARD: "against standard padded PyTorch", TUNED: "against hand-tuned PyTorch"}
TIE = 1.1  # a ratio this close to 1, either way, is marked as a tie


def check_plot_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FORMATS:
        raise ValueError(f"the plot's name must end in .{', .'.join(FORMATS)}: got {path}")


def plot_ratios(reports: Sequence[Report], path: Path) -> None:
    """A panel for each machine, with a bar for each case and baseline. Ties and losses are drawn like the rest."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    check_plot_path(path)
    panels = [(report, [r for r in report.results if not r.failure and r.speedup(STANDARD)]) for report in reports]
    panels = [panel for panel in panels if panel[1]]
    if not panels:
        raise ValueError("there is nothing to plot: no case has a ratio to the standard baseline")
    heights = [0.3 * len(results) + 0.9 for _, results in panels]
    with rc_context({"font.size": 9, "svg.hashsalt": "fastrec"}):  # the salt keeps the file the same from run to run
        figure = Figure(figsize=(10, sum(heights) + 0.3), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (report, results) in zip(grid[:, 0], panels, strict=True):
            _draw(axes, report, results)
        bars = {
            label: bar for axes in figure.axes for bar, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=2, frameon=False)
        kind = path.suffix[1:].lower()
        with atomic_file(path) as draft:
            figure.savefig(draft, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)


def _draw(axes: Any, report: Report, results: list[Result]) -> None:
    ratios = [1.0]
    for role, shift in (STANDARD, -0.2), (TUNED, 0.2):
        bars = [
            (i + shift * bool(r.speedup(TUNED)), ratio) for i, r in enumerate(results) if (ratio := r.speedup(role))
        ]
        if not bars:
            continue
        places, values = zip(*bars, strict=True)
        drawn = axes.barh(places, [value - 1 for value in values], 0.4, left=1, color=COLOURS[role], label=LEGEND[role])
        labels = [wording.times(value) + " (tie)" * (1 / TIE <= value <= TIE) for value in values]
        axes.bar_label(drawn, labels, padding=3, fontsize=7.5)
        ratios += values
    compiled = any(m.timing and m.name.endswith(COMPILED) for result in results for m in result.measurements)
    axes.set_title(wording.hardware(report), loc="left", fontweight="bold")
    axes.set_xlabel(f"times as fast as {'the faster of eager and torch.compile' if compiled else 'eager PyTorch'}")
    axes.set_xscale("log")
    ticks = [step * 10.0**power for power in range(-2, 4) for step in (1, 2, 5)]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(min(ratios) / (1.5 if min(ratios) < 1 else 1.05), max(ratios) * 1.5)
    axes.set_yticks(range(len(results)), [result.title for result in results])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
