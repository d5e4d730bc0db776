"""Compiles the trial tiles in parallel, then checks and times each within the layers that use it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import torch
from typer import Argument

from bench.stages import say
from bench.workers import run_jobs
from fastrec.benchmarks import options
from fastrec.benchmarks.case import Case, Setup
from fastrec.benchmarks.cases import select
from fastrec.benchmarks.compare import compare, tolerance
from fastrec.benchmarks.runner import one_line
from fastrec.cli.bench import Precision, Shape
from fastrec_kernels.gpu import launch, settings
from fastrec_kernels.gpu.offline import compile_launch
from fastrec_kernels.gpu.settings import TILES, Tile

Trials = Mapping[str, Sequence[Tile]]
# Between them these reach every entry of the table: a name, the case, and changes to its shape.
LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "pooling": ("pooling-train-real", {}),
    "cnn": ("cnn-train-real", {}),
    "encoder": ("encoder-train-real", {}),
    "word table": ("encoder-train-real", {"dropout": 0.0}),
    "target": ("target-train-real-1000", {}),
    "dice": ("target-train-real-1000", {"activation": "dice"}),
    "partitioned": ("partitioned-train-real", {"partitions": 24}),
}
REPEATS = 3
HEAD_START = 200_000  # cycles that the card waits, so that an event does not time the host


@dataclass(frozen=True)
class Launch:
    """A kernel's launch without its tensors' contents. Calling it compiles the kernel into Triton's cache."""

    arch: str
    module: str
    name: str
    grid: tuple[int, ...]
    arguments: tuple
    constants: tuple[tuple[str, Any], ...]

    def __call__(self) -> None:
        kernel = getattr(import_module(self.module), self.name)
        compile_launch(self.arch, kernel, self.grid, *self.arguments, **dict(self.constants))


class Score(NamedTuple):
    microseconds: float  # of the launches that the entry shapes
    registers: int = 0
    spills: bool = False
    problem: str | None = None


@contextmanager
def using(entry: str, tile: Tile, setup: Setup, take: Callable[..., None]) -> Iterator[None]:
    with (
        patch.dict(TILES, {entry: (tile,) * 3}),
        patch.object(launch, "rehearsal", launch.Rehearsal(launch.card(setup.device), take)),
    ):
        torch.manual_seed(0)  # the same dropout
        yield


def launches(run: Callable[[], Any], entry: str, tile: Tile, setup: Setup) -> list[Launch]:
    found = []

    def take(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        bare = tuple(arg.dtype if isinstance(arg, torch.Tensor) else arg for arg in args)
        arch = launch.card(setup.device).arch
        found.append(Launch(arch, kernel.fn.__module__, kernel.__name__, grid, bare, tuple(constants.items())))

    with using(entry, tile, setup, take):
        run()
    return found


def shaped(case: Case, trials: Trials, setup: Setup) -> tuple[dict[str, set[str]], list[Launch]]:
    """The names of the kernels that each entry shapes in this case, and all launches under every trial."""
    run, names, every = case.workload(setup).contenders[0].run, {}, []
    for entry, tiles in trials.items():
        found = [launches(run, entry, tile, setup) for tile in tiles]
        common = set.intersection(*map(set, found))
        names[entry] = {each.name for group in found for each in group if each not in common}
        every += [each for group in found for each in group]
    return {entry: kernels for entry, kernels in names.items() if kernels}, every


def score(run: Callable[[], Any], expected: Any, entry: str, tile: Tile, names: set[str], setup: Setup) -> Score:
    timed = []

    def take(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if kernel.__name__ in names:
            torch.cuda._sleep(HEAD_START)
            start.record()
        compiled = kernel[grid](*args, **constants)
        if kernel.__name__ in names:
            end.record()
            timed.append((start, end, compiled))

    try:
        with using(entry, tile, setup, take):
            problem = compare(run(), expected, tolerance(setup))[1]
            for _ in range(REPEATS):
                run()
    except Exception as error:  # such as too little shared memory
        return Score(float("inf"), problem=one_line(error))
    torch.cuda.synchronize()
    times = torch.tensor([start.elapsed_time(end) for start, end, _ in timed]).view(1 + REPEATS, -1)
    registers, spills = (max(getattr(each[2], name) for each in timed) for name in ("n_regs", "n_spills"))
    return Score(1e3 * float(times.amin(0).sum()), registers, spills > 0, problem)


def prepare(cases: Mapping[str, Case], trials: Trials, setup: Setup, processes: int) -> dict[str, dict[str, set[str]]]:
    """Compile every trial. Returns `shaped`'s names for each case."""
    found = {label: shaped(case, trials, setup) for label, case in cases.items()}
    jobs = dict.fromkeys(each for _, every in found.values() for each in every)
    say(f"Compiling {len(jobs)} launches.")
    for _ in run_jobs(jobs, processes, seconds=3600):  # a failure shows again when the trial is timed
        pass
    return {label: names for label, (names, _) in found.items()}


def measure(case: Case, trials: Trials, names: dict[str, set[str]], setup: Setup) -> Iterator[tuple[str, Tile, Score]]:
    run: Any = case.workload(setup).contenders[0].run
    torch.manual_seed(0)
    expected = run()
    for entry, kernels in names.items():
        for tile in trials[entry]:
            yield entry, tile, score(run, expected, entry, tile, kernels, setup)


def near(tile: Tile) -> list[Tile]:
    """The tile, and those that differ from it in one setting."""
    sizes = [name for name in ("rows", "columns", "depth", "warps", "waves") if getattr(tile, name)]
    changes = [{name: int(getattr(tile, name) * factor)} for name in sizes for factor in (0.5, 2)]
    changes += [{"stages": tile.stages + step} for step in (-1, 1, 2)]
    return [tile, *(tile._replace(**change) for change in changes if all(change.values()))]


def layer_cases(shape: Sequence[str] = ()) -> dict[str, Case]:
    cases = [select([name], gpu=True)[0].reshaped(changes) for name, changes in LAYERS.values()]
    return dict(zip(LAYERS, options.reshape(cases, shape), strict=True))


def tune(
    entries: Annotated[list[str], Argument(help=f"Some of {', '.join(TILES)}.")],
    dtype: Precision = "bf16",
    shape: Shape = None,
) -> None:
    """Time the tiles near the present one, for these entries of the table. Edit the table, and repeat."""
    if not set(entries) <= set(TILES):
        raise ValueError(f"the entries are {', '.join(TILES)}; got {' '.join(entries)}")
    setup, cases = options.make_setup("cuda", dtype), layer_cases(shape or [])
    trials = {entry: near(settings.tile(entry, setup.randn(0))) for entry in entries}
    for label, names in prepare(cases, trials, setup, min(os.cpu_count() or 1, 16)).items():
        for entry, tile, found in measure(cases[label], trials, names, setup):
            remarks = [f"{found.registers} registers", *["spills"] * found.spills, *filter(None, [found.problem])]
            say(f"{label:<12}{entry:<16}{tuple(tile)!s:<34}{found.microseconds:8.0f} µs  {', '.join(remarks)}")
