"""Finds the jobs on the CPU that plain PyTorch does faster than the kernels, and hands them to `dense`.

Each function returns None to leave a call to the kernels. That includes every call with a mistake in it, so mistakes
are named in one place. Times are nanoseconds of a forward pass, measured with bench/sweep.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.nn import dense
from fastrec.nn.dice import Dice
from fastrec_kernels.backends import is_automatic
from fastrec_kernels.conv.op import pays_from_peaks
from fastrec_kernels.rows.checks import check_range

CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

# How much longer than PyTorch the kernels take to start: in inference, and with a backward pass to follow.
POOLING_START = 40e3, 80e3
CNN_START = 40e3, 60e3
ENCODER_START = 80e3, 80e3
TARGET_START = 200e3, 400e3
LAYER_START = 50e3  # for each hidden layer, where they run one at a time
QUERY_START = 100  # for each query, which they fold into the first layer

# The number of weights from which a product on full rows is faster in bfloat16 instructions, for the same two modes.
POOLING_BFLOAT16 = 2**18, 2**17
CNN_BFLOAT16 = 2**13, 2**15

_ACTIVATIONS = nn.ReLU, nn.PReLU, nn.Sigmoid, nn.SiLU, Dice


def row_nanoseconds(weight: Tensor) -> float:
    """PyTorch's time for one row's product with weight [out, ...], and a few passes over its input and output."""
    size, out = weight.numel(), weight.shape[0]
    return size / 50 + out + size / max(out, 1)


def attention_pooling(layer: Any, x: Any, mask: Any) -> Tensor | None:
    if not _is_open(x):
        return None
    proj = layer.proj
    weight = proj.weight
    if not _fits(x, mask, weight, weight.shape[1]):
        return None
    rows = x.shape[0] * x.shape[1]
    small = rows * row_nanoseconds(weight) < _in_this_mode(POOLING_START)
    if small or _bfloat16_wins(x, mask, weight, POOLING_BFLOAT16):
        return dense.attention_pooling(x, _valid(mask), weight, proj.bias, layer.query)
    return None


def text_cnn(convs: Sequence[Any], pool: str | None, x: Any, mask: Any) -> Tensor | None:
    if not (_is_open(x) and convs and pool in (None, "max")):
        return None
    weights = [conv.weight for conv in convs]
    if not all(_fits(x, mask, weight, weight.shape[1]) for weight in weights):
        return None
    small = x.shape[0] * x.shape[1] * sum(map(row_nanoseconds, weights)) < _in_this_mode(CNN_START) * len(weights)
    from_peaks = pool and torch.is_grad_enabled() and pays_from_peaks(x.shape[0] * x.shape[1], x.shape[0])
    if small or (not from_peaks and _bfloat16_wins(x, mask, weights[0], CNN_BFLOAT16)):
        return dense.text_cnn(x, _valid(mask), convs, pool)
    return None


def text_encoder(layer: Any, tokens: Any) -> Tensor | None:
    dropout = layer.dropout if layer.training else 0.0
    if not (_is_open(tokens, 2) and tokens.dtype in (torch.int64, torch.int32) and 0 <= dropout <= 1):
        return None
    (conv, *_), pool = layer.cnn.convs, layer.pool
    weight = conv.weight
    if tokens.numel() * (row_nanoseconds(weight) + row_nanoseconds(pool.proj.weight)) >= _in_this_mode(ENCODER_START):
        return None
    embedding = layer.embedding.weight
    if not (embedding.is_cpu and _fits(embedding, None, weight, weight.shape[1])):
        return None
    check_range("token ids", tokens, embedding.shape[0])
    return dense.text_encoder(tokens, embedding, conv, pool, dropout)


def target_attention(layer: Any, query: Any, keys: Any, mask: Any) -> Tensor | None:
    mlp = _small_mlp(layer, query, keys, mask, 0)
    return None if mlp is None else dense.target_attention(query, keys, _valid(mask), mlp, layer.softmax)


def partitioned_attention(layer: Any, query: Any, keys: Any, partition: Any, mask: Any) -> tuple[Tensor, ...] | None:
    mlp = _small_mlp(layer, query, keys, mask, layer.partitions)
    if mlp is None or not (isinstance(partition, Tensor) and partition.is_cpu and partition.dtype == torch.int64):
        return None
    if partition.shape not in (keys.shape[:2], (*keys.shape[:2], 1)):
        return None
    mask = _valid(mask)
    member = partition.reshape(keys.shape[0], 1, 1, -1) == torch.arange(layer.partitions, device="cpu").unsqueeze(1)
    member = member if mask is None else member & mask[:, None, None]
    if int(member.count_nonzero()) != (partition.numel() if mask is None else int(mask.count_nonzero())):
        return None  # an id is out of range
    return dense.partitioned_attention(query, keys, member, mask, mlp, layer.softmax)


def _small_mlp(layer: Any, query: Any, keys: Any, mask: Any, partitions: int) -> list[Any] | None:
    """The scorer's modules, if the job is small."""
    if not (_is_open(keys) and isinstance(query, Tensor) and query.dim() in (2, 3) and query.numel()):
        return None
    mlp, (batch, length, dim) = list(layer.mlp), keys.shape
    if len(mlp) % 2 == 0 or any(type(module) is not nn.Linear for module in mlp[::2]):
        return None
    weights, queries = [linear.weight for linear in mlp[::2]], query.numel() // dim
    statistics = any(type(module) is Dice and module.norm.training for module in mlp)
    layered = (len(weights) - 1) * (1 + statistics) if statistics or len(weights) > 3 else 0
    start = _in_this_mode(TARGET_START) + layered * LAYER_START + queries * QUERY_START
    if queries * length * (sum(map(row_nanoseconds, weights)) + partitions * (10 + dim / 20)) >= start:
        return None
    fits = _fits(keys, mask, weights[0], weights[0].shape[1] / 4) and _fits(query, None, weights[0], dim)
    if not (fits and query.is_cpu and len(query) == batch and len(weights[-1]) == 1):
        return None
    if statistics and (batch * length if mask is None else int(mask.count_nonzero())) * (queries // batch) < 2:
        return None  # which nn.BatchNorm1d refuses
    return mlp if all(type(module) in _ACTIVATIONS for module in mlp[1::2]) else None


def _is_open(x: Any, axes: int = 3) -> bool:
    """Whether this is padded input on the CPU, and the choice of its route is ours."""
    return isinstance(x, Tensor) and x.is_cpu and is_automatic() and x.dim() == axes and x.numel() > 0


def _fits(x: Tensor, mask: Any, weight: Tensor, dim: float) -> bool:
    if mask is not None and not (isinstance(mask, Tensor) and mask.is_cpu and mask.shape == x.shape[:2]):
        return False
    if x.shape[-1] != dim or not weight.is_cpu:
        return False
    if _result_dtype(x) == torch.bfloat16 and CPU_HAS_BFLOAT16:
        dtypes = (torch.float32, torch.bfloat16) if torch.is_autocast_enabled("cpu") else (torch.bfloat16,)
        return x.dtype in dtypes and weight.dtype in dtypes
    return x.dtype == weight.dtype == _result_dtype(x) == torch.float32


def _result_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _in_this_mode(pair: tuple[float, float]) -> float:
    return pair[torch.is_grad_enabled()]


def _bfloat16_wins(x: Tensor, mask: Tensor | None, weight: Tensor, least: tuple[int, int]) -> bool:
    """Padding costs PyTorch a pass to zero it, which only far larger products make up for."""
    positions, weights = x.shape[0] * x.shape[1], weight.numel() / _in_this_mode(least)
    if weights < 1 or positions < 128 or _result_dtype(x) != torch.bfloat16:
        return False
    return mask is None or int(mask.count_nonzero()) >= (0.7 if weights >= 16 else 1) * positions


def _valid(mask: Tensor | None) -> Tensor | None:
    return None if mask is None or int(mask.count_nonzero()) == mask.numel() else mask.bool()
