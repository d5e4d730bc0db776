"""The training loop. A `Task` says what is learned; this says when to step, validate and save.

Sample order, negatives and dropout are functions of the seed and the step number. A checkpoint therefore holds no
random state, and a resumed run repeats an uninterrupted one.
"""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fastrec.files import PathLike, remove_abandoned_drafts, require_vacant
from fastrec.progress import progress_bar, say
from fastrec.training.run import Run, distinct_state
from fastrec.training.runtime import Runtime
from fastrec.training.step import Stepper
from fastrec.training.transfer import prefetch

STEPS_PER_REPORT = 25  # reading the loss waits for the GPU, so it is not done in every step
SECONDS_PER_CHECKPOINT = 120
ORDER, SAMPLING, DROPOUT = range(3)  # independent random streams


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


@dataclass(frozen=True)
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


@dataclass
class Progress:
    step: int = 0
    best: float | None = None
    loss_sum: float = 0.0  # since the last validation
    loss_steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Shard(NamedTuple):
    samples: np.ndarray
    seed: int
    weight: float


def check_destination(out: PathLike, resume: bool) -> None:
    """Refuse to overwrite. Call it before reading the data, too, so that the refusal is quick."""
    if not Run.exists(out):
        require_vacant(out, "it is not a run, so choose another --out")
    elif not resume:
        raise FileExistsError(f"{out} already holds a run: continue it with --resume, or choose another --out")


def train(task: Task, out: PathLike, settings: Settings, runtime: Runtime | None = None, resume: bool = False) -> Run:
    """Train into the run folder `out`. With `resume`, continue the run that is there, if there is one."""
    runtime = runtime or Runtime()
    if task.samples == 0:
        raise ValueError("the data holds no training samples")
    check_destination(out, resume)
    torch.manual_seed(settings.seed)
    stepper = Stepper(task.build_model(), task.loss, settings.learning_rate, runtime)
    run = _open_run(task, out, settings, runtime)
    _Loop(task, run, settings, stepper).finish()
    return run


def _open_run(task: Task, out: PathLike, settings: Settings, runtime: Runtime) -> Run:
    training = {
        "samples": task.samples,
        "total_batch_size": settings.batch_size * runtime.ranks,
        "learning_rate": settings.learning_rate,
        "decay": settings.decay,
        "seed": settings.seed,
    }
    found = runtime.gather(Run.exists(out))  # also holds the first rank back until all have looked
    if runtime.rank == 0 and not found[0]:
        Run.create(out, task.name, task.config, training, task.write_assets)
    runtime.barrier()
    if not all(runtime.gather(Run.exists(out))):
        raise FileNotFoundError(f"{out} is not visible to every rank: put it on a shared file system")
    run = Run.open(out)
    stored = _flatten({"model": run.model, **run.config, **run.training})
    given = _flatten(json.loads(json.dumps({"model": task.name, **task.config, **training})))
    changes = [
        f"{key} was {stored[key]}, and is now {given.get(key)}" for key in stored if stored[key] != given.get(key)
    ]
    if changes:
        raise ValueError(f"cannot resume {out} with other data or options: {'; '.join(changes)}")
    if runtime.rank == 0:
        remove_abandoned_drafts(run.path)
    return run


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0] >> np.uint64(1))


