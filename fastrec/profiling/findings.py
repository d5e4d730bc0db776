"""The figures in words, for the summary and the page alike: signs of trouble, caveats, and the recommendation."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastrec.benchmarks import wording
from fastrec.benchmarks.results import Report
from fastrec.profiling.costs import FASTREC_DIN, FASTREC_DINMP, PADDED_DIN, USUAL, Costs
from fastrec.profiling.histories import Truncation
from fastrec.progress import counted

if TYPE_CHECKING:
    from fastrec.profiling.report import Profile

ENOUGH = 0.95  # of the events and of the returns: a length that keeps this much is as good as the whole history
MANY_KEYS = 2000  # a sample; beyond this, keying by category is worth a mention
TRAINING_SHARE = 0.8
SPANS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400, "y": 365 * 86_400}


@dataclass(frozen=True)
class Recommendation:
    headline: str
    reasons: str
    command: str | None  # for a POSIX shell


def percent(share: float | None) -> str:
    """Rounding never turns some into none, or most into all."""
    if share is None or share in (0, 1):
        return wording.ABSENT if share is None else f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99%" if share > 0.99 else wording.percent(share)


def span(seconds: float) -> str:
    unit = max((name for name in SPANS if SPANS[name] <= seconds), key=SPANS.__getitem__, default="s")
    count = seconds / SPANS[unit]
    return f"{count:,.0f} {unit}" if count >= 9.95 else f"{count:.2g} {unit}"


def usual_truncation(profile: Profile) -> Truncation:
    return [rung for rung in profile.truncation if rung.last <= USUAL][-1]


def hardware(costs: Costs) -> str:
    return wording.hardware(Report(costs.machine))


def batch_sizes(costs: Costs) -> str:
    return " to ".join(dict.fromkeys(f"{pick(cost.batch_size for cost in costs.points):,}" for pick in (min, max)))


def signs_of_trouble(profile: Profile) -> list[str]:
    found, rows, lengths, signs = profile.trouble, profile.rows, profile.per_user, []
    if found.equal_times:
        share = percent(found.equal_times / rows)
        signs.append(f"Equal times: {share} of rows have the time of the user's row before, and cannot see it.")
    if found.duplicates:
        count = f"{counted(found.duplicates, 'row')} ({percent(found.duplicates / rows)})"
        signs.append(f"Duplicates: {count} with the user, item and time of another. Each one counts.")
    far = [f"{counted(found.far_early, 'row')} back to {found.earliest}"] * bool(found.far_early)
    far += [f"{counted(found.far_late, 'row')} up to {found.latest}"] * bool(found.far_late)
    if far:
        signs.append(f"Times far outside the rest: {' and '.join(far)}.")
    if lengths.longest > max(100 * lengths.median, 0.05 * profile.events):
        share = percent(lengths.longest / profile.events)
        signs.append(f"The user {found.busiest_user[:40]!r} has {share} of all events: a robot, or a shared id?")
    if profile.by_category and found.uncategorised >= 0.05 * rows:
        signs.append(f"{percent(found.uncategorised / rows)} of rows have no category.")
    if profile.costs and profile.costs.mismatch:
        signs.append(f"fastrec and PyTorch disagree here ({profile.costs.mismatch}): run fastrec check.")
    return signs


def sampling_note(profile: Profile) -> str | None:
    drawn = [f"figures at sample time on {profile.rows_drawn:,}"] * (profile.rows_drawn < profile.rows)
    drawn += [f"windows and groups on {profile.partitions.samples:,}"] * (profile.partitions.samples < profile.rows)
    return f"Estimated from random rows: {', '.join(drawn)} of {profile.rows:,}." if drawn else None


def recommend(profile: Profile) -> Recommendation:
    if profile.trouble.untrainable:
        return Recommendation("Fix the log first.", f"Training would stop: {profile.trouble.untrainable}.", None)
    if not profile.at_sample_time.longest:
        reasons = "No user has an event before another of their rows. Check --user and --time."
        return Recommendation("There are no histories to learn from.", reasons, None)
    for rung in profile.truncation:
        if rung.last <= USUAL and min(rung.events_kept or 0, 1 - (rung.returns_missed or 0)) >= ENOUGH:
            reasons = f"{_loss(rung)} {_price(profile, FASTREC_DIN)}"
            command = _command(profile, "din", "--last", str(rung.last))
            return Recommendation("Histories are short: DIN on the newest events is enough.", reasons.strip(), command)

    sentences = [_loss(usual_truncation(profile)), _price(profile, FASTREC_DINMP)]
    if profile.by_category and profile.by_item.keys_per_sample > max(MANY_KEYS, profile.by_category.keys_per_sample):
        fewer = wording.times(profile.by_item.keys_per_sample / profile.by_category.keys_per_sample)
        sentences.append(f"If that is too slow, --key category reads {fewer} fewer keys.")
    sentences.append("Only training both shows the gain in accuracy.")
    edges, groups = profile.partitions.suggested_windows.edges, str(profile.partitions.suggested_groups)
    command = _command(profile, "dinmp", "--time-edges", edges, "--category-groups", groups)
    return Recommendation("Train on the whole history.", " ".join(filter(None, sentences)), command)


def _loss(rung: Truncation) -> str:
    kept = f"Reading the last {rung.last:,} keeps {percent(rung.events_kept)} of the events"
    if rung.returns_missed is None:
        return f"{kept}, and no user returns to an item."
    return f"{kept} and misses {percent(rung.returns_missed)} of the returns to an item."


def _price(profile: Profile, model: str) -> str:
    measured = {cost.model: cost for cost in profile.costs.as_trained} if profile.costs else {}
    epochs = [
        f"{span(TRAINING_SHARE * profile.rows / cost.samples_per_second)} for {name} on the {cost.history}"
        for name in (model, PADDED_DIN)
        if (cost := measured.get(name)) and cost.samples_per_second
    ]
    return f"An epoch here takes about {', and '.join(epochs)}." if epochs else ""


def _command(profile: Profile, model: str, *options: str) -> str:
    return shlex.join(["fastrec", "train", model, *profile.data_options, *options, "--out", "run"])
