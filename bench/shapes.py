"""The sweep's shapes. Draw number n of a seed is always the same, whatever else is drawn."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastrec.benchmarks.case import Case
from fastrec.nn.target import ACTIVATIONS

TEMPLATES = (
    "pooling-train-real",
    "cnn-train-real",
    "encoder-train-real",
    "target-train-real-1000",
    "partitioned-train-real",
    "accelerate-*-train",
    "accelerate-naml-encode",
)
MIN_ELEMENTS, MAX_ELEMENTS = 10**5, 10**8
PRODUCTS_PER_ELEMENT = 400  # bounds the multiply-adds as well, or one wide convolution would take the whole budget


class Draw(NamedTuple):
    case: Case
    threads: int


def draw(templates: list[Case], seed: int, number: int, elements: float = MAX_ELEMENTS) -> Draw:
    """The templates take turns, but the adapters share one, so that installed libraries do not outweigh the layers."""
    rng = np.random.default_rng([seed, number])
    families: dict[str, list[Case]] = {}
    for template in templates:
        families.setdefault(template.name.partition("-")[0], []).append(template)
    family = list(families.values())[number % len(families)]
    template = family[number // len(families) % len(family)]
    while True:
        case = template.reshaped(_sizes(rng, template))
        size, products = cost(case.shape)
        if size <= elements and products <= PRODUCTS_PER_ELEMENT * elements:
            break
    title = template.name  # what `fastrec bench` needs to run it again
    return Draw(replace(case, name=f"{title.partition('-')[0]}-{number}", title=title), int(rng.integers(1, 3)))


def _sizes(rng: np.random.Generator, template: Case) -> dict[str, Any]:
    def between(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    def width(most: int = 1024) -> int:
        """Half are multiples of 8, as most people choose them."""
        size = between(8, most)
        return size // 8 * 8 if rng.random() < 0.5 else size

    def one_of(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    fill, skew = one_of((1.0, 0.0), (0.8, 0.2), (0.35, 0.8), (0.1, 2.0))
    layered = isinstance(template.shape.get("hidden"), tuple)
    return {
        "batch": between(1, 8192),
        "length": between(1, 100_000),
        "fill": fill,
        "skew": skew,
        "training": one_of(False, True),
        "dim": width(),
        "filters": width(),
        "hidden": tuple(width(256) for _ in range(one_of(1, 2, 2, 3))) if layered else width(512),
        "words": between(100, 30_000),
        "window": one_of(1, 2, 3, 3, 5),
        "windows": one_of((1,), (2,), (3,), (5,), (3, 4, 5)),
        "pool": one_of("none", "max"),
        "dropout": one_of(0.0, 0.2),
        "candidates": one_of(1, between(2, 200)),
        "activation": one_of(*ACTIVATIONS),
        "softmax": one_of(False, True, True),
        "partitions": between(2, 32),
    }


def cost(shape: Any) -> tuple[float, float]:
    """The elements of the padded baseline's largest tensor, and its multiply-adds in a forward pass."""
    rows = shape["batch"] * shape.get("length", 70) * shape.get("candidates", 1)  # an article has 70 tokens
    hidden = shape.get("hidden", (256, 256, 256) if "library" in shape else ())  # the widest of the libraries' own
    dim, windows = shape["dim"], shape.get("windows", (shape.get("window", 3),))
    if "filters" in shape:
        widths = [dim * sum(windows), shape["filters"], *([hidden] if hidden else [])]
        widest = max(dim, shape["filters"] * len(windows), *widths[2:])
    else:
        widths = [4 * dim, *hidden] if isinstance(hidden, tuple) else [dim, hidden]
        widest = max(widths)
    table = shape.get("words", 0) * dim
    return max(rows * widest, table), rows * sum(map(math.prod, pairwise(widths)))
