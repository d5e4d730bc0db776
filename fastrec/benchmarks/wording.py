"""Figures as text, for the terminal and for the docs' tables."""

from collections.abc import Mapping
from typing import Any

from fastrec.benchmarks.results import Report, Result, Target
from fastrec.progress import counted

ABSENT = "–"
PARTIAL, PARTIAL_MEANING = "†", "not every form of the baseline was timed"


def figure(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def scaled(value: float | None, units: Mapping[str, float]) -> str:
    """In the largest of the rising units that leaves at least 1."""
    if value is None:
        return ABSENT
    unit = ([name for name, size in units.items() if value >= size] or list(units)[:1])[-1]
    return figure(value / units[unit]) + unit


def duration(seconds: float | None) -> str:
    return scaled(seconds, {" µs": 1e-6, " ms": 1e-3, " s": 1})


def size(count: float | None) -> str:
    return scaled(count, {" kB": 1e3, " MB": 1e6, " GB": 1e9})


def amount(count: float | None) -> str:
    return scaled(count, {"": 1, "k": 1e3, "M": 1e6, "G": 1e9})


def times(factor: float | None) -> str:
    return ABSENT if factor is None else f"{figure(factor)}×"


def ratio(result: Result, baseline: str) -> str:
    """A case's speed over a baseline's, as it may be published."""
    if result.failure:
        return "failed"
    speedup = result.speedup(baseline)
    return times(speedup) + PARTIAL * bool(speedup and result.untimed(baseline))


def percent(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def shape(sizes: Mapping[str, Any]) -> str:
    """As `--shape` takes them."""
    texts = (",".join(map(str, value)) if isinstance(value, tuple | list) else str(value) for value in sizes.values())
    return " ".join(f"{name}={text.lower()}" for name, text in zip(sizes, texts, strict=True))


def goal(target: Target) -> str:
    if target.kind == "speed":
        return f"{target.value:g}× {target.baseline}"
    share = f"{target.value:.0%}"
    return f"{share} of the limit" if target.kind == "limit" else f"at most {share} of {target.baseline}'s memory"


def achieved(result: Result, target: Target) -> str:
    return (times if target.kind == "speed" else percent)(result.measured(target))


def hardware(report: Report) -> str:
    facts = report.environment
    cpu = f", {facts['instructions']}, {counted(facts['threads'], 'thread')}" if facts["device"] == "cpu" else ""
    return f"{facts['hardware']}{cpu}, {facts['dtype']}{' autocast' * facts['autocast']}"


def machine(report: Report) -> list[str]:
    """Sentences on where and how the run was made."""
    facts, limits = report.environment, report.limits
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    lines = [f"{hardware(report)}, {facts['backend']} backend, {facts['date']}.", f"{versions}."]
    if limits:
        rate = scaled(limits.matrix_rate, {" GFLOP/s": 1e9, " TFLOP/s": 1e12})
        lines.append(f"Measured limits: {rate} in matrix products, {size(limits.bandwidth)}/s in copies.")
    if facts["device"] == "cpu":
        allocator = "keeps freed memory, for every contender" if facts["allocator_tuned"] else "has its defaults"
        lines.append(f"The kernels use vectors of {facts['vector_bits']} bits. The allocator {allocator}.")
    return lines
