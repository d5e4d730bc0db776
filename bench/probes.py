"""Timings from inside a fresh process, printed as JSON: `python -m bench.probes LAYER | train ARGUMENTS...`."""

import json
import sys
from contextlib import suppress
from time import perf_counter
from typing import Any
from unittest.mock import patch

WARM_UP_STEPS = 10
LAYERS = ("AttentionPooling", "TextCNN", "TextEncoder", "TargetAttention", "PartitionedAttention")


def layer(name: str) -> dict[str, float]:
    """The import of `fastrec.nn` after torch's, and then the layer's first forward and backward pass."""
    import torch

    started = perf_counter()
    from fastrec import nn

    imported = perf_counter()
    torch.manual_seed(0)  # the lengths decide which kernels run
    keys, query = torch.randn(64, 200, 64, requires_grad=True), torch.randn(64, 64)
    mask, ids = torch.arange(200) < torch.randint(201, (64, 1)), torch.randint(1000, (64, 200))
    sizes, inputs = {
        "AttentionPooling": ((64,), (keys, mask)),
        "TextCNN": ((64, 100), (keys, mask)),
        "TextEncoder": ((1000,), (ids * mask,)),
        "TargetAttention": ((64,), (query, keys, mask)),
        "PartitionedAttention": ((64, 8), (query, keys, ids % 8, mask)),
    }[name]
    module = getattr(nn, name)(*sizes)
    called = perf_counter()
    output = module(*inputs)
    (output[0] if isinstance(output, tuple) else output).sum().backward()
    return {"import": imported - started, "call": perf_counter() - called}


def train() -> dict[str, float]:
    """Run this command line. Give the time to its first step, and the share of the steps in the time after warm-up."""
    started, spans = perf_counter(), []
    from fastrec.cli import program
    from fastrec.training import Stepper

    def timed_step(*arguments: Any, step: Any = Stepper.__call__) -> Any:
        begun = perf_counter()
        loss = step(*arguments)
        spans.append((begun, perf_counter()))
        return loss

    with patch.object(Stepper, "__call__", timed_step), suppress(SystemExit):
        program()
    if len(spans) <= WARM_UP_STEPS:
        raise SystemExit(f"training ended after {len(spans)} steps")
    stepping = sum(end - begun for begun, end in spans[WARM_UP_STEPS:])
    return {"start": spans[0][0] - started, "share": stepping / (spans[-1][1] - spans[WARM_UP_STEPS - 1][1])}


if __name__ == "__main__":
    print(json.dumps(train() if sys.argv[1] == "train" else layer(sys.argv[1])))
