"""What `accelerate` did."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    path: str  # as in `named_modules()`; empty for the model itself
    layer: str  # the name of its class
    detail: str  # the adapter of a swapped layer, or why a layer was kept


@dataclass(repr=False)
class Report:
    swapped: list[Entry] = field(default_factory=list)
    kept: list[Entry] = field(default_factory=list)

    def __repr__(self) -> str:
        count = len(self.swapped)
        if not count and not self.kept:
            return "fastrec swapped no layer: it found none that it has an adapter for"
        lines = [f"fastrec swapped {count} layer{'' if count == 1 else 's'} and kept {len(self.kept)}"]
        for verdict, entries in ("swapped", self.swapped), ("kept", self.kept):
            lines += [f"  {verdict:7} {path or 'the model'} ({layer}): {detail}" for path, layer, detail in entries]
        return "\n".join(lines)
