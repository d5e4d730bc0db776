"""From a log to its profile."""

import math
import os
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from fastrec.benchmarks import machine
from fastrec.data.events import Columns, EventLog, synthetic_log
from fastrec.files import PathLike
from fastrec.models.din import DinOptions
from fastrec.profiling import histories
from fastrec.profiling.contenders import make_contenders
from fastrec.profiling.destinations import check_destinations
from fastrec.profiling.meter import Meter
from fastrec.profiling.partitions import partitions
from fastrec.profiling.report import Profile
from fastrec.profiling.room import free_bytes
from fastrec.profiling.sampling import Drawn
from fastrec.profiling.trouble import trouble
from fastrec.training import Runtime

BATCH_SIZES = {"cpu": 64, "cuda": 2048}  # small, because the padded baseline takes most of the time
MOST_BATCH_SIZE, MOST_SECONDS = 2**16, 600


def profile(
    data: Any = None,
    *,
    measure: bool = True,
    device: str = "auto",
    dtype: str = "fp32",
    batch_size: int | None = None,
    seconds: float = 0.5,
    memory_gb: float | None = None,
    trace: PathLike | None = None,
    seed: int = 0,
    tune_process: bool = False,
    **columns: Any,
) -> Profile:
    """Profile an `EventLog`, or whatever `EventLog.read` reads with the keywords `columns`. None is a synthetic log.

    With `measure`, three models train for about `seconds` at each of several lengths. One that would need over
    `memory_gb` (by default half of what is free) is not run. `tune_process` makes malloc keep freed memory from then
    on, as the command does; without it, page faults slow the padded baseline most.
    """
    _check_settings(batch_size, seconds, memory_gb, seed)
    if trace is not None and not measure:
        raise ValueError("a trace records the measurements: leave out either --trace or --no-measure")
    check_destinations(trace=trace)
    runtime, how = Runtime.alone(device, dtype), Columns(**columns)
    log, rng = _read(data, how), np.random.default_rng(seed)

    drawn = Drawn.of(log, rng)
    at_sample_time, by_item = histories.sample_lengths(log, drawn), histories.keying(log, drawn, by_category=False)
    truncation, layout, costs = histories.truncations(log, drawn, rng), partitions(log, drawn, rng), None
    if measure:
        tuned = tune_process and machine.prepare_process()
        edges, groups = layout.suggested_windows.edges, layout.suggested_groups
        dinmp = DinOptions.of("dinmp", time_edges=edges, category_groups=groups)
        with torch.enable_grad(), torch.cuda.device(runtime.device if runtime.device.type == "cuda" else -1):
            contenders = make_contenders(log, drawn, dinmp, runtime, seed)
            limit = free_bytes(runtime.device) // 2 if memory_gb is None else int(memory_gb * 1e9)
            size = batch_size or BATCH_SIZES.get(runtime.device.type, BATCH_SIZES["cpu"])
            costs = Meter(contenders, drawn, size, seconds, limit, rng).measure(at_sample_time.longest, tuned, trace)

    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    return Profile(
        source=path or ("A synthetic log" if data is None else "The log"),
        synthetic=data is None,
        description=log.describe(),
        data_options=[] if data is None else _data_options(path, how, log),
        events=len(log),
        users=len(log.users),
        rows=len(log.samples),
        rows_drawn=len(drawn.rows),
        per_user=histories.user_lengths(log),
        at_sample_time=at_sample_time,
        truncation=truncation,
        repeat_rate=1 - by_item.pairs / len(log),
        by_item=by_item,
        by_category=histories.keying(log, drawn, by_category=True) if layout.groups else None,
        partitions=layout,
        trouble=trouble(log, drawn),
        costs=costs,
    )


def _check_settings(batch_size: int | None, seconds: float, memory_gb: float | None, seed: int) -> None:
    if batch_size is not None and not 1 <= batch_size <= MOST_BATCH_SIZE:
        raise ValueError(f"the batch size must be from 1 to {MOST_BATCH_SIZE:,}, not {batch_size}")
    if not 0 <= seconds <= MOST_SECONDS:
        raise ValueError(f"seconds must be from 0 to {MOST_SECONDS}, not {seconds}")
    if memory_gb is not None and not 0 < memory_gb * 1e9 < math.inf:
        raise ValueError(f"the memory limit must be a positive number of gigabytes, not {memory_gb}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"the seed must be from 0 to 2**63 - 1, not {seed}")


def _read(data: Any, columns: Columns) -> EventLog:
    if (data is None or isinstance(data, EventLog)) and columns != Columns():
        raise ValueError("the options for a log's columns need a file or a frame to read")
    log = synthetic_log() if data is None else data if isinstance(data, EventLog) else columns.read(data)
    if not len(log):
        raise ValueError("the log holds no events")
    return log


def _data_options(path: str | None, columns: Columns, log: EventLog) -> list[str]:
    """What lives only in memory has no path, and gets a placeholder."""
    options = ["--data", path or (str(log.origin[0]) if log.origin else "LOG")]
    for field in fields(columns):
        value, flag = getattr(columns, field.name), "--" + field.name.replace("_", "-")
        if field.name == "features":
            options += [word for name in value for word in ("--feature", name)]
        elif field.name == "items" and isinstance(value, str):  # the command line made it absolute
            options += [flag, value.removeprefix(os.path.join(os.getcwd(), ""))]
        elif isinstance(value, tuple):
            options += [flag, ",".join(value)]
        elif isinstance(value, str | os.PathLike):
            options += [flag, os.fspath(value)] * (value != field.default)
        elif value is not field.default:
            options += [flag] if value is True else [flag, "FILE"]
    return options
