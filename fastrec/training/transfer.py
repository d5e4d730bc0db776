"""Getting batches to the device without making it wait."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastrec.data.ahead import map_ahead

Batch = TypeVar("Batch")
Job = TypeVar("Job")

ALIGNMENT = 128  # bytes; Triton compiles another variant of a kernel for a misaligned pointer
BATCHES_AHEAD = 3


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to every tensor in nested tuples, named tuples, lists, dicts and dataclasses."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return dataclasses.replace(tree, **map_tensors(function, fields))
    return tree


def to_device(batch: Batch, device: torch.device | str) -> Batch:
    """Move a batch of CPU tensors. To a GPU that is one asynchronous copy, out of pinned memory."""
    device = torch.device(device)
    if device.type != "cuda":
        return map_tensors(lambda tensor: tensor.to(device), batch)
    return through_one_buffer(batch, lambda buffer: buffer.to(device, non_blocking=True), pin_memory=True)


def through_one_buffer(batch: Batch, move: Callable[[Tensor], Tensor], *, pin_memory: bool) -> Batch:
    """Lay the batch's tensors end to end, `move` that buffer, and rebuild the batch as views of the result."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, batch)
    starts = np.cumsum([0] + [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]).tolist()
    staging = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=pin_memory)
    staged_bytes = staging.numpy()  # NumPy copies on this thread; torch would start a second thread pool
    for tensor, start in zip(tensors, starts, strict=False):
        if tensor.numel():
            flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
            staged_bytes[start : start + tensor.nbytes] = flat.view(torch.uint8).numpy()
    moved, remaining_starts = move(staging), iter(starts)

    def view(tensor: Tensor) -> Tensor:
        return moved.narrow(0, next(remaining_starts), tensor.nbytes).view(tensor.dtype).view(tensor.shape)

    return map_tensors(view, batch)


def prefetch(build: Callable[[Job], Batch], jobs: Iterable[Job], device: torch.device | str) -> Iterator[Batch]:
    """Yield `build(job)` on the device, in order. For an accelerator a thread builds a few batches ahead."""
    if torch.device(device).type == "cpu":  # the step already uses every core
        return map(build, jobs)
    return map_ahead(lambda job: to_device(build(job), device), jobs, BATCHES_AHEAD)
