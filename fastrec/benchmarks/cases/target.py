"""TargetAttention and PartitionedAttention."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from fastrec.benchmarks.baselines.target import (
    FoldedPartitionedAttention,
    FoldedTargetAttention,
    PaddedPartitionedAttention,
    PaddedTargetAttention,
)
from fastrec.benchmarks.case import Case, Setup, Workload
from fastrec.benchmarks.cases.text import labels, passes
from fastrec.benchmarks.contenders import layer_contenders
from fastrec.benchmarks.inputs import FULL, REAL_FILL, REAL_SKEW, draw_mask
from fastrec.benchmarks.results import STANDARD, TUNED, Target
from fastrec.nn import PartitionedAttention, TargetAttention

TINY = {"batch": 5, "length": 12, "dim": 16, "hidden": (16, 8)}


def scorer_operations(pairs: float, dim: int, hidden: Sequence[int]) -> float:
    """Forward, with the first layer folded, and the weighted sum."""
    return 2 * pairs * (sum(width * out for width, out in pairwise([dim, *hidden, 1])) + dim)


def target_attention(
    setup: Setup,
    *,
    training: bool,
    dim: int,
    hidden: Sequence[int],
    candidates: int,
    activation: str,
    softmax: bool,
    partitions: int = 0,
    **lengths: Any,
) -> Workload:
    """With `partitions`, the layer is PartitionedAttention."""
    mask = draw_mask(setup, **lengths)
    query = (
        setup.randn(len(mask), dim) if candidates == 1 and not partitions else setup.randn(len(mask), candidates, dim)
    )
    inputs, shape = {"query": query, "keys": setup.randn(*mask.shape, dim)}, tuple(query.shape)
    layer: Any
    baselines: dict[str, nn.Module]
    if partitions:
        layer = PartitionedAttention(dim, partitions, hidden, activation, softmax)
        baselines = {STANDARD: PaddedPartitionedAttention(layer), TUNED: FoldedPartitionedAttention(layer)}
        inputs["partition"] = torch.randint(partitions, (*mask.shape, 1), device=setup.device)
        shape = (len(mask), candidates, partitions, dim)
    else:
        layer = TargetAttention(dim, hidden, activation, softmax)
        baselines = {STANDARD: PaddedTargetAttention(layer), TUNED: FoldedTargetAttention(layer)}
    inputs["mask"] = mask
    rows = int(mask.sum())
    same = not (training and activation == "dice" and rows < mask.numel())
    contenders = layer_contenders(setup, layer, baselines, inputs, shape, training=training, comparable=same)
    operations = passes(training) * scorer_operations(rows * candidates, dim, hidden)
    moved = (rows + training * (rows + mask.numel())) * dim * setup.storage.itemsize
    note = "" if same else "The padded baselines' batch statistics include padding, so their outputs are not compared."
    return Workload(contenders, rows, "keys", operations, moved, note)


def target_case(
    batch: int, length: int, fill: float, *targets: Target, training: bool = True, dice: bool = False
) -> Case:
    name_end, title_end = labels(training, fill)
    layer = {"dim": 64, "hidden": (80, 40), "activation": "dice" if dice else "prelu", "softmax": True}
    shape = {"batch": batch, "length": length, "candidates": 1, **layer, "fill": fill, "skew": REAL_SKEW}
    return Case(
        f"{'dice' if dice else 'target'}-{name_end}-{length}",
        f"TargetAttention{' with Dice' * dice}, {'long' if length > 50 else 'short'} histories, {title_end}",
        target_attention,
        shape | {"training": training},
        TINY,
        targets,
        default=fill != FULL and (length > 50 or (training and not dice)),
        compiles=(STANDARD, TUNED),
        graph=f"target-{length}-{training}-{dice}",
    )


def partitioned_case(batch: int) -> Case:
    like = target_case(batch, 1000, REAL_FILL)
    shape = {**like.shape, "dim": 32, "candidates": 2, "partitions": 8}
    title = "PartitionedAttention, long histories, training, with padding"
    return replace(like, name="partitioned-train-real", title=title, shape=shape, default=False, graph="")


def _speeds(standard: float, tuned: float) -> tuple[Target, Target]:
    return Target("speed", standard), Target("speed", tuned, TUNED)


def cases(gpu: bool) -> list[Case]:
    if gpu:
        return [target_case(4096, 1000, REAL_FILL, *_speeds(5, 2), Target("memory", 0.1)), partitioned_case(2048)]
    found = []
    for batch, length in (1024, 50), (256, 1000):
        memory = [Target("memory", 0.04)] if length == 1000 else []
        found += [
            target_case(batch, length, FULL, *_speeds(6, 2.5), *memory, training=False),
            target_case(batch, length, REAL_FILL, *_speeds(12, 5), *memory, training=False),
            target_case(batch, length, FULL, *_speeds(5, 2), *memory),
            target_case(batch, length, REAL_FILL, *_speeds(10, 4), *memory),
            target_case(batch, length, FULL, Target("speed", 4), dice=True),
            target_case(batch, length, REAL_FILL, Target("speed", 8), dice=True),
        ]
    return [*found, partitioned_case(128)]
