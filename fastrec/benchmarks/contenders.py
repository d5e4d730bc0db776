"""Makes contenders of modules, so that all of them are called in the same way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.benchmarks.case import Contender, Outputs, Setup
from fastrec.benchmarks.results import COMPILED, FASTREC, REFERENCE
from fastrec_kernels.backends import backend


def compiled(function: Callable[..., Any], setup: Setup, dynamic: bool | None = False) -> Callable[..., Any]:
    """`torch.compile`, imported at the first call.

    CUDA graphs stay off: they would copy gigabytes of input into their own buffers at every call, and hide memory.
    """
    mode = "max-autotune-no-cudagraphs" if setup.device.type == "cuda" and setup.autotune else None
    build = cache(lambda: torch.compile(function, mode=mode, dynamic=dynamic))
    return lambda *args, **kwargs: build()(*args, **kwargs)


def backend_of(role: str) -> AbstractContextManager[None]:
    return backend("reference") if role == REFERENCE else nullcontext()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Set every rate to zero. Eval mode would also change which code runs."""
    rates = [
        (part, name, rate)
        for part in model.modules()
        for name, rate in vars(part).items()
        if isinstance(rate, float) and ("dropout" in name or (name == "p" and isinstance(part, nn.Dropout)))
    ]
    for part, name, _ in rates:
        setattr(part, name, 0.0)
    try:
        yield
    finally:
        for part, name, rate in rates:
            setattr(part, name, rate)


def layer_contenders(
    setup: Setup,
    layer: nn.Module,
    baselines: Mapping[str, nn.Module],
    inputs: Mapping[str, Tensor | None],
    output_shape: Sequence[int],
    *,
    training: bool,
    dropout: bool = False,
    comparable: bool = True,
) -> list[Contender]:
    """fastrec's layer, each baseline eager and compiled, and the layer on the reference backend.

    Each module is called with `inputs` in order, and names its parameters as the layer does. In training a call also
    finds the gradient of every parameter and floating-point input. With `dropout`, outputs are compared without it,
    and the eager form vouches for the compiled one. Baselines that are not `comparable` compute something else.
    """
    arguments = tuple(inputs.values())
    floats = {name: x for name, x in inputs.items() if x is not None and x.is_floating_point()}
    for tensor in floats.values():
        tensor.requires_grad_(training)
    d_output = setup.randn(*output_shape).to(setup.dtype) if training else None

    def contender(name: str, role: str, module: nn.Module, forward: Callable[..., Any]) -> Contender:
        module.to(setup.device, setup.storage).train(training)
        sources: dict[str, Tensor] = floats | dict(module.named_parameters()) if training else {}
        names, tensors = [f"d_{source}" for source in sources], list(sources.values())

        def run() -> Outputs:
            with backend_of(role), torch.set_grad_enabled(training):
                with setup.autocast():
                    output = forward(*arguments)
                output = output[0] if isinstance(output, tuple) else output
                gradients = torch.autograd.grad(output, tensors, d_output) if training else ()
            return {"output": output.detach(), **dict(zip(names, gradients, strict=True))}

        def outputs() -> Outputs:
            with without_dropout(module) if dropout else nullcontext():
                return run()

        warm_ups = int(dropout)  # otherwise the comparison has made this very call
        return Contender(name, role, run, outputs, sum(x.nbytes for x in tensors), warm_ups)

    contenders = [contender(FASTREC, FASTREC, layer, layer)]
    for role, module in baselines.items():
        eager = contender(role, role, module, module)
        fused = contender(role + COMPILED, role, module, compiled(module, setup))
        contenders.append(eager if comparable else replace(eager, outputs=None))
        contenders.append(fused if comparable and not dropout else replace(fused, outputs=None))
    return [*contenders, contender(REFERENCE, REFERENCE, layer, layer)]
