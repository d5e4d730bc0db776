"""Reads a host's scoring MLP, module by module, into the form that the kernels take."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.adapters.adapter import Unsupported, require, weight_and_bias
from fastrec.nn.dice import normalised_gate
from fastrec.nn.functional import Activation, Layer, Mlp
from fastrec.nn.scorer import describe_activation
from fastrec_kernels.target.mlp import ROW_GATE_EPSILON


class _Chain:
    """Linear maps and activations in turn: two maps in a row are merged, and two activations get an identity."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.maps = [(weight, bias)]
        self.activations: list[Any] = []

    def constant(self, value: float, size: int | None = None) -> Tensor:
        bias = self.maps[-1][1]
        return bias.new_full((bias.shape[0] if size is None else size,), value)

    @property
    def ends_in_activation(self) -> bool:
        return len(self.activations) == len(self.maps)

    def linear(self, weight: Tensor, bias: Tensor) -> None:
        if not self.ends_in_activation:
            inner_weight, inner_bias = self.maps.pop()
            weight, bias = weight @ inner_weight, weight @ inner_bias + bias
        self.maps.append((weight, bias))

    def affine(self, scale: Tensor, shift: Tensor) -> None:
        self._close()
        weight, bias = self.maps.pop()
        self.maps.append(((scale[:, None] * weight).to(weight.dtype), (scale * bias + shift).to(bias.dtype)))

    def rescale(self, factor: float) -> None:
        self._close()
        weight, bias = self.maps.pop()
        self.maps.append((weight * factor, bias * factor))

    def activate(self, activation: Any) -> None:
        self._close()
        self.activations.append(activation)

    def finish(self) -> Mlp:
        self._close()
        layers = [Layer(each, *linear) for each, linear in zip(self.activations, self.maps[1:], strict=True)]
        return Mlp(*self.maps[0], tuple(layers))

    def _close(self) -> None:
        if self.ends_in_activation:
            self.maps.append((torch.diag(self.constant(1)), self.constant(0)))


def read_mlp(modules: Iterable[Any], scale: float = 1.0) -> Mlp:
    """The MLP that applies these modules in order, and multiplies the result by `scale`."""
    steps = [module for module in modules if not _does_nothing(module)]
    chain = _Chain(*weight_and_bias(steps[0]))
    for i in range(1, len(steps)):
        module = steps[i]
        if type(module) is nn.Linear:
            chain.linear(*weight_and_bias(module))
        elif _is_row_dice(module):
            _add_row_dice(chain, module, steps[i - 1])
        elif type(module) is not nn.BatchNorm1d:
            _add_activation(chain, module)
        elif i + 1 == len(steps) or not _is_row_dice(steps[i + 1]):
            _add_norm(chain, module)
    if scale != 1:
        chain.rescale(scale)
    return chain.finish()


def uses_batch_statistics(mlp: Mlp) -> bool:
    return not all(isinstance(layer.activation, Activation) for layer in mlp.layers)


def _does_nothing(module: Any) -> bool:
    if type(module) is nn.Dropout:
        require(module.p == 0 or not module.training, "fastrec has no dropout inside the scoring MLP")
        return True
    return type(module).__name__ == "Identity"


def _is_dice(module: Any) -> bool:
    """A missing attribute is slow to look up, so torch's own modules are ruled out first."""
    return not type(module).__module__.startswith("torch.nn") and isinstance(getattr(module, "alpha", None), Tensor)


def _is_row_dice(module: Any) -> bool:
    return _is_dice(module) and hasattr(module, "epsilon") and not hasattr(module, "bn")


def _add_row_dice(chain: _Chain, dice: Any, previous: Any) -> None:
    """torch-rechub's Dice normalises each row. Its kernel also applies the batch norm that comes before."""
    require(dice.epsilon == ROW_GATE_EPSILON, "its Dice has an epsilon other than the default")
    if type(previous) is nn.BatchNorm1d:
        chain.activate(normalised_gate("row_gate", dice.alpha, previous))
    else:
        chain.activate(Activation("row_gate", dice.alpha))


def _add_norm(chain: _Chain, norm: Any) -> None:
    scaling: Any = normalised_gate("row_gate", chain.constant(1, 1), norm)  # alpha = 1 leaves only the scale and shift
    if not isinstance(scaling, Activation):
        chain.activate(scaling)
    elif scaling.scale is not None and scaling.shift is not None:
        chain.affine(scaling.scale, scaling.shift)


def _add_activation(chain: _Chain, module: Any) -> None:
    kind = type(module)
    if (known := describe_activation(module)) is not None:
        chain.activate(known)
    elif kind is nn.LeakyReLU:
        chain.activate(Activation("leaky", chain.constant(module.negative_slope, 1)))
    elif kind is nn.Tanh:  # tanh(z) = 2 sigmoid(2 z) − 1
        chain.rescale(2)
        chain.activate(Activation("sigmoid"))
        chain.affine(chain.constant(2), chain.constant(-1))
    elif _is_dice(module) and hasattr(module, "bn"):
        if type(module.bn) is not nn.BatchNorm1d:
            raise Unsupported(f"its Dice normalises with {type(module.bn).__name__}")
        chain.activate(normalised_gate("gate", module.alpha.flatten(), module.bn))
    elif _is_dice(module):  # RecBole's alpha is a plain tensor, which `.to()` leaves behind
        chain.activate(Activation("gate", module.alpha.to(chain.maps[0][0])))
    else:
        raise Unsupported(f"fastrec has no {kind.__name__} inside the scoring MLP")
