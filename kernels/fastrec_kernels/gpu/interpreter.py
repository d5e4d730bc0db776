"""Makes Triton's interpreter (TRITON_INTERPRET=1) compute what a card would."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def repair() -> None:
    builder: Any = interpreter.InterpreterBuilder
    dot, cast, patch_tensor = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor

    def widen(handle: Any) -> Any:
        """bfloat16 is held as raw uint16, and those integers would be multiplied."""
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def round_to_nearest(self: Any, handle: Any, kind: Any) -> Any:
        """The stock cast to bfloat16 truncates."""
        if kind.scalar != tl.bfloat16 or handle.dtype.scalar == tl.bfloat16:
            return cast(self, widen(handle), kind)
        bits = torch.from_numpy(handle.data.astype(np.float32)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    def allow_loop_bounds(tensor: Any, scope: Any) -> None:
        """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    builder.cast_impl = round_to_nearest
    interpreter._patch_lang_tensor = allow_loop_bounds
