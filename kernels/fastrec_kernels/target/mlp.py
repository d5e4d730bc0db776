"""How the scoring MLP is described to the operations and to their kernels."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

KINDS = ("leaky", "sigmoid", "gate", "row_gate")
ROW_GATE_EPSILON = 1e-3


class Activation(NamedTuple):
    """One of `KINDS`, as `reference.activate` defines them. ReLU is a leaky, and SiLU a gate, with no parameters."""

    kind: str
    alpha: Tensor | None = None  # [H] or [1]; None stands for 0
    scale: Tensor | None = None  # [H]; None stands for 1. Gates only
    shift: Tensor | None = None  # [H]; None stands for 0. Gates only


class Moments(NamedTuple):
    """Batch statistics of a hidden layer, over all pairs of a key and a candidate. Zeros when there is none."""

    mean: Tensor  # [H]
    variance: Tensor  # [H], biased
    pairs: int | Tensor  # how many there are; a tensor wherever a graph may be recorded


class Layer(NamedTuple):
    """An activation, then a linear map. An activation that needs batch statistics is given as a function of them."""

    activation: Activation | Callable[[Moments], Activation]
    weight: Tensor  # [out, H]
    bias: Tensor  # [out]


class Mlp(NamedTuple):
    """A linear map of [q, k, q − k, q ⊙ k], then layers, of which the last has one output."""

    weight: Tensor  # [H, 4D]
    bias: Tensor  # [H]
    layers: tuple[Layer, ...]


class Dense(NamedTuple):
    """A layer as kernels get it: its activation is settled."""

    activation: Activation
    weight: Tensor
    bias: Tensor


class DenseGradient(NamedTuple):
    activation: Tensor  # [3, H]: of alpha, scale and shift. A row is read only where that parameter was given
    weight: Tensor
    bias: Tensor

    def by_name(self, layer: Dense, suffix: str = "") -> dict[str, Tensor]:
        """The gradient of each of the layer's parameters, under its name and the suffix."""
        found = {"weight" + suffix: self.weight, "bias" + suffix: self.bias}
        for row, parameter in enumerate(layer.activation[1:]):
            if parameter is not None:
                name, gradient = Activation._fields[1 + row] + suffix, self.activation[row]
                found[name] = gradient if gradient.shape == parameter.shape else gradient.sum(0, keepdim=True)
        return found


class First(NamedTuple):
    """The first layer as kernels get it, which fold the query in. Its gradients come back in this form."""

    query: Tensor  # [B, C, D]
    weight: Tensor  # [H, 4D]
    bias: Tensor  # [H]


class Drift(NamedTuple):
    """What the gradients of a layer's batch statistics add to that of its output z: constant + slope * z."""

    z: Tensor  # [pairs, H]
    constant: Tensor  # [H]
    slope: Tensor  # [H]
