"""What each step of a run reads, and at which learning rate.

Sample order, negatives and dropout are functions of the seed and the step number. A checkpoint therefore holds no
random state, and a resumed run repeats an uninterrupted one.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from fastrec.training.runtime import Runtime

ORDER, SAMPLING, DROPOUT = range(3)  # independent random streams


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int = 1
    batch_size: int = 32  # on each rank
    learning_rate: float = 1e-3
    seed: int = 0
    max_steps: int | None = None
    validate_every: int | None = None  # steps; there is always a validation at the end of an epoch and of the run
    checkpoint_every: int | None = None  # steps; there is always a checkpoint at a validation, and every two minutes
    decay: float = 0.0  # the last share of the epochs' steps, over which the learning rate falls linearly to zero

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name not in ("seed", "decay") and value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name.replace('_', ' ')} must be positive, not {value}")
        if not 0 <= self.decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, not {self.decay}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, not {self.seed}")


class Shard(NamedTuple):
    samples: np.ndarray
    seed: int
    weight: float


class Schedule:
    def __init__(self, settings: Settings, samples: int, runtime: Runtime) -> None:
        self.settings, self.samples, self.runtime = settings, samples, runtime
        self.total_batch_size = settings.batch_size * runtime.ranks
        self.steps_per_epoch = -(-samples // self.total_batch_size)
        self.planned_steps = settings.epochs * self.steps_per_epoch
        self.last_step = min(self.planned_steps, settings.max_steps or self.planned_steps)

    def shards(self, first_step: int) -> Iterator[Shard]:
        """This rank's part of every remaining step's samples."""
        for step in range(first_step, self.last_step):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or step == first_step:
                order = np.arange(self.samples, dtype=np.min_scalar_type(self.samples))
                np.random.default_rng(self._seed(ORDER, epoch)).shuffle(order)
                seed = self._seed(SAMPLING, epoch)
            samples = order[position * self.total_batch_size :][: self.total_batch_size].astype(np.int64)
            mine = self.runtime.share(len(samples))
            # A rank with no sample must still join the exchange of gradients: it repeats the others', at weight 0.
            shard = samples[mine.start : mine.stop] if mine else samples
            yield Shard(shard, seed, len(mine) * self.runtime.ranks / len(samples))

    def learning_rate(self, step: int) -> float:
        """It ignores `max_steps`, so that a run which is stopped and resumed follows the same schedule."""
        remaining, falling = self.planned_steps - step, self.settings.decay * self.planned_steps
        return self.settings.learning_rate * (remaining / falling if remaining < falling else 1)

    def dropout_seed(self, step: int) -> int:
        return self._seed(DROPOUT, step, self.runtime.rank)

    def _seed(self, *numbers: int) -> int:
        sequence = np.random.SeedSequence((self.settings.seed, *numbers))
        return int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))
