"""Runs a layer's own code and an adapter side by side, on copies of the layer, and says where they differ.

The adapter runs on the reference backend and in float64, so that an edit far below float32's noise still shows and
no kernel has to be compiled. That the kernels equal the reference is the business of `fastrec check`.
"""

import copy
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only

from fastrec.adapters.adapter import Adapter, Unsupported, require
from fastrec.adapters.swap import unswap
from fastrec_kernels.backends import backend

TABLE_ROWS = 1000  # the copies' embedding tables are cut to this size
TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-4}
# Fresh weights at each scale: trained ones may be tiny or zero, and a clamp shows only on large scores.
WEIGHT_SCALES = {torch.float64: (1.0, 3.0), torch.float32: (1.0,)}

Findings = dict[str, dict[str, Any]]  # values by name, in groups that share a scale


class _HostError(Exception):
    pass


class _KeepEverything(TorchFunctionMode):
    """Dropout drops nothing but scales as usual, so one that was added, removed or moved still changes the output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_scale_only if func is nn.functional.dropout else func)(*args, **kwargs or {})


def _scale_only(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return x * (1 / (1 - p) if p < 1 else 0) if training else x


def probe(layer: nn.Module, adapter: Adapter) -> None:
    """Raise `Unsupported` unless both give the same outputs, gradients and state, in training and in evaluation."""
    devices = {tensor.device for tensor in (*layer.parameters(), *layer.buffers())} or {torch.device("cpu")}
    require(len(devices) == 1, "it is spread over several devices")
    (device,) = devices
    require(device.type != "meta", "it is on the meta device")
    with _isolated(device):
        for dtype in (torch.float32,) if device.type == "mps" else (torch.float64, torch.float32):
            try:
                return _compare(layer, adapter, device, dtype)
            except _HostError as error:  # the layer's code may name float32
                failure = error
    raise Unsupported(f"its own code fails on the probe inputs ({failure})")


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Shield the probe from the caller's modes, and the caller's random state from the probe."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            backend("reference"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _compare(layer: nn.Module, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> None:
    def place(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    subject = _small_copy(layer).to(dtype)
    for scale in WEIGHT_SCALES[dtype]:
        _redraw(subject, scale)
        with torch.device("cpu"):
            examples = list(adapter.examples(subject))
        require(bool(examples), "the adapter has no examples")
        require(all(isinstance(each, tuple) for each in examples), "each example must be a tuple of arguments")
        for example in tree_map_only(Tensor, place, examples):
            for mode in "training", "evaluation":
                subject.train(mode == "training")
                try:
                    expected = _observe(type(subject).forward, subject, example)
                except Exception as error:
                    raise _HostError(describe(error)) from error
                name = _first_difference(expected, _observe(adapter.forward, subject, example), TOLERANCE[dtype])
                require(name is None, f"{name} differs from the adapter's in {mode} mode")


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _small_copy(layer: nn.Module) -> nn.Module:
    """A stock copy without the user's hooks, which must not fire, and without the bulk of its embedding tables."""
    memo: dict[int, Any] = {}
    for part in layer.modules():
        for hooks in part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks:
            memo[id(hooks)] = OrderedDict()
        if type(part) is nn.Embedding and (part.padding_idx or 0) < TABLE_ROWS:
            memo[id(part.weight)] = nn.Parameter(part.weight.detach()[:TABLE_ROWS].clone())
    twin = copy.deepcopy(layer, memo)
    for part in twin.modules():
        unswap(part)
        if type(part) is nn.Embedding:
            part.num_embeddings = part.weight.shape[0]
    return twin


@torch.no_grad()
def _redraw(layer: nn.Module, scale: float) -> None:
    for parameter in layer.parameters():
        if parameter.is_floating_point():
            inputs = parameter.shape[1:].numel()
            spread = scale * (inputs**-0.5 if inputs > 1 else 0.5)
            parameter.copy_(torch.randn(parameter.shape, device="cpu") * spread).requires_grad_()
    for name, buffer in layer.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.copy_(torch.rand(buffer.shape, device="cpu") + 0.5)


def _observe(forward: Callable[..., Any], subject: nn.Module, example: tuple[Any, ...]) -> Findings:
    """All that one call does: to its result, to gradients, to its arguments and to the layer."""
    layer = copy.deepcopy(subject)
    arguments = tree_map_only(Tensor, torch.clone, example)
    inputs = {f"input {i + 1}": each for i, each in enumerate(tree_flatten(arguments)[0]) if isinstance(each, Tensor)}
    # Floats that are all 0 or 1 are a mask.
    sources = {name: each for name, each in inputs.items() if each.is_floating_point() and (each * each != each).any()}
    sources = {name: each.requires_grad_() for name, each in sources.items()}
    sources |= {name: each for name, each in layer.named_parameters() if each.requires_grad}
    with _KeepEverything():
        outputs, structure = tree_flatten(forward(layer, *arguments))
    generator = torch.Generator().manual_seed(0)
    tracked = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
    seeds = [torch.randn(each.shape, generator=generator, device="cpu").to(each) for each in tracked]
    gradients = torch.autograd.grad(tracked, list(sources.values()), seeds, allow_unused=True) if tracked else ()
    return {
        "outputs": {"the form of its result": str(structure)}
        | {f"its output{f' {i + 1}' if i else ''}": each for i, each in enumerate(outputs)},
        "gradients": {f"the gradient of {name}": each for name, each in zip(sources, gradients, strict=False)},
        **{name: {f"what it leaves in {name}": value} for name, value in (inputs | _state(layer)).items()},
    }


def _state(layer: nn.Module) -> dict[str, Any]:
    """Buffers and plain attributes: an edited layer may keep its attention weights, or count its calls."""
    state: dict[str, Any] = dict(layer.named_buffers()) | dict(layer.named_parameters())
    for path, part in layer.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, list | dict | set | tuple):
                value = len(value)
            elif not isinstance(value, Tensor | int | float | str):
                value = type(value)
            state[f"{path}.{name}".lstrip(".")] = value
    return state


def _first_difference(expected: Findings, found: Findings, tolerance: float) -> str | None:
    for group, values in expected.items():
        others = found.get(group, {})
        # A gradient that is zero in theory, as of a bias before a batch norm, holds the rounding noise of the others.
        floor = 0.01 * max((_norm(each) for each in values.values() if isinstance(each, Tensor)), default=0)
        for name, value in values.items():
            if name not in others or not _agree(value, others[name], tolerance, floor):
                return name
    return None


def _norm(tensor: Tensor) -> float:
    return float(_plain(tensor).norm())


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().cpu().double()


def _agree(expected: Any, found: Any, tolerance: float, floor: float) -> bool:
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return type(expected) is type(found) and bool(expected is found or expected == found)
    if (expected.shape, expected.dtype, expected.layout) != (found.shape, found.dtype, found.layout):
        return False
    expected, found = _plain(expected), _plain(found)
    return torch.equal(expected, found) or _norm(expected - found) <= tolerance * (_norm(expected) + floor)
