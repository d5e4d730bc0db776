"""Adam: one fused call for the dense parameters, and only the touched rows for tables with sparse gradients."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fastrec_kernels.adam.cpu import BETA1, BETA2, EPSILON, update_rows


class Adam:
    """`torch.optim.Adam` for dense gradients. A row that a sparse gradient omits keeps its value and its moments."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.moments = {name: value.new_zeros(2, *value.shape) for name, value in self.parameters.items()}
        self.steps = {name: value.new_zeros((), dtype=torch.float32) for name, value in self.parameters.items()}
        self._split_moments = {name: moments.unbind() for name, moments in self.moments.items()}

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and drop them."""
        work = []  # (values, gradient, first moment, second moment, step count)
        gathered = []
        for name, parameter in self.parameters.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if not gradient.is_sparse:
                work.append((parameter, gradient, *self._split_moments[name], self.steps[name]))
            elif parameter.is_cpu and parameter.dtype == torch.float32:
                self._update_on_cpu(name, gradient)
            else:
                ids, row_gradients = _total_per_row(gradient)
                rows, moments = parameter.index_select(0, ids), self.moments[name].index_select(1, ids)
                work.append((rows, row_gradients, *moments.unbind(), self.steps[name]))
                gathered.append((name, ids, rows, moments))
        if work:
            values, gradients, first, second, steps = map(list, zip(*work, strict=True))
            adam(
                values, gradients, first, second, [], steps, fused=True, lr=self.learning_rate,
                beta1=BETA1, beta2=BETA2, eps=EPSILON, weight_decay=0.0, amsgrad=False, maximize=False,
            )  # fmt: skip
        for name, ids, rows, moments in gathered:
            self.parameters[name].index_copy_(0, ids, rows)
            self.moments[name].index_copy_(1, ids, moments)

    def _update_on_cpu(self, name: str, gradient: Tensor) -> None:
        table = self.parameters[name]
        tensors = table.detach(), self.moments[name], gradient._indices()[0], gradient._values().contiguous()
        values, moments, ids, rows = (tensor.numpy() for tensor in tensors)
        update_rows(values, moments, ids, rows, self.steps[name].add_(1).item(), self.learning_rate)
        torch.autograd.graph.increment_version(table)

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors: copying into them restores a checkpoint."""
        groups = {"moments": self.moments, "steps": self.steps}
        return {f"{kind}.{name}": value for kind, group in groups.items() for name, value in group.items()}


def _total_per_row(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Each listed row's id and whole gradient. A repeated id stays repeated, with the same total each time.

    `coalesce` would remove the repeats, but it makes the host wait for the GPU to learn how many rows remain.
    """
    ids, values = gradient._indices()[0], gradient._values()
    if gradient.is_coalesced():
        return ids, values.contiguous()
    one_place_of = ids.new_empty(len(gradient)).scatter_(0, ids, torch.arange(len(ids), device=ids.device))
    place = one_place_of.index_select(0, ids)
    return ids, values.new_zeros(values.shape).index_add_(0, place, values).index_select(0, place)
