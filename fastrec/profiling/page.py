"""The profile as one HTML page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastrec.benchmarks import wording
from fastrec.profiling import findings, plots
from fastrec.profiling.costs import FASTREC_DINMP, PADDED_DIN
from fastrec.profiling.stages import STAGES

if TYPE_CHECKING:
    from fastrec.profiling.report import Profile


def render(profile: Profile) -> str:
    """Every value is escaped, and the page's own policy forbids scripts and requests besides."""
    environment = Environment(
        loader=PackageLoader("fastrec.profiling", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        count="{:,}".format,
        percent=findings.percent,
        span=findings.span,
        figure=wording.figure,
        amount=wording.amount,
        duration=wording.duration,
        size=wording.size,
        times=wording.times,
    )
    costs = profile.costs
    return environment.get_template("page.html").render(
        profile=profile,
        advice=profile.recommendation,
        tiles=_tiles(profile),
        signs=findings.signs_of_trouble(profile),
        sampling=findings.sampling_note(profile),
        history_plots=plots.history_plots(profile),
        costs=costs,
        cost_plots=plots.cost_plots(costs, profile.at_sample_time.longest) if costs else [],
        hardware=findings.hardware(costs) if costs else None,
        stages=dict(zip(STAGES, (plots.GREY, plots.ORANGE, plots.BLUE, plots.GREEN, plots.VIOLET), strict=True)),
    )


def _tiles(profile: Profile) -> list[tuple[str, str]]:
    usual, lengths = findings.usual_truncation(profile), profile.per_user
    tiles = [
        (f"{lengths.median:,}", f"events in the median history; the longest has {lengths.longest:,}"),
        (findings.percent(usual.events_kept), f"of the events are kept by reading the last {usual.last}"),
        (findings.percent(usual.returns_missed), f"of the returns to an item fall outside the last {usual.last}"),
        (findings.percent(profile.repeat_rate), "of the events repeat an item of the same user"),
    ]
    if profile.costs:
        ours, padded = (profile.costs.of(name, None).samples_per_second for name in (FASTREC_DINMP, PADDED_DIN))
        if ours and padded:
            tiles.append((wording.times(ours / padded), "the speed of padded DIN, for DINMP on whole histories"))
        elif ours:
            tiles.append((wording.amount(ours), "samples a second, for DINMP on whole histories"))
    return tiles
