"""Time `fastrec prepare` and `EventLog.open` on generated Parquet logs shaped like Taobao's UserBehavior.

    python bench/big_log.py --out bench/results/big_log.json
    python bench/big_log.py --events 10000000 --folder /data/scratch

100M events need about 4 GB of disk. Generated files that --folder already holds are used again.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "kernels")]  # a plain checkout will do

from bench.processes import run_module
from fastrec import EventLog
from fastrec.files import atomic_file

EVENTS_A_USER, EVENTS_AN_ITEM, CATEGORIES = 100, 24, 9439
START, PERIOD = 1_511_539_200, 9 * 86_400  # seconds
ROW_GROUP = 1_000_000
WARM_UP = 10_000  # events, prepared first so that no timing holds a compilation


def generate(path: Path, events: int, text_ids: bool) -> None:
    """Write rows in no order, which is the hardest case for both encoding and sorting."""
    rng = np.random.default_rng(0)
    ids = pa.string() if text_ids else pa.int64()
    schema = pa.schema({"user": ids, "item": ids, "category": ids, "time": pa.int64()})
    with atomic_file(path) as draft, pq.ParquetWriter(draft, schema) as writer:
        for start in range(0, events, ROW_GROUP):
            rows = min(ROW_GROUP, events - start)
            user = (rng.random(rows) ** 1.5 * events / EVENTS_A_USER).astype(np.int64)
            item = (rng.random(rows) ** 3 * events / EVENTS_AN_ITEM).astype(np.int64) * 7919 % 100_000_007
            columns = [user, item, item % CATEGORIES, START + rng.integers(0, PERIOD, rows)]
            writer.write_table(pa.table(columns, schema.names).cast(schema))


def measure(folder: Path, events: int, text_ids: bool) -> dict[str, float]:
    source = folder / f"events-{events}{'-text' * text_ids}.parquet"
    if not source.exists():
        generate(source, events, text_ids)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        store = Path(scratch) / "store"
        prepared = run_module("fastrec", "prepare", source, "--category", "category", "--out", store)
        started = time.perf_counter()
        log = EventLog.open(store)
        open_seconds = time.perf_counter() - started
        if len(log) != events:
            raise SystemExit(f"the store holds {len(log):,} of {events:,} events")
        return {
            "events": events,
            "users": len(log.users),
            "items": len(log.items),
            "prepare_seconds": round(prepared.seconds, 2),
            "peak_gigabytes": prepared.peak_gigabytes,
            "bytes_an_event": round(sum(file.stat().st_size for file in store.rglob("*")) / events, 2),
            "open_seconds": round(open_seconds, 3),
        }


def main(
    events: Annotated[list[int] | None, typer.Option(min=WARM_UP, help="The default is 10M and 100M.")] = None,
    folder: Annotated[Path | None, typer.Option(help="Keep the generated files here.")] = None,
    text_ids: Annotated[bool, typer.Option("--text-ids", help="Store the ids as text, not as integers.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write the figures as JSON.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), WARM_UP, text_ids)
        results = [measure(folder or Path(scratch), size, text_ids) for size in events or (10**7, 10**8)]
    report = {"cores": os.cpu_count(), "text_ids": text_ids, "results": results}
    if len(results) > 1:
        report["time_growth"] = round(results[-1]["prepare_seconds"] / results[0]["prepare_seconds"], 1)
    print(json.dumps(report, indent=1))
    if out:
        with atomic_file(out) as draft:
            draft.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
