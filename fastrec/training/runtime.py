"""Where a job runs: its device, its precision, and its place among the ranks that torchrun started."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastrec.progress import progress_bar
from fastrec.training.transfer import Batch, prefetch

DTYPES = {"fp32": torch.float32, "float32": torch.float32, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Runtime:
    """`Runtime()` is one process on the CPU in fp32; `Runtime.start` reads the user's choices and torchrun's."""

    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    rank: int = 0
    ranks: int = 1

    @classmethod
    def alone(cls, device: str = "auto", dtype: str = "fp32") -> "Runtime":
        """This process by itself, even under torchrun."""
        if dtype.lower() not in DTYPES:
            raise ValueError(f"dtype must be fp32 or bf16, not {dtype!r}")
        return cls(choose_device(device), DTYPES[dtype.lower()])

    @classmethod
    def start(cls, device: str = "auto", dtype: str = "fp32") -> "Runtime":
        alone = cls.alone(device, dtype)
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return alone
        on_gpu = alone.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(alone.device)
        if not dist.is_initialized():
            # DistributedDataParallel imports this, and its default arguments would then keep the group's threads
            # alive until they abort the exiting interpreter.
            import_module("torch.distributed.nn")
            # Sizes and metrics travel as CPU tensors, so that exchanging them does not wait for the GPU.
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        return cls(alone.device, alone.dtype, dist.get_rank(), dist.get_world_size())

    def autocast(self) -> torch.autocast:
        """Parameters stay in fp32; under bf16 the matrix products and activations do not."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def share(self, count: int) -> range:
        """This rank's consecutive part of `count` things. It may be empty."""
        return range(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order, on every rank."""
        if self.ranks == 1:
            return [value]
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def infer(
        self,
        compute: Callable[[Batch], Tensor],
        build: Callable[[np.ndarray], Batch],
        count: int,
        batch_size: int,
        description: str,
    ) -> np.ndarray:
        """Concatenate `compute(build(numbers))` over the numbers below `count`, as fp32, with no gradients.

        Ranks split the numbers, so each is computed once, and every rank gets the whole result in order.
        """
        mine = self.share(count)
        jobs = (np.arange(start, min(start + batch_size, mine.stop)) for start in mine[::batch_size])
        # One growing buffer: a list of small results would pin the heap between the batches' large temporaries.
        results, filled = torch.empty(0, dtype=torch.float32, device=self.device), 0
        with torch.no_grad(), self.autocast(), progress_bar(description, len(mine[::batch_size])) as update:
            for batch in prefetch(build, jobs, self.device):
                found = compute(batch)
                start, filled = filled, filled + len(found)
                if filled >= len(results):
                    results.resize_(2 * filled, *found.shape[1:])
                results[start:filled] = found
                update(advance=1)
        parts = self.gather(results[:filled].cpu().numpy() if mine else None)
        parts = [part for part in parts if part is not None]
        whole = np.concatenate(parts) if parts else np.empty(0, np.float32)
        if not np.isfinite(whole).all():
            raise ValueError(
                "the model's outputs are not finite: train it with a lower --lr, unless its file is damaged"
            )
        return whole


def choose_device(name: str) -> torch.device:
    """`auto` is a GPU where there is one. Under torchrun, `cuda` is the GPU numbered like the local rank."""
    if name.lower() == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name.lower())
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= present:
        raise ValueError(f"device {device.type}:{index} is not available: torch {torch.__version__} sees {present}")
    return torch.device(device.type, index)
