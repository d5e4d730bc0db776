"""Interleaved timing."""

import gc
import math
from collections.abc import Callable, Mapping
from time import perf_counter

import numpy as np
import torch

from fastrec.benchmarks.results import Timing

MAX_ROUNDS = 200
# A sample repeats a call until it lasts this long. On a GPU the host then runs ahead, as it does in a training loop.
SAMPLE_SECONDS = {"cpu": 0.002, "cuda": 0.02}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    synchronize(device)
    start = perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (perf_counter() - start) / repeats


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float = 2.0, rounds: int = 5
) -> dict[str, Timing]:
    """Time calls that are already warm, in turns, for at least `rounds` rounds and about `seconds` in all.

    Taking turns spreads the machine's drift over all of them. Each round starts one place further on.
    """
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    repeats = dict.fromkeys(names, 1)
    shortest = SAMPLE_SECONDS.get(device.type, SAMPLE_SECONDS["cuda"])
    collecting, deadline = gc.isenabled(), perf_counter() + seconds
    gc.disable()
    try:
        for done in range(max(rounds, MAX_ROUNDS)):
            if done >= rounds and perf_counter() >= deadline:
                break
            for turn in range(len(names)):
                name = names[(done + turn) % len(names)]
                samples[name].append(seconds_per_call(calls[name], device, repeats[name]))
                repeats[name] = math.ceil(shortest / max(samples[name][-1], 1e-6))
                gc.collect(0)  # between samples, where it is nobody's cost
    finally:
        if collecting:
            gc.enable()
    return {name: summarise(values) for name, values in samples.items()}


def summarise(samples: list[float]) -> Timing:
    median, lower, upper, best = np.percentile(samples, [50, 25, 75, 0]).tolist()
    return Timing(median, lower, upper, best, len(samples))
