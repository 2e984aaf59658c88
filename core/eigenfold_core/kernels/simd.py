"""Vectors that live in registers, for the loops that LLVM will not vectorise by itself.

They are plain LLVM vectors, which every CPU splits into registers of its own width. Arrays are
C-contiguous and addressed as [row, column]; nothing is bounds-checked.
"""

import operator
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = "" if numba.config.CPU_NAME else llvm.get_host_cpu_features().flatten()

# So many vectors of so many words fill half of the registers.
HELD, PANEL = (8, 32) if "+avx512f" in _FEATURES else (4, 16) if "+avx2" in _FEATURES else (4, 8)

_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of array[row, column], from a call's first three arguments."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    row, column = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    width = builder.extract_value(array.shape, 1) if signature.args[0].ndim > 1 else row.type(1)
    return builder.gep(array.data, [builder.add(builder.mul(row, width), column)])


def _spread(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    blank = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(blank, context.cast(builder, value, value_type, vector.dtype), _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, vector.lanes), None))


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
    """array[row, column : column + lanes]"""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.load(builder.bitcast(address, context.get_value_type(vector).as_pointer()), align=1)

    return vector(array, row, column, lanes), generate


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, ir.IntType(64))

    return types.int64(array), generate


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """array[row, column : column + lanes] = vector"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(address, args[3].type.as_pointer()), align=4)

    return types.void(array, row, column, vector), generate


@intrinsic
def prefetch(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """Start loading the cache line of array[row, column], or of vector[row + column]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.void(array, row, column), generate


@intrinsic
def splat(typing: Any, value: Any, like: Any) -> Any:
    """A vector of the same type as `like`, with `value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(context, builder, args[0], value, like)

    return like(value, like), generate


def _dots_of_pairs(builder: Any, left: Any, right: Any, lanes: int) -> Any:
    """Of int16, in `lanes` int32. LLVM knows this pattern, and makes one instruction of it on x86."""
    halves, wide = (ir.VectorType(ir.IntType(bits), 2 * lanes) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(side, halves), wide) for side in (left, right)))
    places = (ir.Constant(ir.VectorType(_I32, lanes), list(range(first, 2 * lanes, 2))) for first in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, mask) for mask in places))


@intrinsic
def add_product(typing: Any, total: Any, vector: Any, word: Any) -> Any:
    """total + vector * word. Each int32 is a pair of int16, and the product of two pairs is their dot."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = args[1], _spread(context, builder, args[2], word, vector)
        if vector.dtype != types.int32:
            return builder.fadd(args[0], builder.fmul(*factors, flags=("contract",)), flags=("contract",))
        return builder.add(args[0], _dots_of_pairs(builder, *factors, vector.lanes))

    return total(total, vector, word), generate


@intrinsic
def dots_of_pairs(typing: Any, left: Any, right: Any) -> Any:
    """left[::2] right[::2] + left[1::2] right[1::2], from int16 to int32."""
    dots = Vector(types.int32, left.lanes // 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _dots_of_pairs(builder, args[0], args[1], dots.lanes)

    return dots(left, right), generate


def _add_lanes(builder: Any, left: Any, right: Any, lanes: list[int], apart: int) -> Any:
    """Of two vectors laid end to end: the given lanes, plus those that come `apart` later."""
    kind = ir.VectorType(_I32, len(lanes))
    masks = (ir.Constant(kind, [lane + shift for lane in lanes]) for shift in (0, apart))
    return builder.add(*(builder.shuffle_vector(left, right, mask) for mask in masks))


@intrinsic
def sums_of(typing: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """The sum of each of four vectors of int32, in fewer steps than two would take apart."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = first.lanes
        pairs = [four + side + pair for four in range(0, lanes, 4) for side in (0, lanes) for pair in (0, 2)]
        left, right = (_add_lanes(builder, args[at], args[at + 1], pairs, 1) for at in (0, 2))
        total = _add_lanes(builder, left, right, pairs, 1)
        while (lanes := lanes // 2) >= 4:
            total = _add_lanes(builder, total, total, list(range(lanes)), lanes)
        return cgutils.pack_array(builder, [builder.extract_element(total, _I32(at)) for at in range(4)])

    return types.UniTuple(types.int32, 4)(first, second, third, fourth), generate


@intrinsic
def as_shorts(typing: Any, octets: Any) -> Any:
    """The same bits, with two octets in each lane."""
    shorts = Vector(types.int16, octets.lanes // 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(shorts))

    return shorts(octets), generate


@intrinsic
def as_floats(typing: Any, vector: Any) -> Any:
    floats = Vector(types.float32, vector.lanes)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0] if vector == floats else builder.sitofp(args[0], context.get_value_type(floats))

    return floats(vector), generate


@intrinsic
def at_most(typing: Any, left: Any, right: Any) -> Any:
    """An integer whose bit i says whether left[i] <= right[i]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *args), ir.IntType(left.lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(left, right), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


def _define(operation: Any, of_integers: str, of_floats: str = "") -> None:
    """Let `vector op vector` and `vector op number` work lane by lane."""

    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) else None

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        right = args[1] if other == vector else _spread(context, builder, args[1], other, vector)
        if isinstance(vector.dtype, types.Integer):
            return getattr(builder, of_integers)(args[0], right)
        return getattr(builder, of_floats)(args[0], right, flags=("contract",))


_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
_define(operator.and_, "and_")
_define(operator.rshift, "lshr")
