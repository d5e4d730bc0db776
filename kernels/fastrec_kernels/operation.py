"""Turns a forward and a backward function into an operation that autograd and torch.compile understand."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Gradients = dict[str, Tensor]
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


@cache
def kernels(operation: str, backend: str) -> ModuleType:
    """An operation's cpu.py or gpu.py, imported on first use since Numba and Triton are slow to load."""
    return import_module(f"fastrec_kernels.{operation}.{'cpu' if backend == 'numba' else 'gpu'}")


def must_dispatch() -> bool:
    """Whether something watches the dispatcher. Otherwise calls skip it, which saves tens of microseconds."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


class Operation:
    """A differentiable operation, registered as `torch.ops.fastrec.<name>`.

    inputs: a NamedTuple class whose first field is a tensor and which has a field `backend`.
    forward(inputs): the outputs. Its tensors arrive contiguous, and for Numba in float32.
    allocate(inputs): uninitialised tensors like the outputs.
    backward(inputs, outputs, gradients, wanted): the gradients, by input name, of at least the `wanted` inputs.
        The last `private` outputs exist for it alone, and have no gradient. Other gradients are None where unused.
    """

    def __init__(
        self,
        name: str,
        inputs: Any,
        forward: Callable[[Any], tuple[Tensor, ...]],
        allocate: Callable[[Any], tuple[Tensor, ...]],
        backward: Callable[[Any, Sequence[Tensor], Sequence[Any], Sequence[str]], Gradients],
        *,
        outputs: int,
        private: int = 0,
    ) -> None:
        self._name, self._inputs, self._forward, self._backward = name, inputs, forward, backward
        self._public = outputs - private
        types = [_SCHEMA_TYPES[kind] for kind in inputs.__annotations__.values()]
        self._tensor_slots = [slot for slot, kind in enumerate(types) if kind.startswith("Tensor")]
        self._backend_slot = inputs._fields.index("backend")
        arguments = ", ".join(f"{kind} {field}" for kind, field in zip(types, inputs._fields, strict=True))

        def run(*args: Any) -> Any:
            result = self._run_forward(args)
            return result if outputs > 1 else result[0]

        def fake(*args: Any) -> Any:
            result = allocate(inputs(*args))
            return result if outputs > 1 else result[0]

        self.registered = torch.library.custom_op(
            f"fastrec::{name}", run, mutates_args=(), schema=f"({arguments}) -> ({', '.join(['Tensor'] * outputs)})"
        )
        self.registered.register_fake(fake)
        self.registered.register_autograd(self._differentiate, setup_context=self._remember)
        self._registered_backward = torch.library.custom_op(
            f"fastrec::{name}_backward",
            self._run_backward_apart,
            mutates_args=(),
            schema=f"(Tensor[] outputs, Tensor?[] gradients, int[] slots, {arguments}) -> Tensor[]",
        )
        self._registered_backward.register_fake(
            lambda outputs, gradients, slots, *args: [args[slot].new_empty(args[slot].shape) for slot in slots]
        )

        def direct(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
            result = self._run_forward(args)
            self._remember(ctx, args, result)
            return result

        methods = {"forward": staticmethod(direct), "backward": staticmethod(self._differentiate)}
        self._function: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        if must_dispatch():
            result = self.registered(*args)
            return result if isinstance(result, tuple) else (result,)
        return self._function.apply(*args) if torch.is_grad_enabled() else self._run_forward(args)

    def _prepare(self, args: Sequence[Any]) -> Any:
        args, widen = list(args), args[self._backend_slot] == "numba"
        for slot in self._tensor_slots:
            args[slot] = _plain(args[slot], widen)
        return self._inputs._make(args)

    def _run_forward(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        return _isolated(args[0], self._forward, self._prepare(args))

    def _run_backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], slots: Sequence[int], *args: Any
    ) -> list[Tensor]:
        wanted = [self._inputs._fields[slot] for slot in slots]
        outputs, gradients = ([_plain(tensor, False) for tensor in group] for group in (outputs, gradients))
        found = _isolated(args[0], self._backward, self._prepare(args), outputs, gradients, wanted)
        return [_like(args[slot], found[name]) for name, slot in zip(wanted, slots, strict=True)]

    def _run_backward_apart(self, *args: Any) -> list[Tensor]:
        """Slices of one buffer would alias each other, which a registered operation's results must not."""
        results = self._run_backward(*args)
        return [each if each.untyped_storage().nbytes() == each.nbytes else each.clone() for each in results]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[self._public :])
        ctx.save_for_backward(*(inputs[slot] for slot in self._tensor_slots), *outputs)
        ctx.options = [None if isinstance(value, Tensor) else value for value in inputs]

    def _differentiate(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"fastrec's {self._name} kernel has no second derivative (create_graph=True): "
                'run the forward pass under `with fastrec.backend("reference"):`'
            )
        args, saved, gradients = list(ctx.options), ctx.saved_tensors, gradients[: self._public]
        results: list[Tensor | None] = [None] * len(args)
        if all(gradient is None for gradient in gradients):
            return tuple(results)
        for slot, tensor in zip(self._tensor_slots, saved, strict=False):
            args[slot] = tensor
        slots = [slot for slot, needed in enumerate(ctx.needs_input_grad) if needed]
        run = self._registered_backward if must_dispatch() else self._run_backward
        found = run(list(saved[len(self._tensor_slots) :]), list(gradients), slots, *args)
        for slot, gradient in zip(slots, found, strict=True):
            results[slot] = gradient
        return tuple(results)


def _plain(tensor: Any, widen: bool) -> Any:
    if tensor is None:
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if widen and tensor.dtype != torch.float32 and tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.contiguous()


def _like(tensor: Tensor, gradient: Tensor) -> Tensor:
    """With the dtype of `tensor` and the plainest strides, on axes of size 1 too: DDP compares those."""
    if gradient.dtype != tensor.dtype:
        gradient = gradient.to(tensor.dtype, memory_format=torch.contiguous_format)
    return gradient.contiguous().view(-1).view(tensor.shape) if 1 in tensor.shape else gradient.contiguous()


def _isolated(tensor: Tensor, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with autocast off: the precision was settled before the operation began."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return function(*args)
    with torch.autocast(device, enabled=False):
        return function(*args)
