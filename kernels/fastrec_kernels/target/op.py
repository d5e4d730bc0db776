"""Target attention on any backend: scores and pooling as one operation where the MLP stays in registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.backends import fall_back
from fastrec_kernels.operation import Gradients, Operation, kernels
from fastrec_kernels.pool.op import PoolInputs, allocate_pooled, pool_backward, segment_pool
from fastrec_kernels.rows import Rows, rows_of
from fastrec_kernels.rows.op import collect_gradient, new_gradient
from fastrec_kernels.target import layered, reference
from fastrec_kernels.target.mlp import Activation, Dense, First, Mlp

# The largest keys, first and second hidden layer that `mlp_score` takes.
FUSED_SIZES = {"numba": (1024, 256, 256), "triton": (64, 128, 64)}
FUSED_GPU_FLOAT32_SIZES = (32, 64, 32)  # larger weights would not fit in shared memory
KEPT_FLOATS = {"numba": 2**21, "triton": 0}  # see `_room_to_keep`
MAX_GPU_WIDTH = 4096  # of a hidden layer, which one block holds a row of


class Inputs(NamedTuple):
    values: Tensor
    row_index: Tensor | None
    offsets: Tensor
    masked: bool
    query: Tensor
    weight: Tensor
    bias: Tensor
    kind1: str
    alpha1: Tensor | None
    scale1: Tensor | None
    shift1: Tensor | None
    weight1: Tensor
    bias1: Tensor
    kind2: str  # empty, and the rest None, with one hidden layer
    alpha2: Tensor | None
    scale2: Tensor | None
    shift2: Tensor | None
    weight2: Tensor | None
    bias2: Tensor | None
    added: Tensor | None
    partition: Tensor | None
    partitions: int  # 0 for the scores alone
    softmax: bool
    backend: str

    @property
    def layers(self) -> list[Dense]:
        layers = [Dense(Activation(self.kind1, self.alpha1, self.scale1, self.shift1), self.weight1, self.bias1)]
        if self.weight2 is not None and self.bias2 is not None:
            activation = Activation(self.kind2, self.alpha2, self.scale2, self.shift2)
            layers.append(Dense(activation, self.weight2, self.bias2))
        return layers


def _room_to_keep(x: Inputs) -> tuple[Tensor, ...]:
    """For the hidden layers of the first rows, which the backward pass then need not compute again.

    The last layer is served first, since it saves the most work for its size.
    """
    room, size, candidates = KEPT_FLOATS[x.backend], rows_of(x).size, x.query.shape[1]
    kept: list[Tensor] = []
    for layer in reversed(x.layers if room else []):
        width = layer.weight.shape[1]
        kept.insert(0, x.values.new_empty(min(size, room // max(candidates * width, 1)), candidates, width))
        room -= kept[0].numel()
    return tuple(kept)


def _forward(x: Inputs, *kept: Tensor) -> tuple[Tensor, ...]:
    rows = rows_of(x)
    scores = kernels("target", x.backend).mlp_score(rows, First(x.query, x.weight, x.bias), x.layers, *kept)
    if x.added is not None:
        scores += x.added
    if x.partitions == 0:
        return *allocate_pooled(rows, scores.shape[1], 0), scores
    return *kernels("pool", x.backend).segment_pool(rows, scores, x.partition, x.partitions, x.softmax), scores


def _allocate(x: Inputs) -> tuple[Tensor, ...]:
    rows, candidates = Rows(*x[:4]), x.query.shape[1]
    scores = x.values.new_empty(rows.size, candidates, dtype=torch.float32)
    return *allocate_pooled(rows, candidates, x.partitions), scores


def _backward(
    x: Inputs, outputs: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[str], *kept: Tensor
) -> Gradients:
    rows, layers = rows_of(x), x.layers
    (pooled, lse, scores), (d_pooled, d_lse, d_direct) = outputs, gradients
    d_rows = new_gradient(rows, x.backend)
    if x.partitions:
        pooling = PoolInputs(*rows, scores, x.partition, x.partitions, x.softmax, x.backend)
        d_scores = pool_backward(pooling, rows, pooled, lse, d_pooled, d_lse, d_rows)
    else:
        d_scores = torch.zeros_like(scores)
        d_rows.values.zero_()
    if d_direct is not None:
        d_scores += d_direct
    d_first, d_layers = kernels("target", x.backend).mlp_score_backward(
        rows, First(x.query, x.weight, x.bias), layers, d_scores, d_rows, *kept
    )
    found = d_first._asdict()
    for depth, (layer, d_layer) in enumerate(zip(layers, d_layers, strict=True), 1):
        found |= d_layer.by_name(layer, str(depth))
    if x.added is not None:
        found["added"] = d_scores if d_scores.shape == x.added.shape else d_scores.sum(1, keepdim=True)
    if "values" in wanted:
        found["values"] = collect_gradient(rows, d_rows, x.backend)
    return found


ATTEND = Operation("attend", Inputs, _forward, _allocate, _backward, outputs=3, share=_room_to_keep)


def fits_in_registers(dim: int, hidden: Sequence[int], backend: str, dtype: torch.dtype) -> bool:
    """Whether an MLP of these sizes can be scored without storing its hidden layers."""
    if backend == "reference" or len(hidden) not in (1, 2):
        return False
    single = backend == "triton" and dtype == torch.float32
    widest_key, first, second = FUSED_GPU_FLOAT32_SIZES if single else FUSED_SIZES[backend]
    return dim <= widest_key and hidden[0] <= first and (len(hidden) == 1 or hidden[1] <= second)


def _fuses(rows: Rows, mlp: Mlp, backend: str) -> bool:
    for activation, _, _ in mlp.layers:
        if not isinstance(activation, Activation) or (activation.kind == "row_gate" and backend == "triton"):
            return False
    hidden = [layer.weight.shape[1] for layer in mlp.layers]
    return fits_in_registers(mlp.weight.shape[1] // 4, hidden, backend, rows.values.dtype)


def attend(
    rows: Rows,
    query: Tensor,
    mlp: Mlp,
    added: Tensor | None,
    partition: Tensor | None,
    partitions: int,
    softmax: bool,
    backend: str,
) -> tuple[Tensor, ...]:
    """Score the keys for query [B, C, D], add `added` [N, C or 1], and pool them, on checked arguments.

    Returns pooled [B, C, P, D], the log-sum-exp [B, C, P] and the scores [N, C].
    """
    if _fuses(rows, mlp, backend):
        layers: list[Any] = [(*each, weight, bias) for each, weight, bias in mlp.layers]  # type: ignore[misc]
        second = layers[1] if len(layers) == 2 else ("", None, None, None, None, None)
        first = (query, mlp.weight, mlp.bias, *layers[0])
        return ATTEND(*rows, *first, *second, added, partition, partitions, softmax, backend)
    found, rows = _unfused_scores(rows, query, mlp, backend)
    found = found if added is None else found + added
    return *segment_pool(rows, found, partition, partitions, softmax, backend), found


def scores(rows: Rows, query: Tensor, mlp: Mlp, backend: str) -> Tensor:
    """`reference.scores`, on checked arguments."""
    if _fuses(rows, mlp, backend):
        return attend(rows, query, mlp, None, None, 0, False, backend)[2]
    return _unfused_scores(rows, query, mlp, backend)[0]


def _unfused_scores(rows: Rows, query: Tensor, mlp: Mlp, backend: str) -> tuple[Tensor, Rows]:
    if backend == "triton" and any(layer.weight.shape[1] > MAX_GPU_WIDTH for layer in mlp.layers):
        backend = fall_back(f"a hidden layer is wider than {MAX_GPU_WIDTH}")
    if backend == "reference":
        return reference.scores(rows, query, mlp), rows
    return layered.scores(rows, query, mlp, backend)
