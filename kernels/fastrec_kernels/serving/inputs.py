"""What the kernels are given. Floats are contiguous float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_LAYERS = 4  # of one MLP
LINEAR = -1  # the kind of a layer with no activation


class Ids(NamedTuple):
    """int32 [N] or [C]: the codes that decide matches, and the embedding rows."""

    item: np.ndarray
    category: np.ndarray
    item_row: np.ndarray
    category_row: np.ndarray


class Layer(NamedTuple):
    """A linear map, then an activation."""

    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray  # [outputs]
    kind: int  # a position in `target.mlp.KINDS`, or LINEAR
    alpha: np.ndarray  # [outputs], as are the next two for a gate
    scale: np.ndarray
    shift: np.ndarray


class Context(NamedTuple):
    """What is added to a pair's score: θ(key) · (its rows of the two tables), and a bonus for each match."""

    weight: np.ndarray  # [K, D] of θ. K is 0 without one
    bias: np.ndarray  # [K]
    by_bucket: np.ndarray  # [buckets, K]
    by_category: np.ndarray  # [categories or 0, K]
    buckets: np.ndarray  # uint8 [terms, N]
    bonus: np.ndarray  # [2], for the item and for the category


class Pools(NamedTuple):
    """Each pool that the head reads is a union of partitions."""

    members: np.ndarray  # bool [pools + 1, P]. The last row is the whole history
    softmax: bool
    weighted: bool  # whether the softmax runs over the whole history, and not over each pool
    mass: bool


_NO_FLOATS = np.empty(0, np.float32)
_NO_LAYER = Layer(_NO_FLOATS.reshape(0, 0), _NO_FLOATS, LINEAR, _NO_FLOATS, _NO_FLOATS, _NO_FLOATS)


def as_layers(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Always as many, since Numba would compile each length anew. Those at the end have no outputs."""
    return *layers, *[_NO_LAYER] * (MAX_LAYERS - len(layers))
