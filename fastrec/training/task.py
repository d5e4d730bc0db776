"""What the trainer needs to know of a model and its data."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from fastrec.training.runtime import Runtime


class Task(Protocol):
    name: str
    config: dict[str, Any]  # JSON: whatever rebuilds the model, and a fingerprint of the training data
    samples: int  # in one epoch
    monitor: str | None  # keep the weights with the highest value of this metric; None keeps the latest

    def build_model(self) -> nn.Module: ...

    def write_assets(self, folder: Path) -> None:
        """Store what was fitted on the data, such as vocabularies."""

    def batch(self, samples: np.ndarray, seed: int) -> Any:
        """Collate these samples as CPU tensors, or as `Parts`. Draws depend only on `seed` and a sample's number."""

    def loss(self, model: Any, batch: Any) -> Tensor:
        """The mean over the batch."""

    def validate(self, model: Any, runtime: Runtime) -> dict[str, float]:
        """Called on every rank, in evaluation mode. Empty if there is nothing to validate on."""
