"""Swaps a layer by giving it a subclass of its own class.

Its parameters, children, hooks and `state_dict` stay as they are. A replaced `forward` attribute would break pickling
and `DataParallel`, and a wrapper would rename the keys.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fastrec.adapters.adapter import Adapter, Unsupported, require
from fastrec.nn import routes
from fastrec_kernels.backends import choose, is_recording

LEAST_SAVING = 20  # nanoseconds a position: on a large enough job, the kernels win at any width


def swap(layer: nn.Module, adapter: Adapter) -> None:
    parts: Any = tuple(_stock_class(part) for part in layer.modules())
    layer.__class__ = _accelerated_class(adapter, parts, _least_positions(layer, adapter))


def unswap(layer: nn.Module) -> None:
    if "_fastrec_stock" in vars(type(layer)):
        layer.__class__ = _stock_class(layer)


def argument_names(stock: type[nn.Module], adapter: Adapter) -> dict[str, str]:
    """The adapter's name for each argument of the layer's `forward`. The probe cannot try an unknown one."""
    theirs, ours = (list(inspect.signature(each).parameters.values())[1:] for each in (stock.forward, adapter.forward))
    require(
        [(each.kind, each.default) for each in theirs] == [(each.kind, each.default) for each in ours],
        f"its forward takes ({_listed(theirs)}), and the adapter ({_listed(ours)})",
    )
    return {their.name: our.name for their, our in zip(theirs, ours, strict=True)}


def is_hooked(part: nn.Module) -> bool:
    """Whether something waits for this module to be called, which a fused kernel never does."""
    hooks = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
    return bool(hooks) or "forward" in part.__dict__


def _listed(parameters: list[inspect.Parameter]) -> str:
    return ", ".join(str(each.replace(annotation=inspect.Parameter.empty)) for each in parameters)


def _stock_class(layer: nn.Module) -> type[nn.Module]:
    return getattr(type(layer), "_fastrec_stock", type(layer))


@functools.cache
def _accelerated_class(adapter: Adapter, parts: tuple[type[nn.Module], ...], least: tuple[int, int]) -> type[nn.Module]:
    stock, fused = parts[0], adapter.forward
    names, own = argument_names(stock, adapter), stock.forward

    @functools.wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        if _is_small(arguments, least[1 if torch.is_grad_enabled() else 0]):
            return own(self, *args, **kwargs)
        if _has_kernels(arguments) and _is_as_probed(self, parts) and all(k in names for k in kwargs):
            try:
                return fused(self, *args, **{names[name]: value for name, value in kwargs.items()})
            except Unsupported:
                pass
        return own(self, *args, **kwargs)

    # torch.compile limits recompilations per code object, and different layers should not share that allowance.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    members = {
        "forward": forward,
        "_fastrec_stock": stock,
        "__reduce_ex__": _reduce_to_stock,
        "__deepcopy__": _deep_copy,
        "__prepare_scriptable__": _as_stock,
        "__module__": __name__,
        "__doc__": stock.__doc__,
    }
    metaclass: Any = type(stock)
    return metaclass(stock.__name__, (stock,), members)


def _least_positions(layer: nn.Module, adapter: Adapter) -> tuple[int, int]:
    """The size of a job from which the adapter makes up for its overhead, in inference and in training."""
    weights: list[Any] = [part.weight for part in layer.modules() if type(part) in (nn.Linear, nn.Conv2d)]
    inference, training, per_position = adapter.overhead
    saved = max(sum(map(routes.row_nanoseconds, weights)) - per_position, LEAST_SAVING)
    return int(inference / saved), int(training / saved)


def _is_small(arguments: list[Any], least: int) -> bool:
    """Positions are counted in sequences [B, L, D], or in tokens [B, L]."""
    if not routes.is_automatic():
        return False
    positions = 0
    for each in arguments:
        if isinstance(each, Tensor) and each.dim() > (2 if each.is_floating_point() else 1):
            if not each.is_cpu:
                return False
            positions = max(positions, each.shape[0] * each.shape[1])
    return 0 < positions < least


def _has_kernels(arguments: list[Any]) -> bool:
    """Where fastrec would run plain PyTorch, the layer's own code runs. So an exported graph is the stock graph."""
    if is_recording() or any(isinstance(each, torch.fx.Proxy) for each in arguments):
        return False
    for each in arguments:
        if isinstance(each, Tensor):
            return choose(each.device, each.dtype if each.is_floating_point() else torch.float32) != "reference"
    return True


def _is_as_probed(layer: nn.Module, parts: tuple[type[nn.Module], ...]) -> bool:
    """False once a child is hooked or replaced, as profilers, pruning, quantisation and LoRA do."""
    children = list(layer.modules())[1:]
    if len(children) != len(parts) - 1 or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    if torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks:
        return False
    return all(
        _stock_class(child) is kind and not is_hooked(child) for child, kind in zip(children, parts[1:], strict=True)
    )


def _as_stock(layer: nn.Module) -> nn.Module:
    twin = object.__new__(_stock_class(layer))
    twin.__dict__.update(layer.__dict__)
    return twin


def _reduce_to_stock(layer: nn.Module, protocol: int) -> Any:
    # From protocol 2 on, the default recipe must name the object's real class. That of protocol 1 suits them all.
    return _as_stock(layer).__reduce_ex__(1)


def _deep_copy(layer: nn.Module, memo: dict[int, Any]) -> nn.Module:
    twin = memo[id(layer)] = object.__new__(type(layer))
    twin.__setstate__(copy.deepcopy(layer.__getstate__(), memo))
    return twin
