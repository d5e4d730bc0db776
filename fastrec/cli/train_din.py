"""`fastrec train din`, `edin` and `dinmp`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from fastrec.cli import options
from fastrec.cli.columns import Columns, with_columns


def _command(model: str, summary: str) -> Callable[..., None]:
    """The three models share their options, and each refuses or hides those that do not apply to it."""
    plain, unpartitioned = model == "din", model != "dinmp"
    last_default = 50 if plain else 0

    def train(
        context: Context,
        out: options.Out,
        columns: Columns,
        data: Annotated[
            str | None, Option(metavar="LOG", help="A file, glob or prepared folder. Without it the log is synthetic.")
        ] = None,
        epochs: options.Epochs = 1,
        max_steps: options.MaxSteps = None,
        batch_size: options.BatchSize = 512,
        learning_rate: options.LearningRate = 4e-3,
        decay: options.Decay = 0.5,
        seed: options.Seed = 0,
        resume: options.Resume = False,
        validate_every: options.ValidateEvery = None,
        validation_samples: Annotated[
            int | None, Option(help="Samples in a validation. By default 50,000, or fewer if histories are very long.")
        ] = None,
        checkpoint_every: options.CheckpointEvery = None,
        device: options.Device = "auto",
        dtype: options.Dtype = "fp32",
        preset: Annotated[str, Option(help="default, or paper: without what fastrec adds to the model.")] = "default",
        last: Annotated[
            int | None,
            Option(help=f"Read this many raw events; 0 reads all key-vectors.  [default: {last_default}]"),
        ] = None,
        key: Annotated[str | None, Option(help="What a key-vector sums up: item (the default) or category.")] = None,
        item_dim: Annotated[int | None, Option(help="Width of an item's embedding.")] = None,
        category_dim: Annotated[int | None, Option(help="Width of a category's embedding.")] = None,
        feature_dim: Annotated[int | None, Option(help="Width of each --feature's embedding.")] = None,
        hidden: Annotated[str | None, Option(metavar="N,N", help="Hidden layers of the attention.")] = None,
        activation: Annotated[str | None, Option(help="prelu (the default), relu, sigmoid, silu or dice.")] = None,
        head: Annotated[str | None, Option(metavar="N,N", help="Hidden layers of the final MLP.")] = None,
        softmax: Annotated[bool | None, Option(help="Normalise the attention. On by default.")] = None,
        match: Annotated[bool | None, Option(help="A bonus for keys of the candidate's item or category.")] = None,
        mass: Annotated[bool | None, Option(help="Show the final MLP how much attention each pool holds.")] = None,
        form: Annotated[
            str | None, Option(hidden=plain, help="The score reads: count; time and count; or full (the default).")
        ] = None,
        time_edges: Annotated[
            str | None, Option(hidden=unpartitioned, metavar="AGES", help="Default: 1d,2d,4d,7d,14d,30d,90d. Or none.")
        ] = None,
        category_groups: Annotated[
            str | None,
            Option(hidden=unpartitioned, metavar="N|FILE", help="The N most frequent (15), or a JSON file of lists."),
        ] = None,
        windows: Annotated[str | None, Option(hidden=unpartitioned, help="disjoint or nested.")] = None,
        whole: Annotated[bool | None, Option(hidden=unpartitioned, help="Also pool the whole history.")] = None,
        weighted: Annotated[
            bool | None,
            Option(hidden=unpartitioned, help="Scale each pool by its share of the attention. On by default."),
        ] = None,
        combine: Annotated[
            str | None, Option(hidden=unpartitioned, help="concat (the default), or attention among the partitions.")
        ] = None,
    ) -> None:
        from fastrec.models.din import DinOptions
        from fastrec.progress import say
        from fastrec.training import Runtime, Settings
        from fastrec.training.din import train_din

        settings = options.gather(Settings, context)
        model_options = DinOptions.of(
            model,
            preset,
            last=last,
            key=key,
            item_dim=item_dim,
            category_dim=category_dim,
            feature_dim=feature_dim,
            hidden=_widths("--hidden", hidden),
            activation=activation,
            head=_widths("--head", head),
            softmax=softmax,
            match=match,
            mass=mass,
            form=form,
            time_edges=time_edges,
            category_groups=_groups(category_groups),
            windows=windows,
            whole=whole,
            weighted=weighted,
            combine=combine,
        )
        runtime = Runtime.start(device, dtype)
        train_din(
            data,
            out,
            model_options,
            settings,
            columns,
            validation_samples=validation_samples,
            runtime=runtime,
            resume=resume,
        )
        say(f"Wrote {out}")

    train.__doc__ = summary
    return with_columns(train)


def _widths(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(width) for width in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes widths such as 80,40, not {text!r}") from None


def _groups(text: str | None) -> Any:
    if text is None:
        return None
    if text.strip().removeprefix("-").isdecimal():
        return int(text)
    if not Path(text).is_file():
        raise FileNotFoundError(f"--category-groups takes a number or a JSON file, and {text} is neither")
    try:
        return json.loads(Path(text).read_bytes())
    except ValueError as error:
        raise ValueError(f'{text} must hold JSON such as {{"dairy": ["milk", "cheese"]}}: {error}') from None


din = _command("din", "Train DIN on an event log: target attention over each user's newest events.")
edin = _command("edin", "Train EDIN on an event log: attention over whole histories, with counts and ages.")
dinmp = _command("dinmp", "Train DINMP on an event log: EDIN, pooled by time window and by category group.")
