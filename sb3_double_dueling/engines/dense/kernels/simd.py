"""Pointers, atomics and vector registers for Numba, which lacks them. LLVM maps them to the CPU at hand."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # type: ignore[attr-defined]
CPU = config.CPU_NAME or binding.get_host_cpu_name()  # type: ignore[attr-defined]
#: Floats in a register, and how many registers there are.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 16 if LANES < 16 and binding.get_process_triple().startswith("x86") else 32

WORD, _INT, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
VECTOR, _INTS, _FLAGS = (ir.VectorType(element, LANES) for element in (FLOAT, _INT, ir.IntType(1)))


class Vector(types.Type):
    """``LANES`` floats. ``+``, ``-``, ``*`` and ``/`` work on it, and take a number as that number in every lane."""


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, VECTOR)


vector, word, single = Vector("Vector"), types.int64, types.float32


def splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted == vector and given != vector:
        return splat(builder, context.cast(builder, value, given, single))
    return context.cast(builder, value, given, wanted)


def instruction(result: Any, *wanted: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *arguments)``, which writes LLVM code, into a function that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def code(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], wanted, strict=True)
            return emit(builder, *(_convert(context, builder, *each) for each in values))

        return intrinsic(lambda _, *given: (result(types.StarArgTuple.from_types(given)), code))

    return decorate


def _define_operator(functions: list[Any], name: str) -> None:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (_convert(context, builder, *each, vector) for each in zip(values, signature.args, strict=True))
        return getattr(builder, name)(*operands, flags=["contract"])

    for function in functions:
        type_callable(function)(lambda _: lambda left, right: vector if vector in (left, right) else None)
        for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *pair)(code)


for _name, _llvm_name in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator([getattr(operator, _name), getattr(operator, f"i{_name}")], _llvm_name)


def at(builder: Any, address: Any, element: ir.Type = WORD, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, WORD(offset)), element.as_pointer())


def _call(builder: Any, name: str, result: ir.Type, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def _pointer_to(numba_type: Any, element: ir.Type) -> Any:
    return instruction(types.CPointer(numba_type), word)(lambda builder, address: at(builder, address, element))


floats = _pointer_to(single, FLOAT)
doubles = _pointer_to(types.float64, ir.DoubleType())
integers = _pointer_to(word, WORD)
octets = _pointer_to(types.uint8, ir.IntType(8))
quads = _pointer_to(types.uint32, _INT)
#: A tape passes a float as its bits.
as_float = instruction(single, word)(lambda builder, bits: builder.bitcast(builder.trunc(bits, _INT), FLOAT))
filled = instruction(vector, vector)(lambda builder, value: value)
sqrt = instruction(vector, vector)(lambda builder, x: _call(builder, f"llvm.sqrt.v{LANES}f32", VECTOR, x))
absolute = instruction(vector, vector)(lambda builder, x: _call(builder, f"llvm.fabs.v{LANES}f32", VECTOR, x))
floor = instruction(vector, vector)(lambda builder, x: _call(builder, f"llvm.floor.v{LANES}f32", VECTOR, x))
count_bits = instruction(word, word)(lambda builder, mask: builder.ctpop(mask))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), splat(builder, builder.trunc(count, _INT)))


def emit_load(builder: Any, address: Any, count: Any) -> Any:
    """The first ``count`` floats, and then zeros. Memory after them is not touched."""
    pointer = at(builder, address, VECTOR)

    def masked() -> Any:
        flags = _first_lanes(builder, count)
        return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, pointer, _INT(4), flags, VECTOR(None))

    if LANES == 16:  # only there does a mask cost nothing
        return masked()
    result = cgutils.alloca_once(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=4), result)
        with part:
            builder.store(masked(), result)
    return builder.load(result)


def emit_store(builder: Any, address: Any, value: Any, count: Any) -> None:
    """Write the first ``count`` lanes."""
    pointer = at(builder, address, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)) if LANES < 16 else cgutils.false_bit) as cases:
        with cases[0]:
            builder.store(value, pointer, align=4)
        with cases[1]:
            flags = _first_lanes(builder, count)
            _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, _INT(4), flags)


load = instruction(vector, word, word)(emit_load)
store = instruction(types.void, word, vector, word)(emit_store)


@instruction(vector, vector, word)
def first(builder: Any, value: Any, count: Any) -> Any:
    """With zeros after the first ``count`` lanes."""
    return builder.select(_first_lanes(builder, count), value, VECTOR(None))


@instruction(vector, vector, vector, vector, vector)
def if_above(builder: Any, value: Any, threshold: Any, then: Any, otherwise: Any) -> Any:
    """In each lane. NaN counts as above, so that it spreads."""
    return builder.select(builder.fcmp_unordered(">", value, threshold), then, otherwise)


@instruction(single, vector)
def total(builder: Any, value: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(-0.0), value, fastmath=["reassoc"])


@instruction(vector, vector)
def power_of_two(builder: Any, exponents: Any) -> Any:
    biased = builder.add(builder.fptosi(exponents, _INTS), _INTS(127))
    return builder.bitcast(builder.shl(biased, _INTS(23)), VECTOR)


@instruction(word, word, word)
def nonzero_bits(builder: Any, address: Any, count: Any) -> Any:
    """A bit for each of up to 64 floats that is not zero. NaN counts, so that it spreads as in a dense product."""
    bits = WORD(0)
    for lane in range(0, 64, LANES):
        values = emit_load(builder, builder.add(address, WORD(4 * lane)), builder.sub(count, WORD(lane)))
        flags = builder.bitcast(builder.fcmp_unordered("!=", values, VECTOR(None)), ir.IntType(LANES))
        bits = builder.or_(bits, builder.shl(builder.zext(flags, WORD), WORD(lane)))
    return bits


def emit_prefetch(builder: Any, address: Any) -> None:
    """A store to a line that another core has read waits for that core. Asking early lets many such waits overlap."""
    to_write, into_l1, as_data = _INT(1), _INT(3), _INT(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), at(builder, address), to_write, into_l1, as_data)


prefetch_to_write = instruction(types.void, word)(emit_prefetch)


@instruction(types.void, word, word, word, word, word, word)
def transpose_square(builder: Any, source: Any, runs: Any, n_runs: Any, length: Any, out: Any, stride: Any) -> None:
    """``product.transpose`` for at most ``LANES`` runs of at most ``LANES`` floats."""

    def emit(n_runs: Any, length: Any) -> None:
        rows = []
        for run in map(WORD, range(LANES)):
            run = builder.select(builder.icmp_signed("<", run, n_runs), run, WORD(0))
            offset = builder.load(at(builder, builder.add(runs, builder.shl(run, WORD(3)))))
            rows.append(emit_load(builder, builder.add(source, offset), length))
        half = LANES // 2
        zips = [_INTS([start + lane // 2 + LANES * (lane % 2) for lane in range(LANES)]) for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[row], rows[row + half], each) for row in range(half) for each in zips]
        for index, row in enumerate(rows):
            with builder.if_then(builder.icmp_signed("<", WORD(index), length), likely=True):
                emit_store(builder, builder.add(out, builder.mul(stride, WORD(index))), row, n_runs)

    is_whole = builder.and_(*(builder.icmp_signed(">=", size, WORD(LANES)) for size in (n_runs, length)))
    with builder.if_else(is_whole) as (whole, part):
        with whole:
            emit(WORD(LANES), WORD(LANES))
        with part:
            emit(n_runs, length)


@instruction(word, word)
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(at(builder, address), "acquire", 8, typ=WORD)


@instruction(types.boolean, word, word, word)
def compare_and_swap(builder: Any, address: Any, expected: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(at(builder, address), expected, new, "seq_cst"), 1)


def caller(n_arguments: int) -> Any:
    """Calls a C function, given a row of int64: its address and its arguments. C ignores any that it has no use for."""

    def emit(builder: Any, row: Any) -> None:
        function, *arguments = (builder.load(at(builder, row, offset=8 * i)) for i in range(1 + n_arguments))
        builder.call(at(builder, function, ir.FunctionType(ir.VoidType(), [WORD] * n_arguments)), arguments)

    return instruction(types.void, word)(emit)
