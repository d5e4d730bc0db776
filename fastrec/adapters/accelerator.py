"""Finds a model's layers that have an adapter, and swaps those that pass the probe."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fastrec.adapters import din, naml
from fastrec.adapters.adapter import Adapter, Examples, Unsupported, require
from fastrec.adapters.probe import describe, probe
from fastrec.adapters.report import Entry, Report
from fastrec.adapters.swap import argument_names, is_hooked, swap, unswap

_registered: dict[type[nn.Module], Adapter] = {}


def accelerate(model: nn.Module) -> Report:
    """Make the model's attention layers and text encoders run on fastrec's kernels, in place.

    A layer is swapped only if it gives the same outputs and gradients as before on probe inputs. Parameters, buffers,
    `state_dict` keys and random state stay as they are. The report says what was swapped, what was not, and why.
    """
    restore(model)
    report, unknown = Report(), []
    for path, layer in model.named_modules():
        name = type(layer).__name__
        adapter, reasons = _try_adapters(layer)
        if adapter is not None:
            report.swapped.append(Entry(path, name, adapter.name + _note_on_hooks(layer)))
        elif reasons:
            report.kept.append(Entry(path, name, "; ".join(reasons)))
        elif "attention" in name.lower() and not type(layer).__module__.startswith("fastrec.nn"):
            unknown.append(Entry(path, name, "there is no adapter for it"))
    known = [entry.path for entry in (*report.swapped, *report.kept)]
    report.kept += [entry for entry in unknown if not any(_are_nested(entry.path, path) for path in known)]
    if not report.swapped:  # many callers never look at the report
        logging.getLogger("fastrec").warning("%s", report)
    return report


def restore(model: nn.Module) -> None:
    """Give the layers that `accelerate` swapped their own code back, in place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}: pass the model, not its trainer")
    for layer in model.modules():
        unswap(layer)


def register(layer_class: type[nn.Module], forward: Callable[..., Any], examples: Examples) -> None:
    """Teach `accelerate` a class of your own, and its subclasses. This replaces an earlier adapter for that class.

    forward(layer, ...): the layer's result from `fastrec.nn.functional`, with the arguments of the layer's `forward`.
        It may raise `Unsupported`, and the layer's own code then runs.
    examples(layer): a list of tuples of such arguments, for the probe.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module)):
        raise TypeError(f"layer_class must be a subclass of torch.nn.Module, got {layer_class!r}")
    if not (callable(forward) and callable(examples)):
        raise TypeError("forward and examples must be functions that take the layer")
    name = f"the adapter registered for {layer_class.__name__}"
    _registered[layer_class] = Adapter(name, lambda layer: isinstance(layer, layer_class), forward, examples)


def _try_adapters(layer: nn.Module) -> tuple[Adapter | None, list[str]]:
    """Swap the layer with the first adapter that fits. Returns that one, and why those before it did not."""
    own = [_registered[kind] for kind in type(layer).__mro__ if kind in _registered]
    reasons = []
    for adapter in (*own, *din.ADAPTERS, *naml.ADAPTERS):
        try:
            if not adapter.matches(layer):
                continue
            require(not isinstance(layer, torch.jit.ScriptModule), "it is TorchScript")
            require(not is_parametrized(layer), "it has a parametrization")
            require("forward" not in vars(layer), "its forward was replaced on the instance")
            argument_names(type(layer), adapter)
            probe(layer, adapter)
            swap(layer, adapter)
        except Unsupported as reason:
            reasons.append(str(reason))
        except Exception as error:  # an edited layer can fail in any way, and is then better left alone
            reasons.append(f"the probe failed ({describe(error)})")
        else:
            return adapter, reasons
    return None, reasons


def _note_on_hooks(layer: nn.Module) -> str:
    hooked = [path for path, part in layer.named_modules() if path and is_hooked(part)]
    return f", but its own code runs while {hooked[0]} has hooks" if hooked else ""


def _are_nested(first: str, second: str) -> bool:
    return all(a == b for a, b in zip(first.split("."), second.split("."), strict=False)) or "" in (first, second)
