"""One optimisation step, on one rank or on several."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastrec.training.adam import Adam
from fastrec.training.runtime import Runtime
from fastrec.training.transfer import to_device

Loss = Callable[[Any, Any], Tensor]


class Parts:
    """A batch that is too large for memory. `build(samples)` makes each part in turn, and their gradients add up."""

    def __init__(self, build: Callable[[np.ndarray], Any], jobs: Sequence[np.ndarray]) -> None:
        self.build, self.jobs = build, jobs


class Stepper:
    """`stepper(batch)` runs forward, backward and Adam, and returns the loss without waiting for the device.

    `loss(model, batch)` gives the batch's mean loss. It must call the model, once, and not its other methods:
    with several ranks it receives the DistributedDataParallel wrapper.
    """

    def __init__(self, model: nn.Module, loss: Loss, learning_rate: float, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.model = model.to(self.runtime.device)
        self.optimizer = Adam(model, learning_rate)
        self._loss = loss
        self._tables = [
            module.weight
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad
        ]
        self._replica = self._replicate() if self.runtime.ranks > 1 else model

    def __call__(self, batch: Any, weight: float = 1.0) -> Tensor:
        """`weight` is this rank's number of samples over the ranks' average."""
        loss = self._backward_in_parts(batch, weight) if isinstance(batch, Parts) else self._backward(batch, weight)
        if self.runtime.ranks > 1:
            for table in self._tables:
                table.grad = _average_sparse_gradient(table, self.runtime.ranks)
        self.optimizer.step()
        return loss

    def synchronize_buffers(self) -> None:
        """Give every rank the first rank's running statistics, which are the ones that get saved."""
        if self.runtime.ranks > 1:
            for buffer in self.model.buffers():
                dist.broadcast(buffer, src=0)

    def _backward(self, batch: Any, weight: float) -> Tensor:
        with self.runtime.autocast():
            loss = self._loss(self._replica, batch)
        if weight != 1.0:
            loss = loss * weight
        loss.backward()
        return loss.detach()

    def _backward_in_parts(self, parts: Parts, weight: float) -> Tensor:
        samples, losses = sum(map(len, parts.jobs)), []
        # Ranks may have different numbers of parts, so they exchange gradients only after their last.
        unsynchronized = getattr(self._replica, "no_sync", nullcontext)
        for number, job in enumerate(parts.jobs, start=1):
            with unsynchronized() if number < len(parts.jobs) else nullcontext():
                batch = to_device(parts.build(job), self.runtime.device)
                losses.append(self._backward(batch, weight * len(job) / samples))
            for table in self._tables:  # or the gradient would grow with every part
                table.grad = None if table.grad is None else table.grad.coalesce()
        return torch.stack(losses).sum()

    def _replicate(self) -> nn.Module:
        # NCCL cannot reduce sparse gradients. The wrapper leaves alone whatever is frozen while it is built.
        for table in self._tables:
            table.requires_grad_(False)
        replica = DistributedDataParallel(self.model)
        for table in self._tables:
            table.requires_grad_(True)
        return replica


def _average_sparse_gradient(table: Tensor, ranks: int) -> Tensor:
    """Exchange the touched rows only, so that the traffic does not grow with the table."""
    if table.grad is None:
        ids, values = table.new_empty(0, dtype=torch.int64), table.new_empty(0, table.shape[1])
    else:
        ids, values = table.grad._indices()[0], table.grad._values()
    counts = torch.cat(_all_gather(torch.tensor([len(ids)]), [1] * ranks)).tolist()
    ids, values = torch.cat(_all_gather(ids, counts)), torch.cat(_all_gather(values, counts))
    gradient = torch.sparse_coo_tensor(ids[None], values.div_(ranks), table.shape, check_invariants=False)
    return gradient.coalesce()  # sums in a fixed order, which keeps the replicas identical


def _all_gather(rows: Tensor, counts: list[int]) -> list[Tensor]:
    padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded)
    return [part[:count] for part, count in zip(parts, counts, strict=True)]
