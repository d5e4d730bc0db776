"""Turns a forward and a backward function into an operation that autograd and torch.compile understand."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastrec_kernels.backends import without_autocast

Gradients = dict[str, Tensor]
_HALVES = torch.float16, torch.bfloat16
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
    forward(inputs): the outputs. It runs with autograd and autocast off, on contiguous tensors, for Numba in float32.
    allocate(inputs): uninitialised tensors like the outputs.
    backward(inputs, outputs, gradients, wanted): the gradients, by input name, of at least the `wanted` inputs.
        The last `private` outputs exist for it alone, and have no gradient. Other gradients are None where unused.
    share(inputs): optional. Tensors in which forward may leave work for backward, which both then get as further
        arguments. Only an eager call has them, so their sizes may depend on the data.
    """

    def __init__(
        self,
        name: str,
        inputs: Any,
        forward: Callable[..., tuple[Tensor, ...]],
        allocate: Callable[[Any], tuple[Tensor, ...]],
        backward: Callable[..., Gradients],
        *,
        outputs: int,
        private: int = 0,
        share: Callable[[Any], tuple[Tensor, ...]] | None = None,
    ) -> None:
        self._name, self._inputs, self._forward, self._backward = name, inputs, forward, backward
        self._outputs, self._public, self._share = outputs, outputs - private, share
        types = [_SCHEMA_TYPES[kind] for kind in inputs.__annotations__.values()]
        self._tensor_slots = [slot for slot, kind in enumerate(types) if kind.startswith("Tensor")]
        self._backend_slot = inputs._fields.index("backend")
        arguments = ", ".join(f"{kind} {field}" for kind, field in zip(types, inputs._fields, strict=True))

        def run(*args: Any) -> Any:
            with torch.no_grad():
                result = _isolated(self._forward, self._prepare(args))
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

        methods = {"forward": staticmethod(self._run_directly), "backward": staticmethod(self._differentiate)}
        self._function: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        if must_dispatch():
            result = self.registered(*args)
            return result if isinstance(result, tuple) else (result,)
        return self._function.apply(*args) if torch.is_grad_enabled() else _isolated(self._forward, self._prepare(args))

    def _prepare(self, args: Sequence[Any]) -> Any:
        args, widen = list(args), args[self._backend_slot] == "numba"
        for slot in self._tensor_slots:
            if (tensor := args[slot]) is not None:
                args[slot] = (tensor.float() if widen and tensor.dtype in _HALVES else tensor).contiguous()
        return self._inputs._make(args)

    def _run_directly(self, ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        inputs = self._prepare(args)
        shared = self._share(inputs) if self._share and any(ctx.needs_input_grad) else ()
        result = _isolated(self._forward, inputs, *shared)
        self._remember(ctx, args, result, shared)
        return result

    def _run_backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Any], slots: Sequence[int], args: Any, *shared: Tensor
    ) -> list[Tensor]:
        fields = self._inputs._fields
        wanted, outputs = [fields[slot] for slot in slots], [each.contiguous() for each in outputs]
        gradients = [None if each is None else each.contiguous() for each in gradients]
        found = _isolated(self._backward, self._prepare(args), outputs, gradients, wanted, *shared)
        return [_like(args[slot], found[fields[slot]]) for slot in slots]

    def _run_backward_apart(self, outputs: Any, gradients: Any, slots: Any, *args: Any) -> list[Tensor]:
        """Slices of one buffer would alias each other, which a registered operation's results must not."""
        with torch.no_grad():
            results = self._run_backward(outputs, gradients, slots, args)
        return [each if each.untyped_storage().nbytes() == each.nbytes else each.clone() for each in results]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any, shared: Sequence[Tensor] = ()) -> None:
        outputs, options, tensors = output if isinstance(output, tuple) else (output,), list(inputs), []
        for slot in self._tensor_slots:
            tensors.append(options[slot])
            options[slot] = None
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[self._public :])
        ctx.save_for_backward(*tensors, *outputs, *shared)
        ctx.options = options

    def _differentiate(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"fastrec's {self._name} kernel has no second derivative (create_graph=True): "
                'run the forward pass under `with fastrec.backend("reference"):`'
            )
        args, saved, gradients = list(ctx.options), iter(ctx.saved_tensors), gradients[: self._public]
        results: list[Tensor | None] = [None] * len(args)
        if gradients[0] is None and all(gradient is None for gradient in gradients):
            return tuple(results)
        for slot in self._tensor_slots:
            args[slot] = next(saved)
        outputs, needed = list(islice(saved, self._outputs)), ctx.needs_input_grad
        slots = [slot for slot in self._tensor_slots if needed[slot]]
        if must_dispatch():
            found = self._registered_backward(outputs, list(gradients), slots, *args)
        else:
            found = self._run_backward(outputs, gradients, slots, args, *saved)
        for slot, gradient in zip(slots, found, strict=True):
            results[slot] = gradient
        return tuple(results)


def _like(tensor: Tensor, gradient: Tensor) -> Tensor:
    """With the dtype of `tensor` and the plainest strides, on axes of size 1 too: DDP compares those."""
    if gradient.dtype != tensor.dtype:
        gradient = gradient.to(tensor.dtype, memory_format=torch.contiguous_format)
    gradient = gradient.contiguous()
    return gradient if gradient.stride() == tensor.stride() else gradient.view(-1).view(tensor.shape)


def _isolated(function: Callable[..., Any], inputs: Any, *args: Any) -> Any:
    """Call `function` with autocast off: the precision was settled before the operation began."""
    device = "cuda" if inputs[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return function(inputs, *args)
    return without_autocast(device, function, inputs, *args)