class _Loop:
    def __init__(self, task: Task, run: Run, settings: Settings, stepper: Stepper) -> None:
        self.task, self.run, self.settings, self.stepper, self.runtime = task, run, settings, stepper, stepper.runtime
        self.total_batch_size = settings.batch_size * self.runtime.ranks
        self.steps_per_epoch = math.ceil(task.samples / self.total_batch_size)
        self.planned_steps = settings.epochs * self.steps_per_epoch
        self.last_step = min(self.planned_steps, settings.max_steps or self.planned_steps)
        self.progress = Progress(**(run.load_checkpoint(self.state()) or {}))
        self.saved_at = time.monotonic()

    def finish(self) -> None:
        progress = self.progress
        if progress.step:
            finished = f"The run is already at step {progress.step:,}: raise --epochs or --max-steps to train on"
            resuming = f"Resuming at step {progress.step:,} of {self.last_step:,}"
            say(resuming if progress.step < self.last_step else finished)
            if self.runtime.rank == 0:  # a kill may have come between the checkpoint and the history
                self.run.save_history(progress.history)
        batches = prefetch(
            lambda shard: (self.task.batch(shard.samples, shard.seed), shard.weight),
            self.shards(progress.step),
            self.runtime.device,
        )
        self.stepper.model.train()
        losses = []
        with progress_bar("Training", self.last_step, progress.step) as update:
            for batch, weight in batches:
                self.seed_dropout()
                self.stepper.optimizer.learning_rate = self.learning_rate()
                losses.append(self.stepper(batch, weight))
                progress.step += 1
                update(advance=1)
                validate = self.due(self.steps_per_epoch, self.settings.validate_every, self.last_step)
                save = validate or self.due(self.settings.checkpoint_every)
                if save or self.due(STEPS_PER_REPORT):
                    update(note=f"loss {self.record_losses(losses):.4f}")
                    losses.clear()
                    improved = self.validate() if validate else False
                    if save or time.monotonic() - self.saved_at > SECONDS_PER_CHECKPOINT:
                        self.save(with_weights=improved or progress.best is None)
        self.runtime.barrier()  # no rank reads the run before the first has written it

    def due(self, *periods: int | None) -> bool:
        return any(period and self.progress.step % period == 0 for period in periods)

    def shards(self, first_step: int) -> Iterator[Shard]:
        """This rank's part of every remaining step's samples."""
        for step in range(first_step, self.last_step):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or step == first_step:
                order = np.arange(self.task.samples, dtype=np.min_scalar_type(self.task.samples))
                np.random.default_rng(derive_seed(self.settings.seed, ORDER, epoch)).shuffle(order)
                seed = derive_seed(self.settings.seed, SAMPLING, epoch)
            samples = order[position * self.total_batch_size :][: self.total_batch_size].astype(np.int64)
            mine = self.runtime.share(len(samples))
            # A rank with no sample must still join the exchange of gradients: it repeats the others', at weight 0.
            shard = samples[mine.start : mine.stop] if mine else samples
            yield Shard(shard, seed, len(mine) * self.runtime.ranks / len(samples))

    def learning_rate(self) -> float:
        """It ignores `max_steps`, so that a run which is stopped and resumed follows the same schedule."""
        remaining, falling = self.planned_steps - self.progress.step, self.settings.decay * self.planned_steps
        return self.settings.learning_rate * (remaining / falling if remaining < falling else 1)

    def seed_dropout(self) -> None:
        seed = derive_seed(self.settings.seed, DROPOUT, self.progress.step, self.runtime.rank)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` visits every kind of device, and is slow
        if self.runtime.device.type == "cuda":
            torch.cuda.default_generators[self.runtime.device.index or 0].manual_seed(seed)

    def record_losses(self, losses: list[Tensor]) -> float:
        total = float(np.mean(self.runtime.gather(torch.stack(losses).float().sum().item())))
        self.require_finite("the loss", total)
        self.progress.loss_sum += total
        self.progress.loss_steps += len(losses)
        return total / len(losses)

    def require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise ValueError(
                f"{name} is {value} by step {self.progress.step}: train into a new folder with a lower --lr. "
                "This run keeps its last checkpoint"
            )

    def validate(self) -> bool:
        """Add a record to the history, and return whether the monitored metric is the best so far."""
        progress, model = self.progress, self.stepper.model
        self.stepper.synchronize_buffers()
        metrics = {"loss": progress.loss_sum / progress.loss_steps, **self.task.validate(model.eval(), self.runtime)}
        model.train()
        epoch = progress.step / self.steps_per_epoch
        say(f"epoch {epoch:.2f}  step {progress.step:,}  {format_metrics(metrics)}")
        progress.history.append({"step": progress.step, "epoch": epoch, **metrics})
        progress.loss_sum, progress.loss_steps = 0.0, 0
        score = metrics.get(self.task.monitor or "", math.nan)
        improved = not math.isnan(score) and (progress.best is None or score > progress.best)
        if improved:
            progress.best = score
        return improved

    def state(self) -> dict[str, Tensor]:
        parts = {"model": distinct_state(self.stepper.model), "adam": self.stepper.optimizer.state_dict()}
        return _flatten(parts)

    def save(self, with_weights: bool) -> None:
        # A finite loss may still have had a gradient that was not, and only the next loss would show it.
        sums = [value.detach().sum() for value in self.stepper.model.parameters()]
        self.require_finite("a weight", torch.stack(sums).sum().item())
        if self.runtime.rank == 0:
            # The checkpoint follows the weights: after a kill between the two, the resumed run writes both again.
            if with_weights:
                self.run.save_weights(self.stepper.model)
            self.run.save_checkpoint(self.state(), asdict(self.progress))
            self.run.save_history(self.progress.history)
        self.saved_at = time.monotonic()


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}" for name, value in metrics.items()
    )
