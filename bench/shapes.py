"""The sweep's shapes. Draw number n of a seed is always the same, given the same installed libraries."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bench import sweep_hosts
from fastrec.benchmarks.case import Case
from fastrec.benchmarks.cases import all_cases, matches
from fastrec.nn.target import ACTIVATIONS

TEMPLATES = {
    "pooling": "pooling-train-real",
    "cnn": "cnn-train-real",
    "encoder": "encoder-train-real",
    "target": "target-train-real-1000",
    "partitioned": "partitioned-train-real",
    "din-adapters": "accelerate-*-train",  # of the libraries that are installed
}
MIN_ELEMENTS, MAX_ELEMENTS = 10**5, 10**8
LIBRARY_HIDDEN = {"deepctr": (64, 16), "fuxictr": (64,), "rechub": (36,), "recbole": (256, 256, 256)}
PRODUCTS_PER_ELEMENT = 400  # bounds the multiply-adds as well, or one wide convolution would take the whole budget


class Draw(NamedTuple):
    case: Case
    threads: int


def families() -> dict[str, list[Case]]:
    """The cases whose sizes are drawn: one for each layer, and one for each adapter."""
    cases = all_cases(gpu=False)
    found = {name: [case for case in cases if matches(case, pattern)] for name, pattern in TEMPLATES.items()}
    return {name: family for name, family in found.items() if family} | {"naml-adapters": sweep_hosts.cases()}


def draw(templates: dict[str, list[Case]], seed: int, number: int, elements: float = MAX_ELEMENTS) -> Draw:
    """The families take turns, and so do the cases within each, so that the adapters do not outweigh the layers."""
    rng = np.random.default_rng([seed, number])
    name, family = list(templates.items())[number % len(templates)]
    template = family[number // len(templates) % len(family)]
    while True:
        case = template.reshaped(_sizes(rng, template))
        size, products = cost(case.shape)
        if size <= elements and products <= PRODUCTS_PER_ELEMENT * elements:
            break
    return Draw(replace(case, name=f"{name}-{number}", title=template.name), int(rng.integers(1, 3)))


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
    rows = shape["batch"] * shape["length"] * shape.get("candidates", 1)
    hidden = LIBRARY_HIDDEN[shape["library"]] if "library" in shape else shape.get("hidden", ())
    dim, windows = shape["dim"], shape.get("windows", (shape.get("window", 3),))
    if "filters" in shape:
        widths = [dim * sum(windows), shape["filters"], *([hidden] if hidden else [])]
        widest = max(dim, shape["filters"] * len(windows), *widths[2:])
    else:
        widths = [4 * dim, *hidden] if isinstance(hidden, tuple) else [dim, hidden]
        widest = max(widths)
    table = shape.get("words", 0) * dim
    return max(rows * widest, table), rows * sum(map(math.prod, pairwise(widths)))
