"""Makes contenders of whole training steps: batch, forward, backward and Adam."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrec.benchmarks.case import Contender, Outputs, Setup
from fastrec.benchmarks.contenders import backend_of, compiled, without_dropout
from fastrec.benchmarks.results import COMPILED, FASTREC, REFERENCE
from fastrec.training import Runtime, Stepper
from fastrec.training.transfer import map_tensors, to_device

BATCHES = 4  # every contender goes round the same ones
LEARNING_RATE = 2e-4


def runtime_of(setup: Setup) -> Runtime:
    if setup.dtype == torch.float16:
        raise ValueError("the models run in fp32 or bf16, not in fp16")
    return Runtime(setup.device, setup.dtype)


def draw_jobs(count: int, batch: int, seed: int) -> list[np.ndarray]:
    """The sample numbers of each batch."""
    rng = np.random.default_rng(seed)
    return [rng.choice(count, batch, replace=batch > count) for _ in range(BATCHES)]


def _move_each(batch: Any, device: torch.device) -> Any:
    """`to_device` makes views of one buffer, and torch.compile would specialise on where each lies in it."""
    return map_tensors(lambda tensor: tensor.to(device), batch)


@dataclass(frozen=True)
class Steps:
    """What the contenders of one case share. Each trains a copy of its model, with fp32 weights.

    On the CPU a call builds its batch. On a GPU that is done ahead for every contender, as a loader would.
    Scores and gradients are compared without dropout, and an eager form vouches for its compiled one.
    """

    setup: Setup
    jobs: Sequence[np.ndarray]
    loss: Callable[[Tensor, Any], Tensor]  # of a model's scores and their batch

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.setup)

    def fastrec(self, model: nn.Module, build: Callable[[np.ndarray], Any], role: str = FASTREC) -> Contender:
        """The trainer's own step. `role` may be REFERENCE."""

        @cache
        def start() -> tuple[Stepper, Iterator[Any]]:
            stepper = Stepper(deepcopy(model), self._batch_loss, LEARNING_RATE, self.runtime)
            return stepper, self._batches(build, to_device)

        def run() -> Tensor:
            stepper, batches = start()
            with backend_of(role):
                return stepper(next(batches))

        contender = self._contender(role, role, model, build, run)
        return contender if role == REFERENCE else replace(contender, warm_ups=1 + BATCHES)

    def baseline(
        self,
        role: str,
        model: nn.Module,
        build: Callable[[np.ndarray], Any],
        varying: Callable[[Any], Any] = lambda batch: (),
    ) -> list[Contender]:
        """Eager and compiled, with PyTorch's fused Adam. `varying(batch)` lists the (tensor, axis) that change size."""

        def contender(name: str) -> Contender:
            @cache
            def start() -> tuple[Callable[..., Tensor], torch.optim.Optimizer, Iterator[Any]]:
                trained = deepcopy(model).to(self.setup.device)
                optimizer = torch.optim.Adam(trained.parameters(), LEARNING_RATE, fused=True)
                forward = trained if name == role else compiled(trained, self.setup, dynamic=None)
                return forward, optimizer, self._batches(build, _move_each)

            def run() -> Tensor:
                forward, optimizer, batches = start()
                batch = next(batches)
                for tensor, axis in () if name == role else varying(batch):
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)
                with self.runtime.autocast():
                    loss = self._batch_loss(forward, batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                return loss.detach()

            return self._contender(name, role, model, build, run)

        # Where sizes vary, no compiling or search for an algorithm may be left for the timed calls.
        searches = self.setup.device.type != "cpu"
        eager = replace(contender(role), warm_ups=1 + BATCHES * searches)
        return [eager, replace(contender(role + COMPILED), outputs=None, warm_ups=1 + BATCHES)]

    def _batch_loss(self, model: Callable[..., Tensor], batch: Any) -> Tensor:
        return self.loss(model(batch), batch)

    def _batches(self, build: Callable[[np.ndarray], Any], move: Callable[[Any, torch.device], Any]) -> Iterator[Any]:
        if self.setup.device.type == "cpu":
            return map(build, cycle(self.jobs))
        return cycle([move(build(job), self.setup.device) for job in self.jobs])

    def _contender(
        self, name: str, role: str, model: nn.Module, build: Callable[[np.ndarray], Any], run: Callable[[], Tensor]
    ) -> Contender:
        def outputs() -> Outputs:
            untrained = deepcopy(model).to(self.setup.device)
            batch = to_device(build(self.jobs[0]), self.setup.device)
            with backend_of(role), without_dropout(untrained), self.runtime.autocast():
                scores = untrained(batch)
                loss = self.loss(scores, batch)
            names, parameters = zip(*untrained.named_parameters(), strict=True)
            gradients = zip(names, torch.autograd.grad(loss, parameters), strict=True)
            return {"scores": scores.detach(), **{f"d_{name}": gradient.to_dense() for name, gradient in gradients}}

        sparse = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding) and part.sparse}
        dense_bytes = sum(parameter.nbytes for parameter in model.parameters() if id(parameter) not in sparse)
        return Contender(name, role, run, outputs, dense_bytes)
