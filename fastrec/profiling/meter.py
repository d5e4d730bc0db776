"""Measures each model at each history length, within bounds on time and memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
import torch

from fastrec.benchmarks import machine, wording
from fastrec.benchmarks.case import Setup
from fastrec.benchmarks.compare import compare, tolerance
from fastrec.benchmarks.memory import peak_bytes
from fastrec.benchmarks.timing import seconds_per_call, time_interleaved
from fastrec.files import PathLike
from fastrec.profiling.contenders import Contender, typical_batches
from fastrec.profiling.costs import FASTREC_DIN, FASTREC_DINMP, PADDED_DIN, USUAL, Cost, Costs
from fastrec.profiling.sampling import Drawn
from fastrec.profiling.stages import time_stages, write_trace
from fastrec.progress import progress_bar
from fastrec.training.din import DEFAULT_SETTINGS

LENGTHS = (20, USUAL, 200, 1000, 10_000, 100_000)
MOST_KEYS = {"cpu": 2**20, "cuda": 2**23}  # a batch is halved until it has no more
REQUESTS, CANDIDATES, TURNS = 200, 20, 10
LEAST_FOR_P99 = 100
PATIENCE = 3.0  # seconds for one step, or for one model's requests at one length, times `seconds` if that is more


@dataclass
class Meter:
    """Measures the lengths from the shortest up, so that each foretells whether the next would take too long."""

    contenders: list[Contender]
    drawn: Drawn
    batch_size: int
    seconds: float
    memory_limit: int
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.runtime, self.log = self.contenders[0].runtime, self.contenders[0].builder.log
        shuffled = self.rng.permutation(len(self.drawn.rows))
        self.by_length = self.drawn.rows[shuffled[np.argsort(self.drawn.lengths[shuffled], kind="stable")]]
        self.requests = typical_batches(self.by_length, REQUESTS, self.rng)[0]
        self.donors = self.rng.choice(self.drawn.rows, (REQUESTS, CANDIDATES))
        self.patience = PATIENCE * max(self.seconds, 1)
        self.pace: dict[tuple[str, bool], float] = {}  # seconds a position, by model and whether it trains

    def measure(self, longest: int, allocator_tuned: bool, trace: PathLike | None) -> Costs:
        setup = Setup(self.runtime.device, self.runtime.dtype, mixed=self.runtime.dtype != torch.float32)
        lengths = [*(last for last in LENGTHS if last < longest), None]
        usual = USUAL if USUAL in lengths else None
        staged = {(PADDED_DIN, usual), (FASTREC_DIN, usual), (FASTREC_DIN, None), (FASTREC_DINMP, None)}
        traced = {}
        with progress_bar("Measuring", len(lengths) + 1) as update:
            update(note="the first run on a machine compiles the kernels")
            costs = Costs(machine.describe(setup, allocator_tuned), self.memory_limit, CANDIDATES, self._compare(setup))
            for last in lengths:
                update(advance=1, note=f"last {last:,}" if last else "whole history")
                contenders = [contender.reading(last) for contender in self.contenders]
                batches = self._batches(contenders[0], self.batch_size)
                entries = [(contender, Cost(contender.name, last, len(batches[0]))) for contender in contenders]
                self._time_training(entries, batches)
                self._time_requests(entries)
                for contender, cost in entries:
                    costs.points.append(cost)
                    if (cost.model, last) in staged and not cost.training_not_run:
                        cost.stage_seconds = time_stages(contender, batches, self.seconds / 4)
                        traced[cost.title] = contender, batches
            costs.as_trained = [*self._as_trained(self.contenders[:2], usual), *self._as_trained(self.contenders[2:])]
        if trace:
            write_trace(trace, traced, self.runtime.device.type == "cuda")
        return costs

    def _compare(self, setup: Setup) -> str | None:
        """The two DINs have the same weights until they train."""
        row = int(self.by_length[-1])
        padded, packed = ({"logits": din.reading(USUAL).score(row, self.donors[0])} for din in self.contenders[:2])
        return compare(packed, padded, tolerance(setup))[1]

    def _as_trained(self, contenders: list[Contender], last: int | None = None) -> list[Cost]:
        contenders = [contender.reading(last) for contender in contenders]
        batches = self._batches(contenders[0], DEFAULT_SETTINGS.batch_size)
        entries = [(contender, Cost(contender.name, last, len(batches[0]))) for contender in contenders]
        self._time_training(entries, batches)
        return [cost for _, cost in entries]

    def _batches(self, contender: Contender, size: int) -> list[np.ndarray]:
        most = MOST_KEYS.get(self.runtime.device.type, MOST_KEYS["cpu"])
        while True:
            batches = typical_batches(self.by_length, size, self.rng)
            if size == 1 or contender.keys(batches[0]).sum() <= most:
                return batches
            size //= 2

    def _refusal(self, contender: Contender, positions: int, training: bool) -> str | None:
        candidates = (1 if self.log.labelled else 2) if training else CANDIDATES
        if (needed := contender.bytes_needed(positions, candidates, training)) > self.memory_limit:
            return f"would not fit: about {wording.size(needed)}"
        if (seconds := positions * self.pace.get((contender.name, training), 0)) > self.patience:
            return f"too slow: about {wording.duration(seconds)}"
        return None

    def _learn_pace(self, contender: Contender, training: bool, seconds: float, positions: int) -> None:
        # Short histories are mostly overhead, so the best pace so far is the nearest to that of long ones.
        key, pace = (contender.name, training), seconds / positions
        self.pace[key] = min(pace, self.pace.get(key, pace))

    def _time_training(self, entries: list[tuple[Contender, Cost]], batches: list[np.ndarray]) -> None:
        device, calls = self.runtime.device, {}
        for contender, cost in entries:
            cost.training_not_run = self._refusal(contender, contender.positions(batches[0]), training=True)
            if cost.training_not_run:
                continue
            try:
                # Kernels compile on first use, and the compiler's memory is not the step's.
                if contender.name != PADDED_DIN or (contender.name, True) not in self.pace:
                    contender.step(batches[0])
                cost.peak_bytes = peak_bytes(partial(contender.step, batches[0]), device)
                calls[cost.model] = _in_turn(contender.step, batches)
            except torch.OutOfMemoryError:
                cost.training_not_run = "out of memory"
                contender.model.zero_grad()
        timings = time_interleaved(calls, device, self.seconds if calls else 0, rounds=3)
        for contender, cost in entries:
            if timing := timings.get(cost.model):
                cost.step_seconds, cost.step_spread = timing.median, timing.spread
                cost.samples_per_second = cost.batch_size / timing.median
                self._learn_pace(contender, True, timing.median, contender.positions(batches[0]))

    def _time_requests(self, entries: list[tuple[Contender, Cost]]) -> None:
        """The models take turns. Requests come from different samples, so the p99 is that of long histories."""
        latencies: dict[str, list[float]] = {}
        for contender, cost in entries:
            cost.requests_not_run = self._refusal(contender, int(contender.keys(self.requests).max()), training=False)
            if not cost.requests_not_run:
                contender.model.eval()
                contender.score(self.requests[0], self.donors[0])
                latencies[cost.model] = []
        served = [(contender, cost, latencies[cost.model]) for contender, cost in entries if cost.model in latencies]
        for turn in np.array_split(np.arange(REQUESTS), TURNS):
            for contender, _, seconds in served:
                for request in turn:
                    if sum(seconds) < self.patience:
                        call = partial(contender.score, self.requests[request], self.donors[request])
                        seconds.append(seconds_per_call(call, self.runtime.device))
        for contender, cost, seconds in served:
            contender.model.train()
            cost.requests, cost.latency_median_seconds = len(seconds), float(np.median(seconds))
            cost.latency_p99_seconds = float(np.percentile(seconds, 99)) if len(seconds) >= LEAST_FOR_P99 else None
            keys = int(contender.keys(self.requests[: len(seconds)]).sum())
            self._learn_pace(contender, False, sum(seconds), max(keys, 1))


def _in_turn(step: Callable[[np.ndarray], None], batches: list[np.ndarray]) -> Callable[[], None]:
    upcoming = cycle(batches)
    return lambda: step(next(upcoming))
