"""`fastrec train naml`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from fastrec.cli import options


def train_naml(
    context: Context,
    out: options.Out,
    data: Annotated[
        Path | None, Option(metavar="MIND_DIR", help="Holds train/ and dev/. Without it the data is synthetic.")
    ] = None,
    epochs: options.Epochs = 2,
    max_steps: options.MaxSteps = None,
    batch_size: options.BatchSize = 32,
    learning_rate: options.LearningRate = 2e-4,
    decay: options.Decay = 0.0,
    seed: options.Seed = 0,
    resume: options.Resume = False,
    validate_every: options.ValidateEvery = None,
    checkpoint_every: options.CheckpointEvery = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "fp32",
    word_vectors: Annotated[Path | None, Option(metavar="FILE", help="GloVe or word2vec vectors, as text.")] = None,
    dim: Annotated[int, Option(help="Width of a word vector, unless --word-vectors sets it.")] = 300,
    filters: Annotated[int, Option(help="Convolution filters: the width of an article's vector.")] = 400,
    window: Annotated[int, Option(help="Words in a convolution window.")] = 3,
    hidden: Annotated[int, Option(help="Hidden size of the attention.")] = 200,
    dropout: Annotated[float, Option(help="Rate, before and after the convolution.")] = 0.2,
    per_position_dropout: Annotated[
        bool, Option("--per-position-dropout", help="Draw dropout for every token, as in the paper. Slower.")
    ] = False,
    negatives: Annotated[int, Option(help="Articles not clicked, for each click.")] = 4,
    title_length: Annotated[int, Option(help="Tokens read of a title.")] = 30,
    body_length: Annotated[int, Option(help="Tokens read of an abstract; 0 for none.")] = 50,
    history_length: Annotated[int, Option(help="Newest clicks read of a history.")] = 50,
    min_count: Annotated[int, Option(help="A rarer word is treated as unknown.")] = 1,
) -> None:
    """Train NAML on news impressions in MIND's format."""
    from fastrec.progress import say
    from fastrec.training import Runtime, Settings, naml

    settings, model_options = options.gather(Settings, context), options.gather(naml.NamlOptions, context)
    runtime = Runtime.start(device, dtype)
    naml.train_naml(data, out, settings, model_options, word_vectors=word_vectors, runtime=runtime, resume=resume)
    say(f"Wrote {out}")
