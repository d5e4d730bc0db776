"""Starts a run in a new folder, or continues one with the same data and options."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastrec.files import PathLike, remove_abandoned_drafts, require_vacant
from fastrec.training.loop import Loop
from fastrec.training.run import Run, flatten
from fastrec.training.runtime import Runtime
from fastrec.training.schedule import Schedule, Settings
from fastrec.training.step import Stepper
from fastrec.training.task import Task


def check_destination(out: PathLike, model: str, resume: bool) -> None:
    """Refuse to overwrite. Call it before reading the data, too, so that the refusal is quick."""
    if not Run.exists(out):
        require_vacant(out, "it is not a run, so choose another --out")
    elif not resume:
        raise FileExistsError(f"{out} already holds a run: continue it with --resume, or choose another --out")
    elif (stored := Run.open(out).model) != model:
        raise ValueError(f"cannot resume {out} as {model}: it holds a {stored} model")


def train(task: Task, out: PathLike, settings: Settings, runtime: Runtime | None = None, resume: bool = False) -> Run:
    """Train into the run folder `out`. With `resume`, continue the run that is there, if there is one."""
    runtime = runtime or Runtime()
    if task.samples == 0:
        raise ValueError("the data holds no training samples")
    check_destination(out, task.name, resume)
    torch.manual_seed(settings.seed)
    stepper = Stepper(task.build_model(), task.loss, settings.learning_rate, runtime)
    schedule = Schedule(settings, task.samples, runtime)
    training = {
        "samples": task.samples,
        "total_batch_size": schedule.total_batch_size,
        "learning_rate": settings.learning_rate,
        "decay": settings.decay,
        "seed": settings.seed,
    }
    with _opened_run(task, out, training, runtime) as run:
        _check_unchanged(run, {**task.config, **training})
        Loop(task, run, schedule, stepper).finish()
    return run


@contextmanager
def _opened_run(task: Task, out: PathLike, training: dict[str, Any], runtime: Runtime) -> Iterator[Run]:
    """A new run that fails before it saves anything is taken back, so that the corrected command finds `out` free."""
    found = runtime.gather(Run.exists(out))  # also holds the first rank back until all have looked
    created = []
    if runtime.rank == 0 and not found[0]:
        created = sorted(Run.create(out, task.name, task.config, training, task.write_assets).path.iterdir())
    elif runtime.rank == 0:
        remove_abandoned_drafts(Path(out))
    runtime.barrier()
    if not all(runtime.gather(Run.exists(out))):
        raise FileNotFoundError(f"{out} is not visible to every rank: put it on a shared file system")
    try:
        yield Run.open(out)
    except BaseException:
        if created and sorted(Path(out).iterdir()) == created:
            shutil.rmtree(Path(out).resolve())
        raise


def _check_unchanged(run: Run, options: dict[str, Any]) -> None:
    stored, given = flatten(run.config | run.training), flatten(json.loads(json.dumps(options)))
    changes = [
        f"{key} differs" if key.endswith("checksum") else f"{key} was {stored[key]}, and is now {given.get(key)}"
        for key in stored
        if stored[key] != given.get(key)
    ]
    if changes:
        raise ValueError(f"cannot resume {run.path} with other data or options: {'; '.join(changes)}")
