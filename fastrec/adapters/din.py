"""Adapters for the target attention of DeepCTR-Torch, FuxiCTR, torch-rechub and RecBole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastrec.adapters.adapter import Adapter, as_bool, example_masks, having, require, require_sequences
from fastrec.adapters.mlp import read_mlp
from fastrec.adapters.target import key_weights, pooled_keys
from fastrec.nn.costs import HOST_TARGET


def _deepctr(layer: Any, query: Tensor, keys: Tensor, keys_length: Tensor, mask: Tensor | None = None) -> Tensor:
    require_sequences(keys)
    require(query.dim() == 3 and query.shape[1] == 1, "there is not one query for each history")
    if not layer.supports_masking:
        mask = torch.arange(keys.shape[1], device=keys.device, dtype=keys_length.dtype) < keys_length.view(-1, 1)
    require(mask is not None and mask.dtype == torch.bool and mask.shape == keys.shape[:2], "the mask is unusual")
    dnn, modules = layer.local_att.dnn, []
    for i, linear in enumerate(dnn.linears):
        modules += [linear, *([dnn.bn[i]] if dnn.use_bn else []), dnn.activation_layers[i], dnn.dropout]
    attend: Any = key_weights if layer.return_score else pooled_keys
    mlp = read_mlp([*modules, layer.local_att.dense])
    return attend(query.squeeze(1), keys, mlp, mask, layer.weight_normalization)[:, None]


def _deepctr_examples(layer: Any) -> Iterator[tuple[Any, ...]]:
    for query, keys, mask in _histories(layer.local_att.dnn.linears):
        yield query[:, None], keys, mask.sum(1, keepdim=True), mask if layer.supports_masking else None


def _fuxictr(layer: Any, target: Tensor, history: Tensor, mask: Tensor | None = None) -> Tensor:
    mlp = read_mlp(layer.attention_layer.mlp)
    return pooled_keys(target, history, mlp, as_bool(mask, history), layer.use_softmax).to(history.dtype)


def _fuxictr_examples(layer: Any) -> Iterator[tuple[Any, ...]]:
    short, long = _histories(layer.attention_layer.mlp)
    yield from (short, short[:2], (*long[:2], long[2].float()))


def _rechub(layer: Any, history: Tensor, target: Tensor) -> Tensor:
    return pooled_keys(target, history, read_mlp(layer.attention.mlp), None, layer.use_softmax).to(history.dtype)


def _rechub_examples(layer: Any) -> Iterator[tuple[Any, ...]]:
    for query, keys, mask in _histories(layer.attention.mlp):
        yield keys, query
        yield keys * mask[:, :, None], query  # an edited copy may take rows of zeros for padding


def _recbole(layer: Any, queries: Tensor, keys: Tensor, keys_length: Tensor) -> Tensor:
    mask = layer.mask_mat < keys_length.unsqueeze(1)
    require(mask.shape == keys.shape[:2], "the histories do not have the layer's length")
    mlp = read_mlp([*layer.att_mlp_layers.mlp_layers, layer.dense], scale=queries.shape[-1] ** -0.5)
    attend = key_weights if layer.return_seq_weight else pooled_keys
    result = attend(queries, keys, mlp, mask, layer.softmax_stag)
    if layer.softmax_stag:  # RecBole masks with -inf, so its softmax of an empty history is NaN
        result = result.masked_fill(~mask.any(1, keepdim=True), torch.nan)
    return result[:, None]


def _recbole_examples(layer: Any) -> Iterator[tuple[Any, ...]]:
    dim, length = _key_size(layer.att_mlp_layers.mlp_layers), layer.mask_mat.shape[-1]
    shortest = 1 if layer.softmax_stag else 0  # gradients through NaN cannot be compared
    yield torch.randn(3, dim), torch.randn(3, length, dim), torch.tensor([length, shortest, (length + 1) // 2])


def _key_size(modules: Any) -> int:
    return next(module.in_features for module in modules if hasattr(module, "in_features")) // 4


def _histories(modules: Any) -> list[tuple[Tensor, Tensor, Tensor]]:
    dim = _key_size(modules)
    return [(torch.randn(len(mask), dim), torch.randn(*mask.shape, dim), mask) for mask in example_masks()]


ADAPTERS = (
    Adapter(
        "DeepCTR-Torch target attention", having("local_att.dnn.linears"), _deepctr, _deepctr_examples, HOST_TARGET
    ),
    Adapter(
        "FuxiCTR target attention",
        having("attention_layer.mlp", "use_softmax"),
        _fuxictr,
        _fuxictr_examples,
        HOST_TARGET,
    ),
    Adapter(
        "torch-rechub target attention", having("attention.mlp", "use_softmax"), _rechub, _rechub_examples, HOST_TARGET
    ),
    Adapter(
        "RecBole target attention",
        having("att_mlp_layers.mlp_layers", "mask_mat"),
        _recbole,
        _recbole_examples,
        HOST_TARGET,
    ),
)
