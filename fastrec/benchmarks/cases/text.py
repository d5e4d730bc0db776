"""AttentionPooling, TextCNN and TextEncoder."""

from collections.abc import Sequence
from typing import Any

from fastrec.benchmarks.baselines.text import PaddedAttentionPooling, PaddedTextCNN, PaddedTextEncoder
from fastrec.benchmarks.case import Case, Setup, Workload
from fastrec.benchmarks.contenders import layer_contenders
from fastrec.benchmarks.inputs import FULL, REAL_FILL, REAL_SKEW, draw_mask, draw_tokens
from fastrec.benchmarks.results import STANDARD, Target
from fastrec.nn import AttentionPooling, TextCNN, TextEncoder

TINY = {"batch": 6, "length": 9, "dim": 20, "filters": 24, "hidden": 16, "words": 50}


def passes(training: bool) -> int:
    """Backward costs two products for each one of forward: the input's gradient, and the weight's."""
    return 3 if training else 1


def pooling(setup: Setup, *, training: bool, dim: int, hidden: int, **lengths: Any) -> Workload:
    mask, layer = draw_mask(setup, **lengths), AttentionPooling(dim, hidden)
    inputs = {"x": setup.randn(*mask.shape, dim), "mask": mask}
    baselines = {STANDARD: PaddedAttentionPooling(layer)}
    contenders = layer_contenders(setup, layer, baselines, inputs, (len(mask), dim), training=training)
    rows = int(mask.sum())
    moved = (rows + training * (rows + mask.numel())) * dim * setup.storage.itemsize
    return Workload(contenders, rows, "tokens", passes(training) * 2 * rows * dim * hidden, moved)


def cnn(
    setup: Setup, *, training: bool, dim: int, filters: int, windows: Sequence[int], pool: str, **lengths: Any
) -> Workload:
    mask, layer = draw_mask(setup, **lengths), TextCNN(dim, filters, windows, None if pool == "none" else pool)
    rows, width = int(mask.sum()), filters * len(windows)
    # A mask costs the baseline two passes over its largest tensors, so full rows come with none.
    inputs = {"x": setup.randn(*mask.shape, dim), "mask": None if rows == mask.numel() else mask}
    shape = (len(mask), width) if layer.pool else (*mask.shape, width)
    contenders = layer_contenders(setup, layer, {STANDARD: PaddedTextCNN(layer)}, inputs, shape, training=training)
    return Workload(contenders, rows, "tokens", passes(training) * 2 * rows * dim * filters * sum(windows))


def encoder(
    setup: Setup,
    *,
    training: bool,
    words: int,
    dim: int,
    filters: int,
    window: int,
    hidden: int,
    dropout: float,
    **lengths: Any,
) -> Workload:
    mask, layer = draw_mask(setup, **lengths), TextEncoder(words, dim, filters, window, hidden, dropout)
    tokens, drops = draw_tokens(mask, words), training and dropout > 0
    baselines = {STANDARD: PaddedTextEncoder(layer)}
    contenders = layer_contenders(
        setup, layer, baselines, {"tokens": tokens}, (len(mask), filters), training=training, dropout=drops
    )
    rows = int(mask.sum())
    convolved = rows if drops else len(tokens[mask].unique())  # with no dropout, a word's product serves every use
    operations = passes(training) * 2 * filters * (convolved * dim * window + rows * hidden)
    return Workload(contenders, rows, "tokens", operations)


LAYERS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "pooling": ("AttentionPooling", pooling, {"dim": 400, "hidden": 200}),
    "cnn": ("TextCNN", cnn, {"dim": 300, "filters": 400, "windows": (3,), "pool": "none"}),
    "encoder": (
        "TextEncoder",
        encoder,
        {"words": 40_000, "dim": 300, "filters": 400, "window": 3, "hidden": 200, "dropout": 0.2},
    ),
}


SLOW = "cnn-train-full", "encoder-train-full", "encoder-train-real"  # with them, `fastrec bench` passes three minutes


def labels(training: bool, fill: float) -> tuple[str, str]:
    """What a layer's case adds to its name and to its title."""
    name, title = ("train", "training") if training else ("infer", "inference")
    return (f"{name}-full", f"{title}, no padding") if fill == FULL else (f"{name}-real", f"{title}, with padding")


def text_case(layer: str, batch: int, fill: float, *targets: Target, training: bool = True) -> Case:
    title, build, sizes = LAYERS[layer]
    name_end, title_end = labels(training, fill)
    shape = {"batch": batch, "length": 50, **sizes, "fill": fill, "skew": REAL_SKEW, "training": training}
    graph = "" if layer == "cnn" else f"{layer}-{training}"
    name = f"{layer}-{name_end}"
    default = name not in SLOW
    return Case(name, f"{title}, {title_end}", build, shape, TINY, targets, default, (STANDARD,), graph)


def cases(gpu: bool) -> list[Case]:
    if gpu:
        speeds = (REAL_FILL, 2.0), (FULL, 0.9)
        return [text_case(layer, 28_000, fill, Target("speed", speed)) for layer in LAYERS for fill, speed in speeds]
    on_full_rows = Target("speed", 1), Target("limit", 0.55)
    return [
        text_case("pooling", 1760, REAL_FILL, Target("speed", 3)),
        text_case("pooling", 1760, FULL, *on_full_rows),
        text_case("cnn", 1760, REAL_FILL, Target("speed", 3)),
        text_case("cnn", 1760, FULL, *on_full_rows),
        text_case("encoder", 1760, REAL_FILL, Target("speed", 8), training=False),
        text_case("encoder", 1760, REAL_FILL, Target("speed", 4)),
    ]
