"""Train the DIN family on Complete Journey, and compare the models' AUC on the test period.

    python bench/ladder.py --out bench/results/ladder.json
    python bench/ladder.py --try "dinmp" --try "dinmp windows=nested learning_rate=0.01"

`--try` is for choosing settings, so it reports the validation period and never reads the test period.
"""

import ast
import contextlib
import io
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

from fastrec.benchmarks.journey import read_journey
from fastrec.data.events import EventLog
from fastrec.files import atomic_file, require_writable
from fastrec.models.din import DinOptions
from fastrec.training import Runtime, Settings, train
from fastrec.training.din import DEFAULT_SETTINGS, DinTask, Recommender

RUNGS = {
    "DIN on the last 50": "din",
    "DIN on key-vectors": "din last=0",
    "EDIN": "edin",
    "DINMP paper": "dinmp preset=paper",
    "DINMP": "dinmp",
}


class Job(NamedTuple):
    name: str
    options: DinOptions
    settings: Settings
    period: str
    store: Path
    device: str
    dtype: str
    threads: int


def read_log(data: Path | None) -> EventLog:
    """A prepared folder, or Complete Journey's two Parquet files, by default those of its package."""
    return read_journey(data) if data is None or (data / "transactions.parquet").exists() else EventLog.open(data)


def parse(recipe: str) -> tuple[DinOptions, Settings]:
    """A model's name, then `name=value` for any of its options or of the trainer's settings."""
    model, *assignments = recipe.split()
    values: dict[str, Any] = dict(assignment.split("=", 1) for assignment in assignments)
    for name, text in values.items():
        with contextlib.suppress(ValueError, SyntaxError):
            values[name] = ast.literal_eval(text)
    changes = {field.name: values.pop(field.name) for field in fields(Settings) if field.name in values}
    return DinOptions.of(model, **values), replace(DEFAULT_SETTINGS, **changes)


def run_job(job: Job) -> dict[str, Any]:
    torch.set_num_threads(job.threads)
    started, runtime, log = time.monotonic(), Runtime.start(job.device, job.dtype), EventLog.open(job.store)
    task = DinTask(log, job.options, runtime=runtime)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        run = train(task, Path(folder) / "run", job.settings, runtime)
        rows = task.periods.rows(log, job.period)
        metrics, history = Recommender.open(run, log, runtime).evaluate(rows, rows), run.history
    return {
        "name": job.name,
        **metrics,
        "seconds": time.monotonic() - started,
        "device": torch.cuda.get_device_name(runtime.device) if runtime.device.type == "cuda" else "CPU",
        "options": asdict(task.options),
        "settings": asdict(job.settings),
        "history": history,
    }


def describe_metrics(metrics: dict[str, Any]) -> str:
    return "auc {auc:.4f}  user {user_auc:.4f}  loss {log_loss:.4f}".format(**metrics)


def describe(result: dict[str, Any]) -> str:
    curve = " ".join(f"{record['auc']:.4f}" for record in result["history"] if "auc" in record)
    return (
        f"{describe_metrics(result)}  "
        f"{result['seconds']:4.0f} s  seed {result['settings']['seed']}  {result['name']}  (validations: {curve})"
    )


def summarise(results: list[dict[str, Any]], names: list[str]) -> list[dict[str, Any]]:
    summary = []
    for name in names:
        if runs := [result for result in results if result["name"] == name]:
            means = {key: statistics.mean(run[key] for run in runs) for key in ("auc", "user_auc", "log_loss")}
            aucs = [run["auc"] for run in runs]
            summary.append({"name": name, "seeds": len(runs), **means, "lowest": min(aucs), "highest": max(aucs)})
    return summary


def main(
    data: Annotated[Path | None, typer.Option(help="A prepared log, or a folder of Complete Journey.")] = None,
    out: Annotated[Path | None, typer.Option(help="The JSON file to write, again after every training.")] = None,
    recipes: Annotated[list[str] | None, typer.Option("--try", help="A model and name=value pairs.")] = None,
    common: Annotated[str, typer.Option("--with", help="name=value pairs for every training.")] = "",
    seeds: Annotated[int | None, typer.Option(min=1, help="By default 3, or 1 with --try.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Trainings at once.")] = 1,
    device: str = "auto",
    dtype: str = "fp32",
) -> None:
    named, period = ({recipe: recipe for recipe in recipes}, "validation") if recipes else (RUNGS, "test")
    parsed = {name: parse(f"{recipe} ".replace(" ", f" {common} ", 1)) for name, recipe in named.items()}
    if out is not None:
        require_writable(out)
    log = read_log(data)
    print(f"{log.describe()}\nResults on the {period} period", flush=True)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    report: dict[str, Any] = {"log": log.describe(), "period": period, "dtype": dtype, "jobs": jobs}
    results = []
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(jobs) as pool:
        store, threads = Path(folder) / "log", max(cores // jobs, 1)
        log.save(store)
        work = [
            Job(name, options, replace(settings, seed=settings.seed + seed), period, store, device, dtype, threads)
            for seed in range(seeds or (1 if recipes else 3))
            for name, (options, settings) in parsed.items()
        ]
        for result in pool.imap_unordered(run_job, work):
            print(describe(result), flush=True)
            results.append(result)
            report |= {"torch": torch.__version__, "summary": summarise(results, list(named)), "runs": results}
            if out is not None:
                with atomic_file(out) as draft:
                    draft.write_text(json.dumps(report, indent=1) + "\n")
    print()
    for row in report["summary"]:
        print(f"mean {describe_metrics(row)}  over the seeds {row['lowest']:.4f}-{row['highest']:.4f}  {row['name']}")


if __name__ == "__main__":
    typer.run(main)
