"""Options that several commands share. Each command gives its own default."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder written by `fastrec train`.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Dtype = Annotated[str, Option(help="fp32, or bf16 for mixed precision.")]

Out = Annotated[Path, Option(metavar="RUN", help="The run folder to write. It is never overwritten.")]
Epochs = Annotated[int, Option(help="Passes over the training samples.")]
MaxSteps = Annotated[int | None, Option(help="Stop after this many steps in all.")]
BatchSize = Annotated[int, Option(help="Samples in a step, on each rank.")]
LearningRate = Annotated[float, Option("--learning-rate", "--lr", help="Adam's step size.")]
Seed = Annotated[int, Option(help="Decides initial weights, sample order, negatives and dropout.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out. Repeat its data and options.")]
ValidateEvery = Annotated[int | None, Option(metavar="STEPS", help="Validate this often, and after each epoch.")]
CheckpointEvery = Annotated[int | None, Option(metavar="STEPS", help="Save this often, and every two minutes.")]
Decay = Annotated[float, Option(help="The last share of the steps, over which the learning rate falls to zero.")]


def gather(kind: Any, context: Context) -> Any:
    """The dataclass `kind`, made of the command's options that have its fields' names."""
    return kind(**{field.name: context.params[field.name] for field in fields(kind) if field.name in context.params})
