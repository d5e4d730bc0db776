"""Every choice that shapes a DIN-family model and the batches that it reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

from fastrec.data.events.clock import DAY, SECOND
from fastrec.nn.scorer import ACTIVATIONS

MAX_WIDTH = 16_384
MAX_PARTITIONS = 255  # a partition id is one byte
UNITS = {"w": 7 * DAY, "d": DAY, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}
LONGEST_EDGE = 1000 * 365 * DAY

# The logarithmic buckets of EDIN's score, by their upper edges. Stored weights depend on them.
AGE_EDGES = tuple(60 * SECOND * 2**doublings for doublings in range(21))
COUNT_EDGES = (1, 2, 3, 4, 6, 8, 16, 32, 64)

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"match": False, "mass": False, "windows": "nested", "whole": False, "weighted": False},
}
_CHOICES = {
    "model": ("din", "edin", "dinmp"),
    "key": ("item", "category"),
    "form": ("count", "time", "full"),
    "activation": tuple(ACTIVATIONS),
    "windows": ("disjoint", "nested"),
    "combine": ("concat", "attention"),
}
_OWNERS = {"form": ("edin", "dinmp")} | dict.fromkeys(
    ("time_edges", "category_groups", "windows", "whole", "weighted", "combine"), ("dinmp",)
)


@dataclass(frozen=True)
class DinOptions:
    """Make one with `DinOptions.of`. docs/din.md explains each field."""

    model: str = "dinmp"
    last: int = 0  # read the newest `last` raw events; 0 reads the key-vectors of the whole history
    key: str = "item"  # what a key-vector aggregates
    item_dim: int = 16
    category_dim: int = 16
    feature_dim: int = 8
    hidden: tuple[int, ...] = (80, 40)  # the attention's MLP
    activation: str = "prelu"
    softmax: bool = True
    head: tuple[int, ...] = (128, 64)  # the final MLP
    match: bool = True
    mass: bool = True
    form: str = "full"  # what the score reads of a key: its count; its age too; its category too
    time_edges: tuple[int, ...] = tuple(days * DAY for days in (1, 2, 4, 7, 14, 30, 90))  # microseconds
    category_groups: int | tuple[tuple[str, ...], ...] = 15  # that many frequent categories, or groups by name
    windows: str = "disjoint"
    whole: bool = True  # pool the whole history beside the partitions
    weighted: bool = True  # scale each partition by its share of the attention
    combine: str = "concat"

    @classmethod
    def of(cls, model: str, preset: str = "default", **given: Any) -> "DinOptions":
        """The model's defaults, then the preset, then whatever is given and not None."""
        _check_choice("preset", preset, tuple(PRESETS))
        given = {name: value for name, value in given.items() if value is not None}
        for name in given:
            _check_choice("option", name, tuple(field.name for field in fields(cls)))
            if model not in _OWNERS.get(name, (model,)):
                raise ValueError(f"{_spell(name)} applies to {' and '.join(_OWNERS[name])} only, not to {model}")
        plain_din: dict[str, Any] = {"last": 50} if model == "din" and given.get("key") != "category" else {}
        return cls(model, **(plain_din | PRESETS[preset] | given))

    def __post_init__(self) -> None:
        edges, groups = self.time_edges, self.category_groups
        frozen = {  # JSON and callers bring lists
            "hidden": tuple(self.hidden),
            "head": tuple(self.head),
            "time_edges": parse_edges(edges) if isinstance(edges, str) else tuple(map(int, edges)),
            "category_groups": groups if isinstance(groups, int) else _as_groups(groups),
        }
        for name, value in frozen.items():
            object.__setattr__(self, name, value)
        self._check()

    @property
    def dim(self) -> int:
        """The width of a key."""
        return self.item_dim + self.category_dim

    @property
    def time_partitions(self) -> int:
        return len(self.time_edges) + 1

    @property
    def category_partitions(self) -> int:
        """The groups and the rest; with no groups there is no such axis."""
        groups = self.category_groups if isinstance(self.category_groups, int) else len(self.category_groups)
        return groups + 1 if groups else 0

    def _check(self) -> None:
        for name, choices in _CHOICES.items():
            _check_choice(name, getattr(self, name), choices)
        for name in ("item_dim", "category_dim", "feature_dim", "hidden", "head"):
            value = getattr(self, name)
            for width in value if isinstance(value, tuple) else (value,):
                if not 1 <= width <= MAX_WIDTH:
                    raise ValueError(f"{_spell(name)} must be from 1 to {MAX_WIDTH:,}, not {width}")
        for name in ("last", "category_groups"):
            if isinstance(value := getattr(self, name), int) and value < 0:
                raise ValueError(f"{_spell(name)} must be at least 0, not {value}")
        if self.last and self.key != "item":
            raise ValueError("last reads raw events, and key applies to key-vectors: give only one of them")
        if any(low >= high for low, high in pairwise((0, *self.time_edges, LONGEST_EDGE))):
            raise ValueError(
                f"time edges must rise, from above zero to below 1,000 years, not {format_edges(self.time_edges)}"
            )
        if (partitions := self.time_partitions + self.category_partitions) > MAX_PARTITIONS:
            raise ValueError(
                f"time edges and category groups make {partitions} partitions, of at most {MAX_PARTITIONS}"
            )


def parse_edges(text: str) -> tuple[int, ...]:
    """ "30m,12h,7d" -> microseconds. "none" leaves one window, which holds everything."""
    if text.strip().lower() == "none":
        return ()
    edges = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*([smhdwSHDW])\s*", part)  # M might mean months
        if not found:
            raise ValueError(
                f"{part.strip()!r} is not a time edge: give a number and s, m, h, d or w, as in 30m,12h,7d"
            )
        edges.append(round(float(found[1]) * UNITS[found[2].lower()]))
    return tuple(edges)


def format_edges(edges: Sequence[int]) -> str:
    """The text that `parse_edges` reads back."""

    def spell(edge: int) -> str:
        whole = (f"{edge // UNITS[unit]}{unit}" for unit in "dhms" if edge % UNITS[unit] == 0)
        return next(whole, f"{edge / SECOND:.6f}".rstrip("0") + "s")

    return ",".join(map(spell, edges)) or "none"


def _as_groups(groups: Any) -> tuple[tuple[str, ...], ...]:
    groups = list(groups.values()) if isinstance(groups, dict) else groups
    if not isinstance(groups, list | tuple) or not all(isinstance(group, list | tuple) for group in groups):
        raise ValueError('category groups must be a number, or lists of categories as in {"dairy": ["milk", "cheese"]}')
    named = tuple(tuple(map(str, group)) for group in groups)
    owner: dict[str, int] = {}
    for number, group in enumerate(named):
        for category in group:
            if owner.setdefault(category, number) != number:
                raise ValueError(f"the category {category!r} is in two groups")
    return named


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}: choose one of {', '.join(choices)}")


def _spell(name: str) -> str:
    return name.replace("_", " ")
