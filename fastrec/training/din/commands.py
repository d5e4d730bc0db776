"""What `fastrec train din|edin|dinmp`, `evaluate` and `predict` do."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastrec.data.events import Columns, EventLog, read_samples, synthetic_log
from fastrec.files import PathLike
from fastrec.models.din import DinOptions
from fastrec.progress import counted, say
from fastrec.training.din.output import SCORE, check_name, write_scores
from fastrec.training.din.periods import Periods, check_period
from fastrec.training.din.recommender import Recommender
from fastrec.training.din.task import SOURCE_FILE, DinTask
from fastrec.training.run import Run, reading_json
from fastrec.training.runtime import Runtime
from fastrec.training.schedule import Settings
from fastrec.training.trainer import check_destination, train

DEFAULT_SETTINGS = Settings(epochs=1, batch_size=512, learning_rate=4e-3, decay=0.5)


def train_din(
    data: Any,
    out: PathLike,
    options: DinOptions,
    settings: Settings = DEFAULT_SETTINGS,
    columns: Columns | None = None,
    *,
    validation_samples: int | None = None,
    runtime: Runtime | None = None,
    resume: bool = False,
) -> Run:
    """Train the model that `options` names. `data` is an `EventLog`, or what `columns` reads; None is synthetic."""
    check_destination(out, options.model, resume)
    columns = columns or Columns()
    if data is None and columns != Columns():
        raise ValueError("the options for a log's columns need --data")
    log = _read(data, columns)
    columns = columns.over(Columns(**log.column_names))  # type: ignore[arg-type]
    items = str(Path(columns.items).absolute()) if isinstance(columns.items, str | Path) else None
    described = asdict(replace(columns, items=items, features=list(log.features)))
    source = {"synthetic": data is None, "labelled": log.labelled, "columns": described}
    task = DinTask(log, options, source, validation_samples, runtime)
    say(f"{counted(task.samples, 'training sample')}; {task.periods.describe()}")
    return train(task, out, settings, runtime, resume)


def evaluate(
    run: Run, data: Any = None, *, runtime: Runtime | None = None, columns: Columns | None = None, period: str = "test"
) -> dict[str, float]:
    """Metrics on one period of the log. The periods start where they did in training, whatever the log holds now."""
    check_period(period)
    log, periods = _read_as_trained(run, data, columns)[0], run.stored("periods", Periods)
    rows = periods.rows(log, period)
    if not len(rows):
        raise ValueError(
            f"the log has no rows in the run's {period} period ({periods.describe()}): --period all takes every row"
        )
    return Recommender.open(run, log, runtime).evaluate(rows, rows)


def predict(
    run: Run,
    out: Path,
    data: Any = None,
    *,
    runtime: Runtime | None = None,
    columns: Columns | None = None,
    samples: Any = None,
) -> None:
    """Write the rows of `samples`, in order, each with its click probability given the histories in `data`."""
    check_name(Path(out))
    if samples is None and data is not None:
        raise ValueError("give --samples, a file with the user, item and time of each row to score")
    log, columns = _read_as_trained(run, data, columns)
    recommender = Recommender.open(run, log, runtime)
    if samples is None:
        samples = _test_rows(log, run.stored("periods", Periods))
    # A row that was skipped would leave the output out of step with the samples.
    columns = replace(columns, skip_malformed=False)
    table, rows, ids = read_samples(samples, log, columns, recommender.builder.tables.features)
    if SCORE in table.column_names:
        raise ValueError(f"the samples already have a column named {SCORE!r}: rename it")
    scores = recommender.score_codes(rows.user, ids["item"], rows.time, ids["category"], rows.features + 1)
    new_items = recommender.builder.tables.items.encode(ids["item"]) < 0
    say(
        f"Scored {counted(len(rows), 'sample')}: {np.count_nonzero(rows.user < 0):,} of users not in the log, "
        f"{np.count_nonzero(new_items):,} of items new to the model"
    )
    if recommender.runtime.rank == 0:
        write_scores(Path(out), table, scores)


def _read_as_trained(run: Run, data: Any, given: Columns | None) -> tuple[EventLog, Columns]:
    """Read a log with the columns that the run was trained with, changed by those given now."""
    with reading_json(run.path / SOURCE_FILE) as source:
        synthetic, labelled = source.get("synthetic"), source.get("labelled")
        trained_with = Columns(**source.get("columns", {}))
    if data is None and not synthetic:
        raise ValueError("give --data, the event log that holds the histories")
    columns = (given or Columns()).over(trained_with)
    log = _read(data, columns)
    if labelled and not log.labelled and not isinstance(data, EventLog):
        raise ValueError("the run was trained on labelled rows: give --label, or the negatives would count as events")
    return log, columns


def _read(data: Any, columns: Columns) -> EventLog:
    if data is None:
        say("No --data given: using a synthetic log")
        data = synthetic_log()
    log = data if isinstance(data, EventLog) else columns.read(data)
    say(log.describe())
    return log


def _test_rows(log: EventLog, periods: Periods) -> pa.Table:
    rows = log.samples.take(periods.rows(log, "test"))
    time = pa.array(rows.time, pa.timestamp("us"))
    return pa.table({"user": log.users.ids.take(rows.user), "item": log.items.ids.take(rows.item), "time": time})
