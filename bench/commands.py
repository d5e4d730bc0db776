"""Time every command end to end, on small and on large generated input, and each layer's first call.

    python bench/commands.py --out bench/results/commands.json
    python bench/commands.py --part naml --scale 0.1

It takes about six minutes on two cores, and 2 GB of disk.
"""

import json
import shutil
import statistics
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do

from bench.probes import LAYERS
from bench.processes import Finished, run_module
from fastrec.files import atomic_file, require_writable
from fastrec.progress import counted

Row = dict[str, Any]

ARTICLES, IMPRESSIONS, EVENTS = 160_000, 2_000_000, 5_000_000  # the first two are MIND-large's
SMALL = 0.02  # of the large input
STEPS = {"naml": 40, "dinmp": 100}
STEP_SHARE = 80  # per cent


class Part(StrEnum):
    start = "start"
    naml = "naml"
    dinmp = "dinmp"


def row(what: str, given: str, value: float, peak: float | None = None, under: float | None = None) -> Row:
    target = {"target": under and f"under {under:g} s", "met": under and value < under}
    return {"what": what, "input": given, "value": round(value, 2), "unit": "s", "peak_gigabytes": peak, **target}


def run_warm(*arguments: object, run: Path | None = None) -> Finished:
    """Run on the CPU, and once more if kernels were compiled. `run` is the folder that the command writes."""
    done = run_module(*arguments, CUDA_VISIBLE_DEVICES="")
    if "compiling" not in done.err:
        return done
    if run:
        shutil.rmtree(run)
    return run_module(*arguments, CUDA_VISIBLE_DEVICES="")


def command(what: str, given: str, *arguments: object) -> Row:
    done = run_warm("fastrec", *arguments)
    return row(what, given, done.seconds, done.peak_gigabytes)


def reported(done: Finished) -> dict[str, Any]:
    return json.loads(done.out.splitlines()[-1])


def time_start(folder: Path) -> Iterator[Row]:
    helps = [run_module("fastrec", "--help").seconds for _ in range(5)]
    yield row("`fastrec --help`", "", statistics.median(helps), under=0.5)
    imports = []
    for layer in LAYERS:
        first, later = (run_module("bench.probes", layer, NUMBA_CACHE_DIR=str(folder / layer)) for _ in range(2))
        if "compiling" not in first.err or "compiling" in later.err:
            raise SystemExit(f"{layer} must say that it compiles, in its first process only")
        yield row(f"`{layer}`, forward and backward", "first call ever", reported(first)["call"], under=20)
        yield row(f"`{layer}`, forward and backward", "first in a later process", reported(later)["call"], under=2)
        imports.append(reported(later)["import"])
    yield row("`import fastrec.nn`", "after torch", statistics.median(imports), under=0.5)


def time_training(model: str, given: str, data: Path, run: Path) -> Iterator[Row]:
    options = "--data", data, "--out", run, "--epochs", 100, "--max-steps", STEPS[model]
    done = run_warm("bench.probes", "train", model, *options, run=run)
    yield row(f"`train {model}`, up to its first step", given, reported(done)["start"], done.peak_gigabytes)
    share = round(100 * reported(done)["share"], 1)
    judged = {"unit": "%", "target": f"at least {STEP_SHARE}%", "met": share >= STEP_SHARE}
    yield row(f"`train {model}`, the step's share after that", given, share) | judged


def time_naml(folder: Path, scale: float) -> Iterator[Row]:
    articles, impressions = round(ARTICLES * scale), round(IMPRESSIONS * scale)
    given, data, run = f"{articles:,} articles, {impressions:,} impressions", folder / "mind", folder / "run"
    run_module("bench.generated", "mind", data, articles, impressions)
    yield from time_training("naml", given, data, run)
    yield command("`evaluate`, NAML", given, "evaluate", run, "--data", data)
    files = "--out", folder / "prediction.txt", "--overwrite"
    yield command("`predict`, NAML", given, "predict", run, "--data", data, *files)


def time_dinmp(folder: Path, scale: float) -> Iterator[Row]:
    events, log, prepared, run = round(EVENTS * scale), folder / "log.csv", folder / "prepared", folder / "run"
    given, scored = f"{events:,} events", f"{events:,} events, {events // 10:,} samples"
    run_module("bench.generated", "log", folder, events)
    yield command("`prepare`, from CSV", given, "prepare", log, "--category", "category", "--out", prepared)
    yield from time_training("dinmp", given, prepared, run)
    yield command("`evaluate`, DINMP", scored, "evaluate", run, "--data", prepared)
    files = "--samples", folder / "samples.csv", "--out", folder / "scores.csv", "--overwrite"
    yield command("`predict`, DINMP", scored, "predict", run, "--data", prepared, *files)
    yield command("`profile --html`", given, "profile", prepared, "--html", folder / "profile.html")


def time_part(part: Part, folder: Path, scale: float) -> Iterator[Row]:
    if part == Part.start:
        yield from time_start(folder)
        return
    time_model = time_naml if part == Part.naml else time_dinmp
    yield from time_model(folder / "small", SMALL)
    yield from time_model(folder / "large", scale)


def main(
    part: Annotated[list[Part] | None, typer.Option(help="The default is all of them.")] = None,
    scale: Annotated[float, typer.Option(min=SMALL, help="Multiplies the size of the large input.")] = 1.0,
    out: Annotated[Path | None, typer.Option(help="Write the figures as JSON.")] = None,
) -> None:
    if out:
        require_writable(out)
    rows = []
    for each in part or Part:
        with TemporaryDirectory() as scratch:
            for found in time_part(each, Path(scratch), scale):
                verdict = "MISSED" if found["met"] is False else ""
                print("{what:<48}{input:<44}{value:8.2f} {unit}".format(**found), verdict, flush=True)
                rows.append(found)
    if out:
        with atomic_file(out) as draft:
            draft.write_text(json.dumps({"machine": describe_machine(), "rows": rows}, indent=1) + "\n")


def describe_machine() -> str:
    from fastrec.benchmarks import machine, options  # only now: torch would count towards the commands' memory

    facts = machine.describe(options.make_setup("cpu", "fp32"), allocator_tuned=False)
    threads = counted(facts["threads"], "thread")
    return (
        f"{facts['hardware']}, {facts['instructions']}, {threads}, torch {facts['versions']['torch']}, {facts['date']}."
    )


if __name__ == "__main__":
    typer.run(main)
