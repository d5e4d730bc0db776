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
from fastrec.adapters.sizing import Sizes, is_faster_in_host, sizes_of
from fastrec_kernels.backends import choose, is_recording


def swap(layer: nn.Module, adapter: Adapter) -> None:
    parts: Any = tuple(map(_stock_class, [layer, *_descendants(layer)]))
    layer.__class__ = _accelerated_class(adapter, parts, sizes_of(layer))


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


def _descendants(layer: nn.Module) -> list[Any]:
    """`modules()` builds every name, and takes five times as long."""
    found = [child for child in layer._modules.values() if child is not None]
    return found + [part for child in found if child._modules for part in _descendants(child)]


def _stock_class(layer: nn.Module) -> type[nn.Module]:
    return getattr(type(layer), "_fastrec_stock", type(layer))


@functools.cache
def _accelerated_class(adapter: Adapter, parts: tuple[type[nn.Module], ...], sizes: Sizes) -> type[nn.Module]:
    stock, fused = parts[0], adapter.forward
    names, own = argument_names(stock, adapter), stock.forward

    @functools.wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        if adapter.costs is not None and is_faster_in_host(adapter.costs, sizes, self.training, arguments):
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
    children = _descendants(layer)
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
