"""What a benchmark run records, what follows from it, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fastrec.files import PathLike, atomic_file

FORMAT = 1
FASTREC, STANDARD, TUNED, REFERENCE = "fastrec", "standard", "tuned", "reference"
COMPILED = " compiled"  # ends the name of a contender that runs under torch.compile


@dataclass(frozen=True)
class Target:
    """At least `value` times a baseline's speed, at most `value` of its memory, or at least `value` of the limit."""

    kind: Literal["speed", "memory", "limit"]
    value: float
    baseline: str = STANDARD


@dataclass(frozen=True)
class Timing:
    """Seconds a call."""

    median: float
    lower_quartile: float
    upper_quartile: float
    best: float
    samples: int

    @property
    def spread(self) -> float:
        return (self.upper_quartile - self.lower_quartile) / self.median


@dataclass(frozen=True)
class Limits:
    """The machine's best rates: operations a second in a matrix product, and bytes read plus written a second."""

    matrix_rate: float
    bandwidth: float


@dataclass
class Measurement:
    """One contender in one case."""

    name: str
    role: str
    timing: Timing | None = None
    peak_bytes: int | None = None  # beyond what existed before the call: inputs, weights, the optimiser's state
    gradient_bytes: int = 0
    difference: float | None = None  # the largest relative one, among the compared outputs and gradients
    mismatch: str | None = None
    error: str | None = None

    @property
    def working_bytes(self) -> int | None:
        """Peak memory beyond inputs and gradients."""
        return None if self.peak_bytes is None else max(self.peak_bytes - self.gradient_bytes, 0)


@dataclass
class Result:
    """One case."""

    name: str
    title: str
    shape: dict[str, Any]
    targets: list[Target] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    items: int = 0
    unit: str = ""
    operations: float = 0
    least_seconds: float | None = None  # what the useful work takes at the machine's limit
    compared_with: str | None = None
    note: str = ""
    error: str | None = None

    def fastest(self, role: str) -> Measurement | None:
        timed = [(m.timing.median, i) for i, m in enumerate(self.measurements) if m.role == role and m.timing]
        return self.measurements[min(timed)[1]] if timed else None

    def untimed(self, role: str) -> list[Measurement]:
        """The forms of a baseline that failed or were not run. Any of them might have been its fastest."""
        return [m for m in self.measurements if m.role == role and not m.timing]

    def seconds(self, role: str) -> float | None:
        fastest = self.fastest(role)
        return fastest.timing.median if fastest and fastest.timing else None

    def speedup(self, baseline: str) -> float | None:
        return _ratio(self.seconds(baseline), self.seconds(FASTREC))

    def memory_share(self, baseline: str) -> float | None:
        """fastrec's working memory over that of the baseline's leanest form, which need not be its fastest."""
        return _ratio(self._least_memory(FASTREC), self._least_memory(baseline))

    @property
    def limit_share(self) -> float | None:
        return _ratio(self.least_seconds, self.seconds(FASTREC))

    @property
    def failure(self) -> str | None:
        """Why the figures cannot be trusted. A baseline that could not run only loses its own ratio."""
        if self.error:
            return self.error
        for measurement in self.measurements:
            if problem := measurement.mismatch or (measurement.role == FASTREC and measurement.error):
                return f"{measurement.name}: {problem}"
        return None

    def measured(self, target: Target) -> float | None:
        if target.kind == "limit":
            return self.limit_share
        return self.speedup(target.baseline) if target.kind == "speed" else self.memory_share(target.baseline)

    def verdict(self, target: Target) -> str:
        """A target counts as met only if every form of its baseline ran, the compiled one included."""
        value = self.measured(target)
        if value is None or self.failure:
            return "not measured"
        if value > target.value if target.kind == "memory" else value < target.value:
            return "missed"
        return "met in part" if target.kind != "limit" and self.untimed(target.baseline) else "met"

    def _least_memory(self, role: str) -> int | None:
        sizes = (m.working_bytes for m in self.measurements if m.role == role)
        return min((size for size in sizes if size is not None), default=None)


@dataclass
class Report:
    """One run: the machine, its limits, and the cases measured so far."""

    environment: dict[str, Any]
    limits: Limits | None = None
    results: list[Result] = field(default_factory=list)

    def find(self, name: str) -> Result | None:
        return next((result for result in self.results if result.name == name), None)

    def write(self, path: PathLike) -> None:
        """Each target is written with its measured value and its verdict, for readers other than `read`."""
        document = {"format": FORMAT, **asdict(self)}
        for result, written in zip(self.results, document["results"], strict=True):
            for target, entry in zip(result.targets, written["targets"], strict=True):
                entry.update(measured=result.measured(target), verdict=result.verdict(target))
        with atomic_file(path) as draft:
            draft.write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: PathLike) -> "Report":
        try:
            document = json.loads(Path(path).read_bytes())
            if document["format"] > FORMAT:
                raise ValueError("a newer fastrec wrote it")
            limits = document["limits"] and Limits(**document["limits"])
            return cls(document["environment"], limits, [_read_result(entry) for entry in document["results"]])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read {path} as benchmark results: {error}") from None


def _read_result(entry: dict[str, Any]) -> Result:
    targets = [Target(target["kind"], target["value"], target["baseline"]) for target in entry["targets"]]
    measurements = [Measurement(**m | {"timing": m["timing"] and Timing(**m["timing"])}) for m in entry["measurements"]]
    return replace(Result(**entry), targets=targets, measurements=measurements)


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None
