"""How far a backend's outputs and gradients lie from float64, beside how far plain PyTorch's do."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrec_kernels.backends import backend
from fastrec_kernels.rows import Rows

# Allowed beyond twice plain PyTorch's own error. The 16-bit ones are one rounding step.
FLOORS = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# About how far rounding moves a sum of order 1, such as a ReLU's input.
ROUNDING = {torch.float32: 2**-21, torch.float16: 2**-12, torch.bfloat16: 2**-9}


class Call(NamedTuple):
    """A layer and its keyword arguments."""

    layer: nn.Module
    arguments: dict[str, Any]

    def to(self, device: torch.device | str, dtype: torch.dtype) -> "Call":
        """A copy, whose floating-point arguments, other than the mask, take gradients."""

        def move(name: str, value: Any) -> Any:
            if isinstance(value, Rows):
                return Rows(*(move(name, field) for field in value))
            if not isinstance(value, Tensor):
                return value
            if name == "mask" or not value.is_floating_point():
                return value.to(device)
            return value.detach().to(device, dtype, copy=True).requires_grad_()

        arguments = {name: move(name, value) for name, value in self.arguments.items()}
        return Call(deepcopy(self.layer).to(device, dtype), arguments)


class Error(NamedTuple):
    """Relative to the norm of the float64 result."""

    found: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.found <= self.allowed  # never for NaN


Forward = Callable[..., Any]  # (layer, **arguments)


def results(call: Call, forward: Forward = nn.Module.__call__) -> dict[str, Tensor]:
    """Every output, gradient and buffer by name, after one forward and backward pass."""
    outputs = forward(call.layer, **call.arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves: dict[str, Tensor] = dict(call.layer.named_parameters())
    for name, value in call.arguments.items():
        if isinstance(value, Tensor | Rows):
            leaves[name] = value.values if isinstance(value, Rows) else value
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    generator = torch.Generator().manual_seed(0)
    # Rounded to few bits, so that they are the same in every precision.
    upstream = [(torch.randn(out.shape, generator=generator) * 8).round().div(8).to(out) for out in outputs]
    ends, starts = zip(
        *((out, up) for out, up in zip(outputs, upstream, strict=True) if out.requires_grad), strict=True
    )
    gradients = torch.autograd.grad(ends, list(leaves.values()), starts, materialize_grads=True)
    found = {f"output {i}": out for i, out in enumerate(outputs)} | dict(call.layer.named_buffers())
    found |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in found.items()}


def errors(
    call: Call, name: str, device: torch.device | str, dtype: torch.dtype, oracle: Forward = nn.Module.__call__
) -> dict[str, Error]:
    """Run the call on the backend `name`, and judge it by `oracle`, which runs under the reference backend."""
    call = call.to("cpu", dtype)
    with backend("reference"):
        exact, plain = results(call.to(device, torch.float64), oracle), results(call.to(device, dtype), oracle)
    with backend(name):
        found = results(call.to(device, dtype))
    largest = max(float(tensor.double().norm()) for tensor in exact.values())
    moved = cache(lambda sign: _with_biases_moved(call.to(device, torch.float64), sign * ROUNDING[dtype], oracle))
    judged = {}
    for key, truth in exact.items():
        if found[key].shape != truth.shape:
            raise AssertionError(f"{key} has shape {list(found[key].shape)}, not {list(truth.shape)}")
        size = float(truth.double().norm())
        # Some gradients cancel to zero, as that of a bias under a softmax does. They have no size of their own.
        size = size if size > 1e-9 * largest else largest or 1.0
        ours, theirs = (float((each[key].double() - truth).norm()) / size for each in (found, plain))
        judged[key] = Error(ours, 2 * theirs + FLOORS[dtype])
        if not judged[key].passes:
            # A ReLU's input within rounding of 0 may fall on either side, and a whole term of the gradients with it,
            # where plain PyTorch was lucky. Such terms are all that moving the biases both ways does not cancel.
            undecided = float((moved(1)[key] + moved(-1)[key] - 2 * truth).double().norm()) / size
            judged[key] = Error(ours, max(2 * theirs, undecided) + FLOORS[dtype])
    return judged


def _with_biases_moved(call: Call, step: float, oracle: Forward) -> dict[str, Tensor]:
    for name, parameter in call.layer.named_parameters():
        if name.endswith("bias"):
            parameter.detach().add_(step)
    with backend("reference"):
        return results(call, oracle)
