"""The page's plots, as SVG. They hold figures and fixed labels only, never a user's text."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib import rc_context, rcParamsDefault
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator, PercentFormatter

from fastrec.benchmarks import wording
from fastrec.profiling import findings
from fastrec.profiling.costs import NAMES, Costs

if TYPE_CHECKING:
    from fastrec.profiling.report import Profile

BLUE, ORANGE, GREEN, VIOLET, GREY = "#2a6fb0", "#dd8420", "#0f8f72", "#8a63b8", "#8793a1"
INK, RULE = "#566270", "#e7ebf0"
# A user's own matplotlib settings, such as LaTeX text or a tight bounding box, must not reach the page.
STYLE = {name: value for name, value in rcParamsDefault.items() if name.startswith(("text.", "savefig.", "axes."))} | {
    "svg.fonttype": "none",
    "svg.hashsalt": "fastrec",
    "font.family": "sans-serif",
    "font.sans-serif": ["Inter", "Segoe UI", "Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 9,
    "lines.linewidth": 2,
    "lines.markersize": 4,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
TIME_TICKS = {1: "1 s", 60: "1 min", 3600: "1 h", 86_400: "1 d", 604_800: "1 week", 2_592_000: "30 d"}
TIME_TICKS |= {31_536_000: "1 year", 315_360_000: "10 years"}


class Plot(NamedTuple):
    title: str
    caption: str
    legend: dict[str, str]  # label and colour; the page draws it, so that it never hides a line
    image: str  # a data URI


class Line(NamedTuple):
    label: str
    colour: str
    x: Sequence[float]
    y: Sequence[float | None]
    style: str = "o-"


def history_plots(profile: Profile) -> list[Plot]:
    rungs = profile.truncation

    def curve(label: str, colour: str, points: list[tuple[int, float]]) -> Line:
        return Line(label, colour, [length for length, _ in points], [share for _, share in points], "-")

    def by_last(label: str, colour: str, figure: str, least: float = 0) -> Line:
        values = (getattr(rung, figure) for rung in rungs)
        return Line(label, colour, [rung.last for rung in rungs], [v if v is None else max(v, least) for v in values])

    lengths = [
        curve("per user", BLUE, profile.per_user.at_least),
        curve("at sample time", ORANGE, profile.at_sample_time.at_least),
    ]
    losses = [
        by_last("events kept", BLUE, "events_kept"),
        by_last("returns missed", ORANGE, "returns_missed"),
        by_last("padding", GREY, "padding"),
    ]
    spans = [
        by_last("active users", BLUE, "active_span_seconds", least=1),
        by_last("quiet users", ORANGE, "quiet_span_seconds", least=1),
    ]
    return [
        _plot("History length", "The share of histories that are at least this long", lengths, "events", _shares),
        _plot("What truncation throws away", "For a model that reads the last N", losses, "last N events", _shares),
        _plot("The time that N events span", "Median, among users who have N", spans, "last N events", _times),
    ]


def cost_plots(costs: Costs, longest: int) -> list[Plot]:
    lasts = list(dict.fromkeys(cost.last for cost in costs.points))
    places = [last or max(longest, 1) for last in lasts]
    ticks = {last: f"{last:,}" for last in places[:-1] if last < longest / 1.8} | {places[-1]: "whole"}

    def lines(figure: str, style: str = "o-") -> list[Line]:
        return [
            Line(name, colour, places, [getattr(costs.of(name, last), figure) for last in lasts], style)
            for name, colour in zip(NAMES, (GREY, BLUE, GREEN), strict=True)
        ]

    def plot(title: str, caption: str, drawn: list[Line], spell: Callable[[float], str]) -> Plot:
        def finish(axes: Any) -> None:
            _logarithmic(axes, axes.yaxis, spell)
            axes.set_xticks(list(ticks), list(ticks.values()))

        return _plot(title, caption, drawn, "last N events", finish)

    latencies = lines("latency_median_seconds") + lines("latency_p99_seconds", ":")
    request = f"One user, {costs.candidates} candidates: median, and p99 dotted"
    return [
        plot("Training throughput", "Samples a second, for whole steps", lines("samples_per_second"), wording.amount),
        plot("Latency", request, latencies, wording.duration),
        plot(
            "Peak memory",
            f"Of one training step, in batches of {findings.batch_sizes(costs)}",
            lines("peak_bytes"),
            wording.size,
        ),
    ]


def _plot(title: str, caption: str, lines: list[Line], x_label: str, finish: Callable[[Any], None]) -> Plot:
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.7, 2.2))
        axes = figure.add_axes((0.15, 0.19, 0.82, 0.78))
        for line in lines:
            axes.plot(line.x, np.array(line.y, float), line.style, color=line.colour)
        _logarithmic(axes, axes.xaxis, wording.amount)
        finish(axes)
        axes.set_xlabel(x_label)
        axes.grid(color=RULE, linewidth=0.8)
        axes.tick_params(length=0, pad=5)
        axes.spines[:].set_visible(False)
        drawing = BytesIO()
        figure.savefig(drawing, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    legend = {line.label: line.colour for line in lines}
    return Plot(title, caption, legend, f"data:image/svg+xml;base64,{b64encode(drawing.getvalue()).decode()}")


def _logarithmic(axes: Any, axis: Any, spell: Callable[[float], str]) -> None:
    """At least most of a decade wide, so that even one point has ticks around it."""
    low, high = axis.get_data_interval() if np.isfinite(axis.get_data_interval()).all() else (1, 1)
    margin = max((high / low) ** 0.06, (5 * low / high) ** 0.5)
    axes.set(**{f"{axis.axis_name}lim": (low / margin, high * margin)})
    axes.set(**{f"{axis.axis_name}scale": "log"})
    subs = (1,) if high / low > 300 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=subs, numticks=12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: re.sub(r"\.0+(?!\d)", "", spell(value))))
    axis.set_minor_locator(NullLocator())


def _shares(axes: Any) -> None:
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_locator(FixedLocator([0, 0.25, 0.5, 0.75, 1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _times(axes: Any) -> None:
    _logarithmic(axes, axes.yaxis, str)
    low, high = axes.get_ylim()
    below = max((tick for tick in TIME_TICKS if tick <= 1.5 * low), default=low)
    above = min((tick for tick in TIME_TICKS if tick >= high / 1.5), default=high)
    axes.set_yticks(list(TIME_TICKS), list(TIME_TICKS.values()))
    axes.set_ylim(min(low, below / 1.2), max(high, above * 1.2))
