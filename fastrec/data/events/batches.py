"""What a log hands to a model: samples, and each sample's history as packed or padded arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrec_kernels import behavior

Side = Literal["left", "right"]


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows to score, as codes. -1 is a user, an item or a feature value that the log has not seen."""

    user: np.ndarray  # int32 [R]
    item: np.ndarray  # int32 [R]
    time: np.ndarray  # int64 [R]
    category: np.ndarray  # int32 [R]
    label: np.ndarray | None  # bool [R]
    features: np.ndarray  # int32 [R, F]

    def __len__(self) -> int:
        return len(self.item)

    def take(self, rows: np.ndarray | slice) -> "Samples":
        """Return the given rows."""
        label = None if self.label is None else self.label[rows]
        return Samples(
            self.user[rows], self.item[rows], self.time[rows], self.category[rows], label, self.features[rows]
        )


class PaddedKeyVectors(NamedTuple):
    """Key-vectors as [B, L] arrays, zero where `mask` is False. A column that the form leaves out is None."""

    mask: np.ndarray
    item: np.ndarray
    count: np.ndarray  # type: ignore[assignment]  # the paper's name matters more than tuple.count
    last_time: np.ndarray | None
    category: np.ndarray | None


@dataclass(frozen=True, eq=False)
class KeyVectors:
    """A batch of histories, packed: sample b owns rows `offsets[b]:offsets[b + 1]`, oldest first."""

    times: np.ndarray  # int64 [B]: when each sample was taken
    offsets: np.ndarray  # int64 [B + 1]
    item: np.ndarray  # int32 [K]
    count: np.ndarray  # int32 [K]
    _last_time: np.ndarray | None
    _category: np.ndarray | None

    @property
    def last_time(self) -> np.ndarray:
        """int64 [K]: when each key was last touched."""
        if self._last_time is None:
            raise AttributeError('these key-vectors hold no times: aggregate with form="time" or form="full"')
        return self._last_time

    @property
    def category(self) -> np.ndarray:
        """int32 [K]: the category of each key's last event."""
        if self._category is None:
            raise AttributeError('these key-vectors hold no categories: aggregate with form="full"')
        return self._category

    @property
    def lengths(self) -> np.ndarray:
        """int64 [B]: the number of keys of each sample."""
        return np.diff(self.offsets)

    @cached_property
    def age(self) -> np.ndarray:
        """int64 [K]: microseconds from each key's last event to its sample, always above zero."""
        age = np.repeat(self.times, self.lengths)
        age -= self.last_time
        return age

    def time_windows(self, edges: ArrayLike, nested: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return each time window's rows as `start` and `stop`, [B, len(edges) + 1], the newest window first.

        Window w holds the keys with `edges[w - 1] < age <= edges[w]`, and a nested one all newer keys too.
        """
        return behavior.time_windows(self.offsets, self.last_time, self.times, _as_edges(edges), nested)

    def time_partition(self, edges: ArrayLike) -> np.ndarray:
        """int32 [K]: the disjoint time window that holds each key."""
        return behavior.time_partition(self.offsets, self.last_time, self.times, _as_edges(edges))

    def category_partition(self, group: ArrayLike) -> np.ndarray:
        """int32 [K]: each key's group, given the group of every category code."""
        return np.asarray(group, np.int32).take(self.category)

    def pad(self, values: np.ndarray, length: int | None = None, side: Side = "right") -> np.ndarray:
        """Lay out one value per key as [B, length], with zeros on `side`. Longer histories keep their newest keys."""
        return behavior.pad(values, self.offsets, length, side)

    def padded(self, length: int | None = None, side: Side = "right") -> PaddedKeyVectors:
        """Return every column as `pad` lays it out, with the mask of real keys."""

        def pad_optional(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else self.pad(values, length, side)

        count = self.pad(self.count, length, side)
        item = self.pad(self.item, length, side)
        return PaddedKeyVectors(count > 0, item, count, pad_optional(self._last_time), pad_optional(self._category))


def _as_edges(edges: ArrayLike) -> np.ndarray:
    spans = np.atleast_1d(edges)
    if spans.dtype.kind in "mO":
        spans = spans.astype("timedelta64[us]")
    microseconds = spans.astype(np.int64)
    if microseconds.ndim != 1 or (np.diff(microseconds, prepend=0) <= 0).any():
        raise ValueError(f"time edges must be positive and rising, not {edges!r}")
    return microseconds
