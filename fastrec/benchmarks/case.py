"""What a benchmark case is made of."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastrec.benchmarks.results import COMPILED, Target

Outputs = Mapping[str, Tensor]  # the names of gradients start with "d_"


@dataclass(frozen=True)
class Setup:
    """Where and in which precision every contender of a case runs."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    mixed: bool = False  # weights and inputs stay in fp32, and autocast computes in `dtype`
    seed: int = 0
    autotune: bool = True  # whether torch.compile uses max-autotune on a GPU

    @property
    def storage(self) -> torch.dtype:
        return torch.float32 if self.mixed else self.dtype

    def autocast(self) -> AbstractContextManager[object]:
        """A disabled `torch.autocast` would still add microseconds to every timed call."""
        enabled = self.mixed and self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype) if enabled else nullcontext()

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.storage)


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work. Contenders of one role are forms of one baseline, and the fastest counts."""

    name: str
    role: str
    run: Callable[[], object]  # the timed call; its first may compile
    outputs: Callable[[], Outputs] | None = None  # what is compared; None where it cannot be
    gradient_bytes: int = 0  # of the dense gradients that a call must produce
    warm_ups: int = 1  # calls of `run` between the comparison and the measurements
    traced: bool = True  # whether it allocates through PyTorch, NumPy or Numba only, so that its memory can be seen

    @property
    def compiled(self) -> bool:
        return self.name.endswith(COMPILED)


@dataclass(frozen=True)
class Workload:
    """A case's inputs, made once and bound into its contenders. Outputs are compared with the first baseline's."""

    contenders: list[Contender]
    items: int  # what a call gets through, counted in `unit`
    unit: str
    operations: float = 0  # useful ones in matrix products: two for a multiply-add, and none on padding
    bytes_moved: float = 0  # what any implementation must read and write
    note: str = ""


@dataclass(frozen=True)
class Case:
    """`build(setup, **shape)` makes the workload. Nothing is allocated until it is called."""

    name: str
    title: str
    build: Callable[..., Workload]
    shape: Mapping[str, Any]
    tiny: Mapping[str, Any]  # changes to the shape that make a rehearsal take no time
    targets: tuple[Target, ...] = ()
    default: bool = False  # whether `fastrec bench` runs it unasked
    compiles: tuple[str, ...] = ()  # the roles that have a compiled form
    graph: str = ""  # cases with the same one give torch.compile the same graphs, and share its cache entries
    autotune: bool = True  # as in `Setup`

    def workload(self, setup: Setup) -> Workload:
        torch.manual_seed(setup.seed)
        if self.autotune:
            return self.build(setup, **self.shape)
        workload = self.build(replace(setup, autotune=False), **self.shape)
        return replace(workload, note=f"{workload.note} Compiled in the default mode, not max-autotune.".strip())

    def reshaped(self, changes: Mapping[str, Any]) -> "Case":
        """The case with those of the sizes that it has. Targets hold for the original shape only."""
        shape = {name: changes.get(name, value) for name, value in self.shape.items()}
        return self if shape == self.shape else replace(self, shape=shape, targets=())
