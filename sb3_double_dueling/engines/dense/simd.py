"""Pointers, atomics and 64-float vectors for Numba, which lacks them. LLVM maps them to the CPU at hand."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

#: Floats in a vector: eight AVX registers, enough independent sums to keep the FMA units busy.
LANES = 64

_INT, _MASK = ir.IntType(32), ir.IntType(LANES)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_EIGHT = ir.VectorType(ir.FloatType(), 8)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *arguments)`` into a function that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        typed = (signature, code)
        by_arity = [lambda _: typed, lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
        return intrinsic(by_arity[len(signature.args)])

    return decorate


def _pointer_to(numba_type: Any, element: ir.Type) -> Any:
    return _instruction(types.CPointer(numba_type)(types.int64))(
        lambda builder, address: builder.inttoptr(address, element.as_pointer())
    )


floats = _pointer_to(types.float32, ir.FloatType())
doubles = _pointer_to(types.float64, ir.DoubleType())
integers = _pointer_to(types.int64, ir.IntType(64))
octets = _pointer_to(types.uint8, ir.IntType(8))
quads = _pointer_to(types.uint32, _INT)


@_instruction(types.int64(types.int64))
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, address.type.as_pointer()), "acquire", 8, typ=address.type)


@_instruction(types.boolean(types.int64, types.int64, types.int64))
def compare_and_swap(builder: Any, address: Any, expected: Any, new: Any) -> Any:
    pointer = builder.inttoptr(address, address.type.as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "seq_cst"), 1)


@_instruction(types.void(types.int64))
def call_function(builder: Any, address: Any) -> None:
    """Call a C function without arguments by its address, which cached code could not hold as a constant."""
    builder.call(builder.inttoptr(address, ir.FunctionType(_INT, []).as_pointer()), [])


_vector = _Vector()


@_instruction(_vector(types.int64))
def load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=4)


@_instruction(_vector(types.int64, types.int64))
def load_masked(builder: Any, address: Any, mask: Any) -> Any:
    """The lanes whose bit is set, and zeros. Memory under the other lanes is not touched."""
    pointer = builder.inttoptr(address, _VECTOR.as_pointer())
    signature = ir.FunctionType(_VECTOR, [pointer.type, _INT, _FLAGS, _VECTOR])
    function = get_or_insert_function(builder.module, signature, f"llvm.masked.load.v{LANES}f32.p0")
    return builder.call(function, [pointer, _INT(4), builder.bitcast(mask, _FLAGS), _VECTOR(None)])


@_instruction(types.void(types.int64, _vector))
def store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, _VECTOR.as_pointer()), align=4)


@_instruction(_vector(types.float32, _vector, _vector))
def multiply_add(builder: Any, factor: Any, vector: Any, total: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), factor, _INT(0))
    factors = builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))
    return builder.fadd(builder.fmul(factors, vector, flags=["contract"]), total, flags=["contract"])


@_instruction(types.int64(_vector))
def nonzero_lanes(builder: Any, vector: Any) -> Any:
    """A bit for each lane that is not zero. NaN counts, so that it spreads as in a dense product."""
    return builder.bitcast(builder.fcmp_unordered("!=", vector, _VECTOR(None)), _MASK)


@_instruction(types.int64(types.int64))
def lowest_bit(builder: Any, mask: Any) -> Any:
    return builder.cttz(mask, ir.IntType(1)(1))


@_instruction(types.void(types.int64, types.int64))
def transpose_8x8(builder: Any, source: Any, destination: Any) -> None:
    """Both blocks lie in tiles whose rows are one vector long."""

    def row_of(address: Any, row: int) -> Any:
        return builder.inttoptr(builder.add(address, address.type(4 * LANES * row)), _EIGHT.as_pointer())

    rows = [builder.load(row_of(source, row), align=4) for row in range(8)]
    # Swap the off-diagonal blocks of size 1, then 2, then 4.
    for size in (1, 2, 4):
        keep = [lane + 8 - size if lane & size else lane for lane in range(8)]
        for row in (row for row in range(8) if not row & size):
            upper, lower = rows[row], rows[row + size]
            for shift in (0, size):
                lanes = ir.VectorType(_INT, 8)([lane + shift for lane in keep])
                rows[row + shift] = builder.shuffle_vector(upper, lower, lanes)
    for row, vector in enumerate(rows):
        builder.store(vector, row_of(destination, row), align=4)
