"""`EventLog.aggregate` beside Polars and DuckDB."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

from fastrec.benchmarks.baselines.aggregate import with_duckdb, with_polars
from fastrec.benchmarks.case import Case, Contender, Outputs, Setup, Workload
from fastrec.benchmarks.results import FASTREC, STANDARD, Target
from fastrec.data.events import synthetic_log

COLUMNS = ("sample", "item", "count", "last_time", "category")
LIBRARIES: dict[str, Callable[..., Callable[[], Any]]] = {
    "DuckDB": with_duckdb,
    "Polars": partial(with_polars, engine="in-memory"),
    "Polars streaming": partial(with_polars, engine="streaming"),
}
NOTE = "Every contender starts from a loaded log: fastrec's holds its index, and the others' are sorted by user."
_log = lru_cache(maxsize=1)(synthetic_log)


def _in_order(table: Any) -> Outputs:
    columns = {name: torch.from_numpy(np.asarray(table[name]).astype(np.int64)) for name in COLUMNS}
    order = (columns["sample"] << 32 | columns["item"]).argsort()
    return {name: column[order] for name, column in columns.items()}


def aggregate(setup: Setup, *, batch: int, users: int, items: int, history: int) -> Workload:
    log = _log(users, items, 300, history, seed=setup.seed)
    chosen = log.samples.take(np.random.default_rng(setup.seed).integers(len(log), size=batch))
    events = {"user": log.samples.user, "item": log.item, "time": log.time, "category": log.category}
    samples = {"sample": np.arange(batch, dtype=np.int32), "user": chosen.user, "until": chosen.time}
    run = partial(log.aggregate, chosen.user, chosen.time)

    def outputs() -> Outputs:
        keys = run()
        columns = {name: getattr(keys, name) for name in COLUMNS[1:]}
        return _in_order({"sample": samples["sample"].repeat(keys.lengths), **columns})

    def library(name: str) -> Contender:
        load = cache(lambda: LIBRARIES[name](events, samples, torch.get_num_threads()))
        return Contender(name, STANDARD, lambda: load()(), lambda: _in_order(load()()), traced=False)

    return Workload([Contender(FASTREC, FASTREC, run, outputs), *map(library, LIBRARIES)], batch, "samples", note=NOTE)


def cases(gpu: bool) -> list[Case]:
    return [
        Case(
            f"aggregate-{batch}",
            f"aggregate, {size} batch, against Polars and DuckDB",
            aggregate,
            {"batch": batch, "users": 10_000, "items": 200_000, "history": 500},
            {"batch": 30, "users": 20, "items": 400, "history": 20},
            (Target("speed", speed),),
            default=size == "small",
        )
        for batch, size, speed in ((1024, "small", 15), (16_384, "large", 8))
        if not gpu
    ]
