"""What each history length costs on this machine: training throughput, peak memory, latency, and a step's stages."""

from dataclasses import dataclass, field
from typing import Any

PADDED_DIN, FASTREC_DIN, FASTREC_DINMP = NAMES = "padded PyTorch DIN", "fastrec DIN", "fastrec DINMP"
USUAL = 50  # the length that DIN is usually cut to


@dataclass
class Cost:
    """One model at one length. What was not run has no figures, and says why."""

    model: str
    last: int | None  # None is the whole history
    batch_size: int
    samples_per_second: float | None = None
    step_seconds: float | None = None
    step_spread: float | None = None  # the interquartile range over the median
    peak_bytes: int | None = None
    training_not_run: str | None = None
    requests: int = 0
    latency_median_seconds: float | None = None
    latency_p99_seconds: float | None = None
    requests_not_run: str | None = None
    stage_seconds: dict[str, float] | None = None

    @property
    def title(self) -> str:
        return f"{self.model}, {self.history}"

    @property
    def history(self) -> str:
        return f"last {self.last:,}" if self.last else "whole history"


@dataclass
class Costs:
    machine: dict[str, Any]
    memory_limit: int
    candidates: int  # in a request
    mismatch: str | None  # how fastrec DIN's logits differ from the padded ones, if they do
    points: list[Cost] = field(default_factory=list)
    as_trained: list[Cost] = field(default_factory=list)  # each model at its usual length, in the trainer's batches

    def of(self, model: str, last: int | None) -> Cost:
        return next(point for point in self.points if (point.model, point.last) == (model, last))
