"""Explicit 16-lane SIMD vectors, for loops that the compiler does not vectorize.

These are LLVM's generic vectors: one AVX-512 register, two of AVX2 or four of NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from .jit import subroutine

LANES = 16
# Filters collect this many results in a bitmask, and then visit its set bits. Appending each result directly
# would make every load wait for the address of the previous store.
MASK_BITS = 64
Vector = Any
"""In annotations: a value of the Numba type `VectorType`, which exists only inside kernels."""

# Numba's type hints omit that callers do not pass the typing context.
intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic


class VectorType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"{LANES} x {dtype}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


@subroutine
def aligned_empty(size: int) -> np.ndarray:
    """Allocate a float32 array aligned to a cache line: a load across two lines costs double."""
    buffer = np.empty(size + LANES, np.float32)
    start = -np.int64(buffer.ctypes.data // 4) % LANES
    return buffer[start : start + size]


@subroutine
def aligned_zeros(size: int) -> np.ndarray:
    """As `aligned_empty`, filled with zeros."""
    array = aligned_empty(size)
    for index in range(size):
        array[index] = 0
    return array


def _get_vector_pointer(
    context: Any, builder: Any, value_type: types.Array, array: Any, start: Any, lanes: int = LANES
) -> Any:
    array = context.make_array(value_type)(context, builder, array)
    vector = ir.VectorType(context.get_value_type(value_type.dtype), lanes)
    if context.enable_boundscheck:
        for end in (start, builder.add(start, start.type(lanes - 1))):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """`array.flat[start : start + LANES]` of a contiguous array."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, *values), align=1)

    return VectorType(array.dtype)(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array.flat[start : start + LANES] = vector`."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[2], _get_vector_pointer(context, builder, array, *values[:2]), align=1)

    return types.void(array, types.intp, VectorType(array.dtype)), build


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Hint that `array.flat[index]` will soon be read. The index may be out of bounds."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        # The flags mean: a read, kept in every cache level, of data.
        arguments = [
            builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t),
            *map(cgutils.int32_t, (0, 3, 1)),
        ]
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"), arguments)

    return types.void(array, types.intp), build


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """`number` in every lane."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        undefined = context.get_value_type(signature.return_type)(None)
        first = builder.insert_element(undefined, values[0], cgutils.int32_t(0))
        return builder.shuffle_vector(first, undefined, ir.VectorType(cgutils.int32_t, LANES)(None))

    return VectorType(number)(number), build


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """As `np.where`."""
    return if_true(mask, if_true, if_true), lambda context, builder, _, values: builder.select(*values)


@intrinsic
def get_bitmask(_: Any, mask: Any) -> Any:
    """An int64 whose bit i is set if a comparison held in lane i."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), build


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """The sum of a float32 vector."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        element = ir.FloatType()
        signature = ir.FunctionType(element, [element, values[0].type])
        reduce = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.vector.reduce.fadd.v{LANES}f32"
        )
        return builder.call(reduce, [element(0), values[0]], fastmath=("reassoc", "nsz"))

    return types.float32(vector), build


@intrinsic
def to_float32(_: Any, vector: Any) -> Any:
    """Convert a vector of signed integers."""
    floats = VectorType(types.float32)
    return floats(vector), lambda context, builder, _, values: builder.sitofp(
        values[0], context.get_value_type(floats)
    )


@intrinsic
def add_pair_products(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums + a.low * b.low + a.high * b.high` for int32 vectors that hold two int16 values in each lane."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # On x86, LLVM compiles this pattern to `vpmaddwd`, or to `vpdpwssd` with VNNI.
        narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(value, narrow), wide) for value in values[1:]))
        even, odd = (
            builder.shuffle_vector(products, products, values[0].type(list(range(first, 2 * LANES, 2))))
            for first in (0, 1)
        )
        return builder.add(values[0], builder.add(even, odd))

    return sums(sums, a, b), build


@intrinsic
def interleave_halves(_: Any, a: Any, b: Any) -> Any:
    """Pair the int16 values of two int32 vectors: the first four of every eight, and then the last four."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # On x86, LLVM compiles these patterns to `vpunpcklwd` and `vpunpckhwd`.
        count, results = 2 * LANES, []
        halves = [builder.bitcast(value, ir.VectorType(ir.IntType(16), count)) for value in values]
        for first in (0, 4):
            indices = [index // 8 * 8 + first + index % 8 // 2 + index % 2 * count for index in range(count)]
            pairs = builder.shuffle_vector(*halves, ir.VectorType(cgutils.int32_t, count)(indices))
            results.append(builder.bitcast(pairs, values[0].type))
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(a, 2)(a, b), build


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """The index of the lowest set bit of a nonzero int64."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.cttz(
        values[0], cgutils.true_bit
    )


@intrinsic
def transpose_block(_: Any, source: Any, source_start: Any, target: Any, target_start: Any) -> Any:
    """Copy an 8 x 8 block, transposed, between matrices. The starts are flat indices of its first element."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        def get_pointers(value_type: types.Array, value: Any, start: Any) -> list[Any]:
            width = builder.extract_value(context.make_array(value_type)(context, builder, value).shape, 1)
            starts = [builder.add(start, builder.mul(width, width.type(row))) for row in range(8)]
            return [_get_vector_pointer(context, builder, value_type, value, start, 8) for start in starts]

        vectors = [builder.load(pointer, align=1) for pointer in get_pointers(source, *values[:2])]
        for bit in (1, 2, 4):  # Swap this bit of the row index with the same bit of the column index.
            masks = [[i ^ bit | 8 if i & bit else i for i in range(8)]]
            masks += [[i | 8 if i & bit else i ^ bit for i in range(8)]]
            vectors = [
                builder.shuffle_vector(
                    vectors[i & ~bit],
                    vectors[i | bit],
                    ir.VectorType(cgutils.int32_t, 8)(masks[bool(i & bit)]),
                )
                for i in range(8)
            ]
        for vector, pointer in zip(vectors, get_pointers(target, *values[2:]), strict=True):
            builder.store(vector, pointer, align=1)

    return types.void(source, types.intp, target, types.intp), build


def _define_operator(symbol: Callable[..., Any], result: types.Type, instruction: Callable[..., Any]) -> None:
    """Give an operator or built-in its lane-wise meaning for two float32 vectors."""
    floats = VectorType(types.float32)

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return VectorType(result)(a, b), lambda context, builder, _, values: instruction(builder, *values)

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == floats else None)


_define_operator(operator.add, types.float32, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define_operator(operator.sub, types.float32, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define_operator(operator.mul, types.float32, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define_operator(operator.lt, types.boolean, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
