"""The sweep's cases for NAML's adapters. Their hosts are not packages, so stand-ins are timed."""

import copy
from typing import Any

from torch import Tensor, nn

from fastrec.benchmarks.case import Case, Setup, Workload
from fastrec.benchmarks.contenders import layer_contenders
from fastrec.benchmarks.inputs import draw_mask, draw_tokens
from fastrec.benchmarks.peers import accelerated, naml, news
from fastrec.benchmarks.results import STANDARD

UNMASKED = {"yusanshi": naml.AdditiveAttention, "newsreclib": news.NewsRecLibAttention}
MASKED = {"legommenders": news.LegommendersAttention, "yflyl613": news.YflylAttention}
ENCODERS = {"yusanshi": naml.TextEncoder, "newsreclib": news.NewsRecLibEncoder}


def pooling(setup: Setup, *, host: str, training: bool, dim: int, hidden: int, **lengths: Any) -> Workload:
    mask = draw_mask(setup, **lengths)
    inputs = {"x": setup.randn(*mask.shape, dim)} | ({"mask": mask} if host in MASKED else {})
    stock = (UNMASKED | MASKED)[host](dim, hidden)
    return _workload(setup, stock, inputs, (len(mask), dim), training=training)


def encoder(
    setup: Setup,
    *,
    host: str,
    training: bool,
    words: int,
    dim: int,
    filters: int,
    window: int,
    hidden: int,
    dropout: float,
    **lengths: Any,
) -> Workload:
    tokens = draw_tokens(draw_mask(setup, **lengths), words)
    # With an even window these hosts shorten the text, and are left as they are.
    stock = ENCODERS[host](nn.Embedding(words, dim, padding_idx=0), filters, hidden, dropout, window | 1)
    drops = training and dropout > 0
    return _workload(setup, stock, {"tokens": tokens}, (len(tokens), filters), training=training, dropout=drops)


def _workload(setup: Setup, stock: nn.Module, inputs: dict[str, Tensor], shape: tuple, **modes: bool) -> Workload:
    for name, parameter in stock.named_parameters():
        if "query" in name:  # as the hosts start it: a saturated softmax would slow them with denormal numbers
            nn.init.uniform_(parameter, -0.1, 0.1)
    layer = accelerated(copy.deepcopy(stock))
    return Workload(layer_contenders(setup, layer, {STANDARD: stock}, inputs, shape, **modes), shape[0], "samples")


def cases() -> list[Case]:
    """Their sizes are there to be replaced."""
    sizes = {"batch": 8, "length": 20, "fill": 1.0, "skew": 0.0, "training": True, "dim": 300, "hidden": 200}
    text = sizes | {"words": 1000, "filters": 300, "window": 3, "dropout": 0.2}
    return [
        *(Case(f"{host}-pooling", "", pooling, {"host": host} | sizes, {}) for host in UNMASKED | MASKED),
        *(Case(f"{host}-encoder", "", encoder, {"host": host} | text, {}) for host in ENCODERS),
    ]
