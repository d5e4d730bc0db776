"""From the gradients that kernels return to those of the MLP's parameters."""

from fastrec_kernels.operation import Gradients
from fastrec_kernels.target.mlp import Dense, DenseGradient


def name_gradients(layer: Dense, d_layer: DenseGradient, suffix: str = "") -> Gradients:
    found = {f"weight{suffix}": d_layer.weight, f"bias{suffix}": d_layer.bias}
    for row, name in enumerate(("alpha", "scale", "shift")):
        parameter = getattr(layer.activation, name)
        if parameter is not None:
            found[name + suffix] = d_layer.activation[row].sum_to_size(parameter.shape)
    return found
