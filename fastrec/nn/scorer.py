"""From the modules of a scoring MLP to the description that the functional forms take."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from fastrec.nn.dice import Dice
from fastrec_kernels.target.mlp import Activation, Layer, Mlp

ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda width: nn.ReLU(),
    "prelu": nn.PReLU,
    "sigmoid": lambda width: nn.Sigmoid(),
    "silu": lambda width: nn.SiLU(),
    "dice": Dice,
}
# By `forward`, since a subclass that has its own is not its parent.
_DESCRIPTIONS: dict[Any, Callable[[Any], Any]] = {
    nn.ReLU.forward: lambda module: Activation("leaky"),
    nn.PReLU.forward: lambda module: Activation("leaky", module.weight),
    nn.Sigmoid.forward: lambda module: Activation("sigmoid"),
    nn.SiLU.forward: lambda module: Activation("gate"),
    Dice.forward: lambda module: module.activation(),
}


def is_activation(module: nn.Module) -> bool:
    """Whether it is one of `ACTIVATIONS`."""
    return type(module).forward in _DESCRIPTIONS


def describe_activation(module: nn.Module) -> Any:
    """None for any other module."""
    return _DESCRIPTIONS[type(module).forward](module) if is_activation(module) else None


def describe(mlp: Iterable[nn.Module]) -> Mlp:
    modules, layers = list(mlp), []
    if not alternates(modules):
        raise TypeError("mlp must alternate between nn.Linear and an activation, and end in nn.Linear")
    for i in range(1, len(modules), 2):
        if (activation := describe_activation(modules[i])) is None:
            name = type(modules[i]).__name__
            raise TypeError(f"the kernels have no {name} activation: use one of {', '.join(ACTIVATIONS)}")
        layers.append(Layer(activation, *weight_and_bias(modules[i + 1])))
    return Mlp(*weight_and_bias(modules[0]), tuple(layers))


def alternates(modules: list[Any]) -> bool:
    return len(modules) % 2 == 1 and all(type(module).forward is nn.Linear.forward for module in modules[::2])


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor]:
    """Zeros stand for a bias that the module lacks."""
    weight, bias = module.weight, module.bias
    return weight, weight.new_zeros(weight.shape[0]) if bias is None else bias
