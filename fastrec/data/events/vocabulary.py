"""Ids are text and codes are integers. A code is its id's rank, so it does not depend on the order of a file's rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from fastrec.data.events.errors import LogError
from fastrec.progress import counted
from fastrec_kernels.behavior import find_sorted

UNKNOWN = "unknown"
TEXT = pa.large_string()


def as_arrow(values: Any) -> pa.Array:
    """Return one column (a sequence, or a NumPy, pandas, Polars or Arrow array) as a plain Arrow array."""
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if isinstance(values, str | int | np.generic):
        values = [values]
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # mixed types, or integers past 64 bits
            values = pa.array([None if _is_missing(value) else str(value) for value in values], TEXT)
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = as_arrow(values.dictionary).take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType):  # such as UUIDs
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], TEXT)
    return values.cast(TEXT) if values.type in (pa.string_view(), pa.null()) else values


def _is_missing(value: Any) -> bool:
    try:
        return not isinstance(value, str | int) and not pa.scalar(value, from_pandas=True).is_valid
    except (pa.ArrowException, OverflowError):
        return False


def as_text(values: Any) -> pa.Array:
    """Spell ids as text. pandas keeps integers with gaps as floats, so 7.0 is the id 7."""
    if isinstance(values, list) and set(map(type, values)) == {str}:  # a request being served, where 0.1 ms counts
        return pa.array(values, TEXT)
    ids = values if isinstance(values, pa.Array) and values.type == TEXT else as_arrow(values)
    if not pa.types.is_floating(ids.type):
        return ids if ids.type == TEXT else ids.cast(TEXT)
    numbers = ids.to_numpy(zero_copy_only=False)
    rounded = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    if rounded.any():
        raise LogError(f"the id {numbers[rounded][0]} was rounded to {numbers.dtype}: store ids as text or integers")
    ids = pa.array(numbers, from_pandas=True)
    return pc.if_else(pc.equal(ids, pc.floor(ids)), ids.cast(pa.int64(), safe=False).cast(TEXT), ids.cast(TEXT))


def text_buffers(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """View a large_string array as int64 offsets and UTF-8 bytes."""
    _, offsets, letters = ids.buffers()
    views = (
        np.frombuffer(offsets, np.int64, len(ids) + 1, ids.offset * 8),
        np.frombuffer(letters or b"", np.uint8),
    )
    for view in views:
        view.flags.writeable = False
    return views


class Vocabulary:
    """Distinct ids in the order of their UTF-8 bytes."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids

    @classmethod
    def of(cls, ids: Any) -> "Vocabulary":
        """Build the vocabulary of any ids, in any order and with repeats."""
        return cls(as_text(ids).drop_null().unique().sort())

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.ids.equals(other.ids)

    def __repr__(self) -> str:
        return f"Vocabulary({counted(len(self), 'id')})"

    def encode(self, ids: Any) -> np.ndarray:
        """Return the int32 code of each id, or -1 where it is missing or unseen."""
        wanted = as_text(ids)
        codes = find_sorted(*text_buffers(self.ids), *text_buffers(wanted))
        if wanted.null_count:
            codes[wanted.is_null().to_numpy(zero_copy_only=False)] = -1
        return codes

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Return the id of each code as an array of `str`, with None for -1."""
        checked = as_codes(codes, len(self), "codes")
        return self.ids.take(pa.array(checked, mask=checked < 0)).to_numpy(zero_copy_only=False)


def as_codes(codes: ArrayLike, size: int, name: str, lowest: int = -1) -> np.ndarray:
    """Check integer codes before a routine that checks no bounds, and return them as int64."""
    values = np.atleast_1d(codes)
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {values.shape}")
    if values.size:
        if values.dtype.kind not in "iu":
            raise TypeError(
                f"{name} must be integers, not {values.dtype}; a vocabulary's encode() turns ids into codes"
            )
        if values.min() < lowest or values.max() >= size:
            raise ValueError(f"{name} must lie from {lowest} to {size - 1}, but span {values.min()} to {values.max()}")
    return values.astype(np.int64)


class Encoder:
    """Turns a column that arrives in batches into a vocabulary and codes, holding four bytes a row."""

    # Batches keep codes of their own until their ids outnumber the merged ones by this much. Merging then
    # takes linear time overall, and no more than a few copies of the distinct ids are ever held.
    MERGE_RATIO = 4

    def __init__(self, *always: str) -> None:
        self._codes = bytearray()  # grows in place, where a list of arrays would be copied once more
        self._ids = pa.array(always, TEXT)
        self._pending: list[tuple[pa.Array, slice]] = []

    def add(self, values: Any) -> None:
        """Append rows. A missing value becomes "unknown"."""
        batch = pc.dictionary_encode(as_arrow(values), null_encoding="encode")
        start = len(self._codes) // 4
        self._codes += batch.indices.to_numpy().data
        self._pending.append((as_text(batch.dictionary).fill_null(UNKNOWN), slice(start, start + len(batch))))
        if sum(len(ids) for ids, _ in self._pending) > self.MERGE_RATIO * len(self._ids):
            self._merge()

    def include(self, ids: pa.Array) -> None:
        """Give these ids a code although no row may hold them."""
        self._pending.append((ids, slice(0, 0)))

    def finish(self) -> tuple[Vocabulary, np.ndarray]:
        """Return the vocabulary and every row's code in it, and let go of both."""
        self._merge()
        order = pc.sort_indices(self._ids).to_numpy()
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order), dtype=np.int32)
        codes, self._codes = rank[np.frombuffer(self._codes, np.int32)], bytearray()
        return Vocabulary(self._ids.take(order)), codes

    def _merge(self) -> None:
        merged = pc.dictionary_encode(pa.concat_arrays([self._ids, *(ids for ids, _ in self._pending)]))
        shared, codes, start = merged.indices.to_numpy(), np.frombuffer(self._codes, np.int32), len(self._ids)
        for ids, rows in self._pending:
            codes[rows] = shared[start : start + len(ids)][codes[rows]]
            start += len(ids)
        self._ids, self._pending = merged.dictionary, []
