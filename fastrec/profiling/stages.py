"""A training step taken one stage at a time, so that each stage's backward pass is counted with it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from fastrec.benchmarks.timing import synchronize
from fastrec.files import PathLike, atomic_file
from fastrec.profiling.contenders import Contender, click_loss
from fastrec.training.transfer import map_tensors

STAGES = ("batch", "lookup", "attention", "head", "optimiser")
LEAST_STEPS, MOST_STEPS, TRACED_STEPS = 3, 50, 2


class Cut:
    """Stands in for a stage's outputs, so that the next stage's backward pass stops here."""

    def __init__(self, outputs: Any) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self.outputs = map_tensors(self._leaf, outputs)

    def _leaf(self, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        self._pairs.append((output, output.detach().requires_grad_()))
        return self._pairs[-1][1]

    def backward(self) -> None:
        used = [(output, leaf.grad) for output, leaf in self._pairs if leaf.grad is not None]
        torch.autograd.backward([output for output, _ in used], [gradient for _, gradient in used])


def staged_step(contender: Contender, rows: np.ndarray) -> dict[str, float]:
    """Train on the rows as `contender.step` does, and return each stage's seconds."""
    model, runtime, seconds = contender.model, contender.runtime, dict.fromkeys(STAGES, 0.0)

    @contextmanager
    def stage(name: str, suffix: str = "") -> Iterator[None]:
        with nullcontext() if name == "batch" else record_function(f"fastrec.{name}{suffix}"):  # builders name theirs
            start = perf_counter()
            yield
            synchronize(runtime.device)
            seconds[name] += perf_counter() - start

    with stage("batch"):
        batch = contender.batch(rows)
    with runtime.autocast():
        with stage("lookup"):
            embedded = Cut(model.lookup(batch))
        with stage("attention"):
            pools = Cut(model.attend(batch, *embedded.outputs))
        with stage("head"):
            loss = click_loss(model.head(batch, embedded.outputs[0], *pools.outputs), batch)
    for name, backward in ("head", loss.backward), ("attention", pools.backward), ("lookup", embedded.backward):
        with stage(name, ".backward"):
            backward()
    with stage("optimiser"):
        contender.stepper.optimizer.step()
    return seconds


def time_stages(contender: Contender, batches: Sequence[np.ndarray], seconds: float) -> dict[str, float]:
    """The median of each stage, over steps that take about `seconds` in all."""
    steps: list[dict[str, float]] = []
    deadline = perf_counter() + seconds
    while len(steps) < LEAST_STEPS or (len(steps) < MOST_STEPS and perf_counter() < deadline):
        steps.append(staged_step(contender, batches[len(steps) % len(batches)]))
    return {name: median(step[name] for step in steps) for name in STAGES}


def write_trace(path: PathLike, steps: Mapping[str, tuple[Contender, Sequence[np.ndarray]]], on_gpu: bool) -> None:
    """A few steps of each contender, each inside a range with its title."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], acc_events=True) as profiler:
        for title, (contender, batches) in steps.items():
            for rows in batches[:TRACED_STEPS]:
                with record_function(title):
                    staged_step(contender, rows)
    with atomic_file(path) as draft:
        profiler.export_chrome_trace(str(draft))
