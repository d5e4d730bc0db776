"""Integer sequences of different lengths, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastrec_kernels.behavior import offsets_of
from fastrec_kernels.news import take_spans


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
        return Packed(*take_spans(self.values, starts, stops))
