"""Integer sequences of different lengths, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastrec_kernels.behavior import offsets_of
from fastrec_kernels.cpu.jit import jit


@dataclass(frozen=True, eq=False)
class Packed:
    values: np.ndarray  # int32 [N]
    offsets: np.ndarray  # int64 [sequences + 1]

    @classmethod
    def of(cls, values: np.ndarray, lengths: np.ndarray) -> "Packed":
        packed = cls(np.require(values, np.int32, ["C", "W"]), offsets_of(lengths))
        if packed.offsets[-1] != len(values) or np.any(lengths < 0):
            raise ValueError(f"the lengths do not divide {len(values)} values into sequences")
        return packed

    @classmethod
    def of_lists(cls, sequences: Sequence[Sequence[int]]) -> "Packed":
        values = np.array([value for sequence in sequences for value in sequence], np.int32)
        return cls.of(values, np.array([len(sequence) for sequence in sequences], np.int64))

    @classmethod
    def of_arrow(cls, values: np.ndarray, shaped_like: pa.Array) -> "Packed":
        return cls.of(values, shaped_like.value_lengths().to_numpy())

    @classmethod
    def concatenate(cls, parts: Sequence["Packed"]) -> "Packed":
        return cls.of(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def row_of(self, positions: np.ndarray | int) -> np.ndarray:
        """The sequence that holds each of these positions of `values`."""
        return np.searchsorted(self.offsets, positions, side="right") - 1

    def take(self, rows: np.ndarray) -> "Packed":
        return self._spans(self.offsets[:-1][rows], self.offsets[1:][rows])

    def first(self, limit: int) -> "Packed":
        return self._spans(self.offsets[:-1], np.minimum(self.offsets[1:], self.offsets[:-1] + limit))

    def last(self, limit: int) -> "Packed":
        return self._spans(np.maximum(self.offsets[:-1], self.offsets[1:] - limit), self.offsets[1:])

    def where(self, keep: np.ndarray) -> "Packed":
        """The same sequences, with only the values for which `keep` is true."""
        dropped_before = np.searchsorted(np.flatnonzero(~keep), self.offsets)
        return Packed(self.values[keep], self.offsets - dropped_before)

    def padded(self, length: int, fill: int = 0) -> np.ndarray:
        """int64 [sequences, length], cut or filled on the right."""
        cut = self.first(length)
        result = np.full((len(self), length), fill, np.int64)
        result[np.arange(length) < cut.lengths[:, None]] = cut.values
        return result

    def _spans(self, starts: np.ndarray, stops: np.ndarray) -> "Packed":
        offsets = offsets_of(stops - starts)
        values = np.empty(offsets[-1], np.int32)
        _copy_spans(self.values, starts, offsets, values)
        return Packed(values, offsets)


def distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`(values, index)`, both int64, with `values[index] == ids` and no value twice. Ids are int32 and not negative.

    Values come in the order of their first use, so that a kernel that follows `index` reads mostly forwards.
    """
    place_of = np.full(ids.max(initial=0) + 1, -1, np.int32)
    values, index = np.empty(min(len(ids), len(place_of)) + 1, np.int64), np.empty(len(ids), np.int64)
    return values[: _renumber(ids, place_of, values, index)], index


@jit
def _copy_spans(source: np.ndarray, starts: np.ndarray, offsets: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(starts)):
        span, copy = source[starts[row] :], target[offsets[row] : offsets[row + 1]]
        for position in range(len(copy)):
            copy[position] = span[position]


@jit
def _renumber(ids: np.ndarray, place_of: np.ndarray, values: np.ndarray, index: np.ndarray) -> int:
    count = 0
    for position in range(len(ids)):  # without a branch: whether a word is new cannot be predicted
        value = ids[position]
        if value < 0:
            raise ValueError("ids must not be negative")
        is_new = place_of[value] < 0
        place = count if is_new else place_of[value]
        place_of[value] = index[position] = place
        values[count] = value
        count += is_new
    return count
