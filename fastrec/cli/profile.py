"""`fastrec profile`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastrec.cli.columns import Columns, with_columns
from fastrec.cli.options import Device, Dtype


@with_columns
def profile(
    columns: Columns,
    log: Annotated[
        str | None, Argument(metavar="[LOG]", help="A file, glob or prepared folder. Without it the log is synthetic.")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained page with plots.")] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every figure.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a torch.profiler trace of a few steps.")] = None,
    measure: Annotated[bool, Option(help="Time the models, beside the statistics.")] = True,
    device: Device = "auto",
    dtype: Dtype = "fp32",
    batch_size: Annotated[int | None, Option(help="Samples in a step: 64, or 2,048 on a GPU.")] = None,
    seconds: Annotated[float, Option(help="Keep timing the training steps of each length for this long.")] = 0.5,
    memory: Annotated[
        float | None, Option(metavar="GB", help="Run no model that needs more. By default, half of what is free.")
    ] = None,
    seed: Annotated[int, Option(help="Decides which rows are drawn.")] = 0,
) -> None:
    """Show how long a log's histories are, what truncation throws away, and what the whole history would cost."""
    from fastrec import profiling
    from fastrec.profiling.destinations import check_destinations
    from fastrec.progress import say

    check_destinations(html=html, json=json, trace=trace)
    if log is None:
        say("No LOG given: using a synthetic log")
    found = profiling.profile(
        log,
        measure=measure,
        device=device,
        dtype=dtype,
        batch_size=batch_size,
        seconds=seconds,
        memory_gb=memory,
        trace=trace,
        seed=seed,
        tune_process=True,
        **vars(columns),
    )
    if json:
        found.write_json(json)
    if html:
        found.write_html(html)
    if written := [str(path) for path in (html, json, trace) if path]:
        say(f"Wrote {', '.join(written)}")
    print(found)
