from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """B sequences of N rows in all: row n is `values[index[n]]`, and sequence b is rows `offsets[b]:offsets[b + 1]`."""

    values: Tensor  # [M, D]
    index: Tensor | None  # type: ignore[assignment]  # [N]; None stands for 0, 1, ... M - 1
    offsets: Tensor  # [B + 1]
    masked: bool = False  # the index came from a mask, so it is increasing. Set by fastrec alone

    @property
    def size(self) -> int:
        """N, the number of rows."""
        return (self.values if self.index is None else self.index).shape[0]

    @property
    def batch(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def dim(self) -> int:
        return self.values.shape[1]


def rows_of(inputs: Sequence[Any]) -> Rows:
    """The rows in an operation's first four inputs, without an index that a full mask made."""
    values, index, offsets, masked = inputs[:4]
    return (
        Rows(values, None, offsets)
        if masked and index.shape[0] == values.shape[0]
        else Rows(values, index, offsets, masked)
    )
