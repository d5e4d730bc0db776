"""One optimisation step, on one rank or on several."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastrec.training.adam import Adam
from fastrec.training.runtime import Runtime

Loss = Callable[[Any, Any], Tensor]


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
        with self.runtime.autocast():
            loss = self._loss(self._replica, batch)
        if weight != 1.0:
            loss = loss * weight
        loss.backward()
        if self.runtime.ranks > 1:
            for table in self._tables:
                table.grad = _average_sparse_gradient(table, self.runtime.ranks)
        self.optimizer.step()
        return loss.detach()

    def synchronize_buffers(self) -> None:
        """Give every rank the first rank's running statistics, which are the ones that get saved."""
        if self.runtime.ranks > 1:
            for buffer in self.model.buffers():
                dist.broadcast(buffer, src=0)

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
