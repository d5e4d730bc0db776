"""Times are int64 microseconds since 1970 in UTC."""

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

SECOND = 1_000_000
DAY = 86_400 * SECOND


def as_microseconds(times: ArrayLike) -> np.ndarray:
    """Convert datetimes, or integers that already count microseconds, to a one-dimensional int64 array."""
    values = np.atleast_1d(times)
    if values.dtype == object:  # Python's and pandas' datetimes, which may carry a zone
        values = pa.array(values, from_pandas=True).to_numpy(zero_copy_only=False)
    if values.ndim != 1:
        raise ValueError(f"times must have one dimension, not shape {values.shape}")
    if values.dtype.kind == "M":
        if np.isnat(values).any():
            raise ValueError("times holds a missing value (NaT)")
        return values.astype("datetime64[us]").view(np.int64)
    if values.dtype.kind not in "iu" and values.size:
        raise TypeError(f"times must be datetime64, or integer microseconds since 1970, not {values.dtype}")
    return values.astype(np.int64)


def time_text(microseconds: int) -> str:
    """Spell a time for a message."""
    return str(np.datetime64(int(microseconds), "us").astype("datetime64[s]")).replace("T", " ")
