"""What an adapter is, and the few checks that all of them make."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrec.nn import scorer
from fastrec.nn.costs import Costs

Examples = Callable[[Any], Iterable[tuple[Any, ...]]]


class Unsupported(Exception):
    """An option or input that an adapter lacks. The layer's own code runs, so raise it before changing any state."""


class Adapter(NamedTuple):
    name: str
    matches: Callable[[Any], bool]  # whether a layer looks like this adapter's; the probe decides whether it is
    forward: Callable[..., Any]  # takes the layer, then the arguments of the layer's own `forward`
    examples: Examples  # tuples of such arguments, for the probe
    costs: Costs | None = None  # with them, a job on the CPU that the host ends sooner stays with the host


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def having(*paths: str) -> Callable[[Any], bool]:
    """Recognise a layer by its attributes, since copies of a class get other names and modules."""

    def has(owner: Any, path: str) -> bool:
        first, _, rest = path.partition(".")
        return hasattr(owner, first) and (not rest or has(getattr(owner, first), rest))

    return lambda layer: all(has(layer, path) for path in paths)


def weight_and_bias(module: Any, kind: type[nn.Module] = nn.Linear) -> tuple[Tensor, Tensor]:
    if type(module) is not kind:
        raise Unsupported(f"it has a {type(module).__name__} where a plain {kind.__name__} is expected")
    return scorer.weight_and_bias(module)


def require_sequences(x: Tensor, dims: int = 3) -> None:
    require(x.dim() == dims and x.numel() > 0, "the input is empty, or not a batch of sequences")


def as_bool(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The mask of x [B, L, D]. Hosts multiply by theirs, so one that holds more than 0 and 1 is a weighting."""
    if mask is None:
        return None
    require(mask.shape == x.shape[:2], "the mask is broadcast")
    if mask.dtype == torch.bool:
        return mask
    require(not torch.compiler.is_compiling(), "a compiled graph cannot look at the mask's values")
    valid = mask != 0
    require(not mask.requires_grad and bool((mask == valid).all()), "the mask holds weights")
    return valid


def example_masks() -> list[Tensor]:
    """Masks with holes, one full and one empty sequence. The second is longer than the usual cuts of a history."""
    masks = [torch.rand(5, 7) < 0.6, torch.rand(3, 130) < 0.6]
    for mask in masks:
        mask[0], mask[1] = True, False
    return masks
