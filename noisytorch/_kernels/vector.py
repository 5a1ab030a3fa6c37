"""A vector of 16 floats as a Numba type, which LLVM maps onto whatever SIMD the CPU has.

The SDE step is a chain of short loops. Left to the auto-vectoriser, each would pay for alias
checks and a remainder, and none would keep its sums in registers.
"""

import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

from noisytorch._kernels.jit import Intrinsic, Values, inline

LANES = 16
_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        scalar = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, LANES))


def _address(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    offset: ir.Value,
) -> ir.Value:
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(Vector(array_type.dtype))
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _convert(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, source: types.Type, target: Vector
) -> ir.Value:
    """Broadcast a scalar, or widen a float32 vector."""
    vector = context.get_value_type(target)
    if isinstance(source, Vector):
        return value if source == target else builder.fpext(value, vector)
    scalar = context.cast(builder, value, source, target.dtype)
    first = builder.insert_element(vector(ir.Undefined), scalar, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))


@intrinsic
def load(_: TypingContext, array: types.Array, offset: types.Integer) -> Intrinsic:
    """Return `array[offset : offset + LANES]` of a contiguous array, unchecked."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return builder.load(_address(context, builder, array, *args), align=4)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: TypingContext, array: types.Array, offset: types.Integer, value: Vector) -> Intrinsic:
    """Write `array[offset : offset + LANES]` of a contiguous array, unchecked."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> None:
        builder.store(args[2], _address(context, builder, array, *args[:2]), align=4)

    return types.void(array, types.intp, Vector(array.dtype)), generate


@intrinsic
def zeros(_: TypingContext, array: types.Array) -> Intrinsic:
    """Return a vector of zeros with the array's dtype."""
    vector = Vector(array.dtype)
    return vector(array), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def magnitude(_: TypingContext, vector: Vector) -> Intrinsic:
    """Return the magnitude of each lane."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        name = f"llvm.fabs.v{LANES}f{vector.dtype.bitwidth}"
        kind = ir.FunctionType(args[0].type, [args[0].type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return vector(vector), generate


def _define(function: Callable[..., object], emit: Callable[..., ir.Value]) -> None:
    """Extend a binary `function` to vectors. A scalar operand takes the vector's dtype."""

    @intrinsic
    def apply(_: TypingContext, left: types.Type, right: types.Type) -> Intrinsic:
        vectors = [kind for kind in (left, right) if isinstance(kind, Vector)]
        result = max(vectors, key=lambda kind: kind.dtype.bitwidth)

        def generate(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
        ) -> ir.Value:
            a = _convert(context, builder, args[0], left, result)
            b = _convert(context, builder, args[1], right, result)
            return emit(builder, a, b)

        return result(left, right), generate

    @overload(function, jit_options={"forceinline": True})
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def _is_double(_: TypingContext, vector: Vector) -> Intrinsic:
    answer = vector.dtype == types.float64
    return types.boolean(vector), lambda context, *_: context.get_constant(types.boolean, answer)


@inline
def tanh(x: Vector) -> Vector:
    """tanh to the dtype's precision: a Pade fraction at x / 2^k, then k angle doublings."""
    doublings, limit = (5, 20.0) if _is_double(x) else (2, 10.0)
    u: Vector = min(max(x, -limit), limit) * (1 / (1 << doublings))  # type: ignore[operator, assignment]
    w = u * u
    top: Vector = u * (1 + w * (1 / 9 + w * (1 / 945)))
    bottom = 1 + w * (4 / 9 + w * (1 / 63))
    for _ in range(doublings):
        top, bottom = (top + top) * bottom, top * top + bottom * bottom
    return top / bottom
