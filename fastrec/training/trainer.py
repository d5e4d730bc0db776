"""Starts a run in a new folder, or continues one with the same data and options."""

import json

import torch

from fastrec.files import PathLike, remove_abandoned_drafts, require_vacant
from fastrec.training.loop import Loop
from fastrec.training.run import Run, flatten
from fastrec.training.runtime import Runtime
from fastrec.training.schedule import Schedule, Settings
from fastrec.training.step import Stepper
from fastrec.training.task import Task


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
    Loop(task, run, Schedule(settings, task.samples, runtime), stepper).finish()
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
    stored = flatten({"model": run.model, **run.config, **run.training})
    given = flatten(json.loads(json.dumps({"model": task.name, **task.config, **training})))
    changes = [
        f"{key} was {stored[key]}, and is now {given.get(key)}" for key in stored if stored[key] != given.get(key)
    ]
    if changes:
        raise ValueError(f"cannot resume {out} with other data or options: {'; '.join(changes)}")
    if runtime.rank == 0:
        remove_abandoned_drafts(run.path)
    return run
