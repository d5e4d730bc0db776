"""A Numba type for one register of float32, with operators, so that a kernel reads as its mathematics.

    for j in range(0, width, LANES):
        store(y, (i, j), maximum(load(x, (i, j)) * scale + load(bias, j), 0))

Scalars are broadcast. Comparisons give a mask for `where`. The last axis of an array must be contiguous.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable
from numba.np.arrayobj import populate_array

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import intrinsic
from fastrec_kernels.cpu.host import LANES

Vector = Any  # for annotations: the type exists only in compiled code


class _Register(types.Type):
    """One of the two types below."""


vector, mask = _Register("fastrec.vector"), _Register("fastrec.mask")


@register_model(_Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Register) -> None:
        super().__init__(manager, kind, emit.FLOATS if kind == vector else emit.BITS)


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        value if isinstance(kind, _Register) else emit.splat(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _lanewise(instructions: Callable[..., Any]) -> Callable[..., Any]:
    """A code generator that broadcasts the scalar arguments and calls `instructions(builder, *vectors)`."""
    return lambda context, builder, signature, args: instructions(
        builder, *_as_vectors(context, builder, signature.args, args)
    )


def _define_operator(function: Any, result: _Register, instructions: Callable[..., Any]) -> None:
    def infer(left: Any, right: Any) -> _Register | None:
        numeric = all(kind == vector or isinstance(kind, types.Number) for kind in (left, right))
        return result if numeric and vector in (left, right) else None

    type_callable(function)(lambda context: infer)
    for operands in (_Register, _Register), (_Register, types.Number), (types.Number, _Register):
        lower_builtin(function, *operands)(_lanewise(instructions))


def _define_arithmetic(name: str, instruction: str) -> None:
    for function in getattr(operator, name), getattr(operator, "i" + name):
        _define_operator(function, vector, lambda builder, a, b: getattr(builder, instruction)(a, b, flags=emit.FUSE))


def _define_comparison(function: Any, symbol: str) -> None:
    _define_operator(function, mask, lambda builder, a, b: builder.fcmp_ordered(symbol, a, b))


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_arithmetic(_name, _instruction)
for _name, _symbol in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="):
    _define_comparison(getattr(operator, _name), _symbol)
_define_operator(operator.ne, mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))
type_callable(operator.neg)(lambda context: lambda value: vector if value == vector else None)
lower_builtin(operator.neg, _Register)(_lanewise(lambda builder, value: builder.fneg(value)))


@register_jitable
def padded(width: int) -> int:
    """`width`, rounded up to whole vectors."""
    return -(-width // LANES) * LANES


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The scalar in every lane."""
    return vector(value), _lanewise(lambda builder, value: value)


@intrinsic
def where(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    return vector(mask, chosen, otherwise), _lanewise(lambda builder, *args: builder.select(*args))


def _larger(builder: Any, value: Any, floor: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


@intrinsic
def maximum(_: Any, value: Any, floor: Any) -> Any:
    """The larger of the two. A NaN in `value` is kept, and one in `floor` is ignored."""
    return vector(value, floor), _lanewise(_larger)


@intrinsic
def minimum(_: Any, value: Any, ceiling: Any) -> Any:
    """The smaller of the two. A NaN in `value` is kept, and one in `ceiling` is ignored."""
    return vector(value, ceiling), _lanewise(
        lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a)
    )


def _fold(combine: Callable[..., Any]) -> Callable[..., Any]:
    def instructions(builder: Any, value: Any) -> Any:
        for step in reversed(range(LANES.bit_length() - 1)):
            partners = [lane ^ (1 << step) for lane in range(LANES)]
            value = combine(builder, value, emit.shuffle(builder, value, value, partners))
        return builder.extract_element(value, emit.INT(0))

    return _lanewise(instructions)


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""
    return types.float32(vector), _fold(lambda builder, a, b: builder.fadd(a, b, flags=emit.FUSE))


@intrinsic
def largest(_: Any, value: Any) -> Any:
    """The largest lane. A NaN may be ignored."""
    return types.float32(vector), _fold(_larger)


@intrinsic
def lane_numbers(_: Any) -> Any:
    """0, 1, ..., LANES - 1. `lane_numbers() < count` masks the first lanes."""
    return vector(), lambda *_: emit.FLOATS([float(lane) for lane in range(LANES)])


@intrinsic
def low_bits_as_exponent(_: Any, value: Any) -> Any:
    """2 ** (n - 127), where n is the integer in the lowest eight bits of each lane."""

    def instructions(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, emit.INTS), emit.INTS([23] * LANES)), emit.FLOATS)

    return vector(vector), _lanewise(instructions)


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """The pointer to `array[at]`, and the number of elements from there to the end of the last axis."""
    kind, at_kind = signature.args[:2]
    array = context.make_array(kind)(context, builder, args[0])
    is_tuple = isinstance(at_kind, types.BaseTuple)
    parts = zip(cgutils.unpack_tuple(builder, args[1]), at_kind, strict=True) if is_tuple else [(args[1], at_kind)]
    at = [context.cast(builder, value, part_kind, types.intp) for value, part_kind in parts]
    left = builder.sub(builder.extract_value(array.shape, kind.ndim - 1), at[-1])
    return cgutils.get_item_pointer(context, builder, kind, array, at), left


def _is_position(array: Any, at: Any) -> bool:
    axes = len(at) if isinstance(at, types.BaseTuple) else 1
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.ndim == axes


def _loader(clipped: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, left = _locate(context, builder, signature, args)
        return emit.load(builder, pointer, left if clipped else None)

    return intrinsic(lambda _, array, at: (vector(array, at), generate) if _is_position(array, at) else None)


def _storer(clipped: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, left = _locate(context, builder, signature, args)
        (value,) = _as_vectors(context, builder, signature.args[2:], args[2:])
        emit.store(builder, pointer, value, left if clipped else None)

    return intrinsic(
        lambda _, array, at, value: (types.void(array, at, value), generate) if _is_position(array, at) else None
    )


# load(array, at) and store(array, at, value) stop at the end of the last axis: lanes past it read as zero.
load, store = _loader(clipped=True), _storer(clipped=True)
# These leave that check out, for arrays whose width is a multiple of LANES.
load_whole, store_whole = _loader(clipped=False), _storer(clipped=False)


@intrinsic
def buffer(_: Any, rows: Any, width: Any) -> Any:
    """Uninitialised float32 [rows, width] that starts on a cache line. A vector across two lines costs two loads."""
    kind = types.Array(types.float32, 2, "C")

    def generate(context: Any, builder: Any, signature: Any, shape: Any) -> Any:
        strides = [builder.mul(shape[1], emit.SIZE(4)), emit.SIZE(4)]
        memory = context.nrt.meminfo_alloc_aligned(builder, builder.mul(shape[0], strides[0]), 64)
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), emit.FLOAT.as_pointer())
        array = context.make_array(kind)(context, builder)
        return populate_array(array, data, list(shape), strides, strides[1], memory)._getvalue()

    return kind(types.intp, types.intp), generate


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to bring `array[at]` into the cache. The position may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit.prefetch(builder, _locate(context, builder, signature, args)[0])

    return types.void(array, at), generate
