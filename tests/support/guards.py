"""Makes Triton's interpreter notice what it otherwise lets pass."""

import numpy as np
import torch
from triton.runtime import interpreter

import fastrec_kernels.gpu.launch  # noqa: F401  (it repairs the interpreter, which must come before the guards)

launched = set()


def guard_memory(monkeypatch):
    """Fail on any load, store or atomic outside the launch's own tensors, and on a product that no card has.

    All other memory is thereby a guard zone. Uninitialised tensors start as NaN, so unwritten outputs show too.
    """
    spans = []
    run, builder = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder

    def run_guarded(self, *args, **constants):
        tensors = [arg for arg in (*args, *constants.values()) if isinstance(arg, torch.Tensor)]
        assert all(tensor.is_contiguous() for tensor in tensors)
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        launched.add(self.fn.__name__)
        with np.errstate(all="ignore"):
            return run(self, *args, **constants)

    def guard(name, pointer_at, mask_at):
        original = getattr(builder, name)

        def guarded(self, *args, **options):
            addresses = args[pointer_at].data[args[mask_at].data.astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                assert any(start <= low and high < end for start, end in spans), f"{name} is out of bounds"
            return original(self, *args, **options)

        monkeypatch.setattr(builder, name, guarded)

    dot, new_empty, empty_like = builder.create_dot, torch.Tensor.new_empty, torch.empty_like

    def dot_guarded(self, a, b, *rest):
        assert min(*a.data.shape, *b.data.shape) >= 16
        return dot(self, a, b, *rest)

    def poison(tensor):
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -12345)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_guarded)
    monkeypatch.setattr(builder, "create_dot", dot_guarded)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: poison(new_empty(*args, **options)))
    monkeypatch.setattr(torch, "empty_like", lambda *args, **options: poison(empty_like(*args, **options)))
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)
