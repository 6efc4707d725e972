"""Pointers, atomics and 64-float vectors for Numba, which lacks them. LLVM maps them to the CPU at hand."""

from collections.abc import Callable
from functools import partial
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


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.llvm_type = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(name=f"Vector{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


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


def _load(builder: Any, address: Any, vector: _Vector) -> Any:
    return builder.load(builder.inttoptr(address, vector.llvm_type.as_pointer()), align=4)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=4)


def _multiply_add(builder: Any, factor: Any, vector: Any, total: Any) -> Any:
    first = builder.insert_element(vector.type(None), factor, _INT(0))
    factors = builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.type.count)(None))
    return builder.fadd(builder.fmul(factors, vector, flags=["contract"]), total, flags=["contract"])


def _vector_instructions(vector: _Vector) -> tuple[Any, ...]:
    return (
        _instruction(vector())(lambda builder: vector.llvm_type(None)),
        _instruction(vector(types.int64))(partial(_load, vector=vector)),
        _instruction(types.void(types.int64, vector))(_store),
        _instruction(vector(types.float32, vector, vector))(_multiply_add),
    )


_vector = _Vector(LANES)
zeros, load, store, multiply_add = _vector_instructions(_vector)
zeros_half, load_half, store_half, multiply_add_half = _vector_instructions(_Vector(LANES // 2))


@_instruction(_vector(types.int64, types.int64))
def load_masked(builder: Any, address: Any, mask: Any) -> Any:
    """The lanes whose bit is set, and zeros. Memory under the other lanes is not touched."""
    pointer = builder.inttoptr(address, _VECTOR.as_pointer())
    signature = ir.FunctionType(_VECTOR, [pointer.type, _INT, _FLAGS, _VECTOR])
    function = get_or_insert_function(builder.module, signature, f"llvm.masked.load.v{LANES}f32.p0")
    return builder.call(function, [pointer, _INT(4), builder.bitcast(mask, _FLAGS), _VECTOR(None)])


@_instruction(types.int64(_vector))
def nonzero_lanes(builder: Any, vector: Any) -> Any:
    """A bit for each lane that is not zero. NaN counts, so that it spreads as in a dense product."""
    return builder.bitcast(builder.fcmp_unordered("!=", vector, _VECTOR(None)), _MASK)


@_instruction(types.int64(types.int64))
def lowest_bit(builder: Any, mask: Any) -> Any:
    return builder.cttz(mask, ir.IntType(1)(1))


@_instruction(types.void(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
    function = get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])  # to read, into L2, as data


@_instruction(types.void(types.int64, types.int64, types.int64))
def transpose_8x8(builder: Any, source: Any, offsets: Any, tile: Any) -> None:
    """Eight runs of eight floats, at ``source + offsets[i]``, become columns of a tile with rows of one vector."""
    word = source.type

    def at(address: Any, offset: Any, element: ir.Type) -> Any:
        return builder.inttoptr(builder.add(address, offset), element.as_pointer())

    def shuffle(first: Any, second: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(_INT, 8)(lanes))

    runs = [builder.add(source, builder.load(at(offsets, word(8 * run), word))) for run in range(8)]
    for half in (0, 4):
        # Joining halves as they are loaded leaves two 4 x 4 transposes, which need no shuffle across halves.
        fours = [builder.load(at(run, word(4 * half), ir.VectorType(ir.FloatType(), 4)), align=4) for run in runs]
        rows = [shuffle(fours[run], fours[run + 4], list(range(8))) for run in range(4)]
        for pair in (0, 2):
            lanes = [lane + pair for lane in (0, 8, 1, 9, 4, 12, 5, 13)]
            upper, lower = shuffle(rows[0], rows[1], lanes), shuffle(rows[2], rows[3], lanes)
            for odd in (0, 1):
                column = shuffle(upper, lower, [lane + 2 * odd for lane in (0, 1, 8, 9, 4, 5, 12, 13)])
                builder.store(column, at(tile, word(4 * LANES * (half + pair + odd)), column.type), align=4)
