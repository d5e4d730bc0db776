"""One history and many candidates on the CPU, where `fastrec_kernels.serving` runs a whole model in three calls."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrec.data.events import KeyVectors
from fastrec.models.din.batch import BatchBuilder, Candidates
from fastrec.models.din.networks import MODELS
from fastrec.models.din.options import DinOptions
from fastrec.nn.scorer import alternates, describe_activation, weight_and_bias
from fastrec_kernels.backends import choose
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.operation import kernels
from fastrec_kernels.serving.inputs import LINEAR, MAX_LAYERS, Context, Ids, Layer, Pools, as_layers
from fastrec_kernels.target.mlp import KINDS, Activation

MOST_IDLE_PAIRS = 50_000  # the kernels round the candidates up to whole vectors. So many cost what they save in calls

_NO_FLOATS, _NO_TABLE = np.empty(0, np.float32), np.empty((0, 0), np.float32)


def serve(
    model: Any, builder: BatchBuilder, keys: KeyVectors, candidates: Candidates, feature_rows: np.ndarray
) -> np.ndarray | None:
    """The logits [C] for one sample's keys, candidates [C] and feature rows [F], or None to leave them to the model.

    The weights are read in place at every call, so the model may be trained between calls.
    """
    options, table = model.options, model.item.weight
    if type(model) is not MODELS[options.model] or model.training or options.combine != "concat":
        return None
    if table.dtype != torch.float32 or choose(table.device, table.dtype) != "numba":
        return None
    if len(keys.item) * (LANES - len(candidates.item)) > MOST_IDLE_PAIRS:
        return None
    tables, pools = (_array(table), _array(model.category.weight)), _pools(options)
    if builder.options != options or (len(tables[0]), len(tables[1])) != builder.tables.sizes[:2]:
        return None  # the kernels would not check its rows
    rows = (_array(table.weight)[row] for table, row in zip(model.features, feature_rows, strict=True))
    features = np.concatenate([_NO_FLOATS, *rows])
    width = options.dim + (len(pools.members) - 1) * (2 * options.dim + options.mass) + len(features)
    scorer, head = _layers(model.attention.mlp, 4 * options.dim), _layers(model.mlp, width)
    if scorer is None or head is None:
        return None

    ids = Ids(*builder.candidates(keys.item, keys.category))
    wanted = Ids(*candidates._replace(category=builder.matching(candidates.category)))
    buckets, partition = builder.buckets(keys), builder.partition(keys)
    partition = np.zeros((len(ids.item), 1), np.uint8) if partition is None else partition
    cpu = kernels("serving", "numba")
    scored = cpu.find_scores(tables, ids, wanted, scorer, _context(model, buckets))
    return cpu.find_logits(scored, len(wanted.item), partition, pools, features, head)


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _per_unit(parameter: Tensor | None, default: float, units: int) -> np.ndarray:
    if parameter is not None and parameter.numel() == units:
        return _array(parameter)
    return np.full(units, default if parameter is None else parameter.item(), np.float32)


def _layers(mlp: nn.Sequential, width: int) -> tuple[Layer, ...] | None:
    """An MLP from `width` inputs to one output, or None if it is too deep or has been given other parts."""
    modules, layers = list(mlp), []
    if not alternates(modules) or len(modules) > 2 * MAX_LAYERS:
        return None
    for linear, module in zip(modules[::2], [*modules[1::2], None], strict=True):
        weight, bias = map(_array, weight_and_bias(linear))
        if weight.shape[1] != width:
            return None
        width, kind, parameters = len(weight), LINEAR, [_NO_FLOATS] * 3
        if module is not None:
            if not isinstance(activation := describe_activation(module), Activation):
                return None
            kind, parameters[0] = KINDS.index(activation.kind), _per_unit(activation.alpha, 0, width)
            if activation.kind == "gate":
                parameters[1:] = _per_unit(activation.scale, 1, width), _per_unit(activation.shift, 0, width)
        layers.append(Layer(weight, bias, kind, *parameters))
    return as_layers(layers) if width == 1 else None


def _context(model: Any, buckets: np.ndarray | None) -> Context:
    bonus = np.zeros(2, np.float32) if model.match is None else _array(model.match)
    if buckets is None:
        return Context(_NO_TABLE, _NO_FLOATS, _NO_TABLE, _NO_TABLE, np.empty((0, 0), np.uint8), bonus)
    context = model.context
    theta, age, category = context.theta, context.age, context.category
    by_bucket = _array(context.count) if age is None else np.concatenate([_array(context.count), _array(age)])
    by_category = _NO_TABLE if category is None else _array(category)
    return Context(_array(theta.weight), _array(theta.bias), by_bucket, by_category, buckets, bonus)


@cache
def _pools(options: DinOptions) -> Pools:
    if options.model != "dinmp":
        return Pools(np.ones((2, 1), np.bool_), options.softmax, False, options.mass)
    windows, each = (
        options.time_partitions,
        np.eye(options.time_partitions + options.category_partitions, dtype=np.bool_),
    )
    nested = np.logical_or.accumulate(each[:windows])
    if options.windows == "nested":
        pools = [nested, each[windows:]]
    else:
        pools = [nested[-1:], each] if options.whole and windows > 1 else [each]
    return Pools(np.concatenate([*pools, nested[-1:]]), options.softmax, options.weighted, options.mass)
