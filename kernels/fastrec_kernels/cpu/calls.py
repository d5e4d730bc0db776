"""Two kinds of function that keep the compile time of a large kernel down."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding
from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu.emit import intrinsic
from fastrec_kernels.cpu.jit import jit, routine

PAIR, TRIPLE = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)


def borrowing(function: Callable[..., Any]) -> Any:
    """A routine that neither makes nor returns an array, and so counts no references, which are slow to compile."""
    dispatcher = routine(function)
    dispatcher.targetoptions["_nrt"] = False
    return dispatcher


def linked(*kinds: types.Type) -> Callable[[Callable[..., None]], Any]:
    """Compile a function of these types now, and give compiled code a call to it that takes one tuple of arguments.

    Numba copies a routine into every function above it, and optimises each copy again. This one is built once.
    """

    def link(function: Callable[..., None]) -> Any:
        symbol, dispatcher = f"{function.__module__}.{function.__name__}", jit(function)
        dispatcher.compile(kinds)
        build = dispatcher.overloads[kinds]
        llvmlite.binding.add_symbol(symbol, build.library.get_pointer_to_function(build.fndesc.llvm_func_name))

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            kind = context.call_conv.get_function_type(types.none, kinds)
            callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
            context.call_conv.call_function(builder, callee, types.none, kinds, cgutils.unpack_tuple(builder, args[0]))

        call = intrinsic(lambda _, args: (types.void(types.Tuple(kinds)), generate))
        call.dispatcher = dispatcher  # owns the machine code
        return call

    return link
