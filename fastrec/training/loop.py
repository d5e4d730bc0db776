"""The training loop: when to step, validate and save."""

import math
import time
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastrec.progress import progress_bar, say
from fastrec.training.run import Run, distinct_state, flatten
from fastrec.training.schedule import Schedule
from fastrec.training.step import Stepper
from fastrec.training.task import Task
from fastrec.training.transfer import prefetch

STEPS_PER_REPORT = 25  # reading the loss waits for the GPU, so it is not done in every step
SECONDS_PER_CHECKPOINT = 120


@dataclass
class Progress:
    step: int = 0
    best: float | None = None
    loss_sum: float = 0.0  # since the last validation
    loss_steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Loop:
    """Takes a run from its checkpoint, if it has one, to the schedule's last step."""

    def __init__(self, task: Task, run: Run, schedule: Schedule, stepper: Stepper) -> None:
        self.task, self.run, self.schedule, self.stepper, self.runtime = task, run, schedule, stepper, stepper.runtime
        self.progress = Progress(**(run.load_checkpoint(self.state()) or {}))
        self.saved_at = time.monotonic()

    def finish(self) -> None:
        progress, schedule = self.progress, self.schedule
        if progress.step:
            self.resume()
        batches = prefetch(
            lambda shard: (self.task.batch(shard.samples, shard.seed), shard.weight),
            schedule.shards(progress.step),
            self.runtime.device,
        )
        self.stepper.model.train()
        losses = []
        with progress_bar("Training", schedule.last_step, progress.step) as update:
            for batch, weight in batches:
                self.seed_dropout()
                self.stepper.optimizer.learning_rate = schedule.learning_rate(progress.step)
                losses.append(self.stepper(batch, weight))
                progress.step += 1
                update(advance=1)
                validate = self.due(schedule.steps_per_epoch, schedule.settings.validate_every, schedule.last_step)
                save = validate or self.due(schedule.settings.checkpoint_every)
                if save or self.due(STEPS_PER_REPORT):
                    update(note=f"loss {self.record_losses(losses):.4f}")
                    losses.clear()
                    improved = self.validate() if validate else False
                    if save or time.monotonic() - self.saved_at > SECONDS_PER_CHECKPOINT:
                        self.save(with_weights=improved or progress.best is None)
        self.runtime.barrier()  # no rank reads the run before the first has written it

    def resume(self) -> None:
        step, last_step = self.progress.step, self.schedule.last_step
        if step < last_step:
            say(f"Resuming at step {step:,} of {last_step:,}")
        else:
            say(f"The run is already at step {step:,}: raise --epochs or --max-steps to train on")
        if self.runtime.rank == 0:  # a kill may have come between the checkpoint and the history
            self.run.save_history(self.progress.history)

    def due(self, *periods: int | None) -> bool:
        return any(period and self.progress.step % period == 0 for period in periods)

    def seed_dropout(self) -> None:
        seed = self.schedule.dropout_seed(self.progress.step)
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
                "A checkpoint from before that is kept"
            )

    def validate(self) -> bool:
        """Add a record to the history, and return whether the monitored metric is the best so far."""
        progress, model = self.progress, self.stepper.model
        self.stepper.synchronize_buffers()
        metrics = {"loss": progress.loss_sum / progress.loss_steps, **self.task.validate(model.eval(), self.runtime)}
        model.train()
        epoch = progress.step / self.schedule.steps_per_epoch
        say(f"epoch {epoch:.2f}  step {progress.step:,}  {_format_metrics(metrics)}")
        progress.history.append({"step": progress.step, "epoch": epoch, **metrics})
        progress.loss_sum, progress.loss_steps = 0.0, 0
        score = metrics.get(self.task.monitor or "", math.nan)
        improved = not math.isnan(score) and (progress.best is None or score > progress.best)
        if improved:
            progress.best = score
        return improved

    def state(self) -> dict[str, Tensor]:
        parts = {"model": distinct_state(self.stepper.model), "adam": self.stepper.optimizer.state_dict()}
        return flatten(parts)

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


def _format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}" for name, value in metrics.items()
    )
