"""Functions of one number. Each is written once, as its value and its derivative, on a vector of numbers."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.elementwise import multiply_add
from sb3_double_dueling.engines.dense.graph import Graph, Storage, Value, differentiable, operation, order_of
from sb3_double_dueling.engines.dense.kernels.simd import (
    LANES,
    absolute,
    as_float,
    filled,
    floor,
    if_above,
    load,
    power_of_two,
    sqrt,
    store,
)
from sb3_double_dueling.engines.dense.operations.layout import copied
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, allocate

Pair = tuple[Any, Any]


@kernel
def _relu(inputs: int, outputs: int, gates: int, size: int) -> None:
    """Keeps the inputs whose gate is above zero. With the outputs as gates, it is the backward pass too."""
    for index in range(0, size, LANES):
        place, count = 4 * index, size - index
        store(outputs + place, if_above(load(gates + place, count), 0, load(inputs + place, count), 0), count)


def _over(graph: Graph, function: Any, arrays: list[Any], *settings: float) -> None:
    size = arrays[0].size
    for part in graph.tape.split(size, size * ELEMENT_WORK, LANES):
        parts = (None if array is None else array[part] for array in arrays)
        graph.tape.call(function, *parts, part.stop - part.start, *settings)


def _result_for(graph: Graph, input: Value) -> tuple[Value, Value]:
    """The input as a whole storage, and a result that is laid out like it, if possible in its place."""
    if not (input.is_disposable or input.fills_storage):
        input = copied(graph, input, order_of(input.data))
    storage = input.storage if input.is_disposable else Storage(allocate(input.storage.memory.size))
    return input, Value(input.within(storage.memory), storage)


@operation("relu")
@differentiable
def rectify(graph: Graph, input: Value) -> Iterator[Value]:
    input, out = _result_for(graph, input)
    inputs, outputs = input.storage.memory, out.storage.memory
    _over(graph, _relu, [inputs, outputs, inputs])
    out.is_disposable = not (graph.is_learning and input.learns)
    yield out
    is_first = out.storage is not input.storage and graph.claim_gradient(input)[1]
    _over(graph, _relu, [out.storage.gradient, (input if is_first else out).storage.gradient, outputs])
    if not is_first and out.storage is not input.storage:
        graph.add_gradient(input, out.gradient)


def pointwise(*names: str) -> Callable[[Callable[..., Pair]], Callable[..., Value]]:
    """Make an operation of ``function(x, ...)``, which returns its value and derivative, and has up to 2 settings."""

    def decorate(function: Callable[..., Pair]) -> Callable[..., Value]:
        signature, compiled = inspect.signature(function), kernel(function)
        n_settings = len(signature.parameters) - 1

        def apply(inputs: int, outputs: int, derivatives: int, size: int, first: int, second: int) -> None:
            for index in range(0, size, LANES):
                place, count = 4 * index, size - index
                if n_settings == 0:
                    value, derivative = compiled(load(inputs + place, count))
                elif n_settings == 1:
                    value, derivative = compiled(load(inputs + place, count), as_float(first))
                else:
                    value, derivative = compiled(load(inputs + place, count), as_float(first), as_float(second))
                store(outputs + place, value, count)
                if derivatives:
                    store(derivatives + place, derivative, count)

        apply.__qualname__ = function.__name__  # it names the cache's file
        apply_kernel = kernel(apply)

        def record(graph: Graph, input: Value, *arguments: Any, **keywords: Any) -> Iterator[Value]:
            (given := signature.bind(input, *arguments, **keywords)).apply_defaults()
            require(
                all(isinstance(each, int | float) for each in given.args[1:]), f"these arguments of {graph.call.name}"
            )
            input, out = _result_for(graph, input)
            memory = out.storage.memory
            derivatives = allocate(memory.size) if graph.is_learning and input.learns else None
            _over(graph, apply_kernel, [input.storage.memory, memory, derivatives], *map(float, given.args[1:]))
            yield out
            if out.storage is input.storage:
                multiply_add(graph.tape, out.storage.gradient, 0, out.storage.gradient, derivatives)  # type: ignore[arg-type]
            else:
                graph.add_gradient(input, out.gradient, out.within(derivatives))  # type: ignore[arg-type]

        graph_parameter = inspect.Parameter("graph", inspect.Parameter.POSITIONAL_ONLY)
        record.__signature__ = signature.replace(parameters=[graph_parameter, *signature.parameters.values()])  # type: ignore[attr-defined]
        return operation(*names)(differentiable(record))

    return decorate


@kernel
def _clip(x: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    return if_above(high, x, if_above(x, low, x, low), high)


@kernel
def _exp_parts(x: Any) -> Pair:
    """exp(x) is ``scale * (1 + rest)``: a power of two, and a Taylor series for what is left."""
    x = _clip(x, -87.0, 88.0)
    n = floor(x * (1 / math.log(2)) + 0.5)
    left = x - n * 0.693359375 - n * (math.log(2) - 0.693359375)  # the first product is exact
    series = 1 + left * (1 / 7)
    for term in (1 / 6, 1 / 5, 1 / 4, 1 / 3, 1 / 2):
        series = 1 + left * term * series
    return power_of_two(n), left * series


@kernel
def exp(x: Any) -> Any:
    scale, rest = _exp_parts(x)
    return scale + scale * rest


@kernel
def _expm1(x: Any) -> Any:
    scale, rest = _exp_parts(x)
    return scale * rest + (scale - 1)


@kernel
def _tanh(x: Any) -> Any:
    grown = _expm1(2 * _clip(x, -10.0, 10.0))
    return grown / (grown + 2)


@pointwise("leaky_relu")
def _leaky_relu(x: Any, negative_slope: float = 0.01) -> Pair:
    slope = if_above(x, 0, 1, negative_slope)
    return x * slope, slope


@pointwise()
def negative_part(x: Any) -> Pair:
    return if_above(x, 0, 0, x), if_above(x, 0, 0, 1)


@pointwise("hardtanh", "relu6")
def _hardtanh(x: Any, min_val: float = 0.0, max_val: float = 6.0) -> Pair:
    return _clip(x, min_val, max_val), if_above(x, min_val, if_above(max_val, x, 1, 0), 0)


@pointwise()
def _clamp(x: Any, low: float, high: float) -> Pair:
    return _clip(x, low, high), if_above(low, x, 0, if_above(x, high, 0, 1))


@operation("clamp", "clip")
def _clamp_between(graph: Graph, input: Value, min: Any = None, max: Any = None) -> Value:
    return _clamp(graph, input, -math.inf if min is None else min, math.inf if max is None else max)


@pointwise("hardswish")
def _hardswish(x: Any) -> Pair:
    gate = _clip(x + 3, 0.0, 6.0) * (1 / 6)
    return x * gate, gate + if_above(3, absolute(x), x * (1 / 6), 0)


@pointwise("hardsigmoid")
def _hardsigmoid(x: Any) -> Pair:
    return _clip(x + 3, 0.0, 6.0) * (1 / 6), if_above(3, absolute(x), 1 / 6, 0)


@pointwise("elu")
def _elu(x: Any, alpha: float = 1.0) -> Pair:
    curve = alpha * _expm1(x)
    return if_above(x, 0, x, curve), if_above(x, 0, 1, curve + alpha)


@pointwise("selu")
def _selu(x: Any) -> Pair:
    scale, alpha = 1.0507009873554805, 1.6732632423543772
    curve = alpha * _expm1(x)
    return scale * if_above(x, 0, x, curve), scale * if_above(x, 0, 1, curve + alpha)


@pointwise("tanh")
def _hyperbolic_tangent(x: Any) -> Pair:
    y = _tanh(x)
    return y, 1 - y * y


@pointwise("sigmoid")
def _sigmoid(x: Any) -> Pair:
    y = 1 / (1 + exp(0 - x))
    return y, y * (1 - y)


@pointwise("softsign")
def _softsign(x: Any) -> Pair:
    scale = 1 / (1 + absolute(x))
    return x * scale, scale * scale


@pointwise("silu")
def _silu(x: Any) -> Pair:
    gate = 1 / (1 + exp(0 - x))
    return x * gate, gate * (1 + x * (1 - gate))


@pointwise("mish")
def _mish(x: Any) -> Pair:
    grown = exp(_clip(x, -87.0, 20.0))
    gate = grown * (grown + 2) / (grown * (grown + 2) + 2)  # tanh(softplus(x))
    return x * gate, gate + x * (1 - gate * gate) * grown / (grown + 1)


@pointwise("softplus")
def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Pair:
    z = beta * x
    small = exp(0 - absolute(z))
    # log(1 + small) is 2 atanh(ratio), whose series is short since the ratio is at most a third.
    ratio, series = small / (2 + small), filled(1 / 13)
    for term in (1 / 11, 1 / 9, 1 / 7, 1 / 5, 1 / 3, 1.0):
        series = term + ratio * ratio * series
    y, slope = (if_above(z, 0, z, 0) + 2 * ratio * series) / beta, if_above(z, 0, 1, small) / (1 + small)
    return if_above(z, threshold, x, y), if_above(z, threshold, 1, slope)


@pointwise()
def _exact_gelu(x: Any) -> Pair:
    # The normal distribution's tail within 1e-7: Abramowitz and Stegun, formula 26.2.17.
    t = 1 / (1 + 0.2316419 * absolute(x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    density = 1 / math.sqrt(2 * math.pi) * exp(-0.5 * x * x)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
    gate = if_above(x, 0, 1 - tail, tail)
    return x * gate, gate + x * density


@pointwise()
def _tanh_gelu(x: Any) -> Pair:
    factor, cubic = math.sqrt(2 / math.pi), 0.044715 * x * x
    y = _tanh(factor * x * (1 + cubic))
    return 0.5 * x * (1 + y), 0.5 * (1 + y + x * (1 - y * y) * factor * (1 + 3 * cubic))


@operation("gelu")
def _gelu(graph: Graph, input: Value, approximate: str = "none") -> Value:
    return (_exact_gelu if approximate == "none" else _tanh_gelu)(graph, input)


@pointwise("exp")
def _exponential(x: Any) -> Pair:
    y = if_above(x, 88.0, x * math.inf, exp(x))
    return y, y


@pointwise("abs")
def _abs(x: Any) -> Pair:
    return absolute(x), if_above(x, 0, 1, if_above(0, x, -1, 0))


@pointwise("sqrt")
def square_root(x: Any) -> Pair:
    return sqrt(x), 0.5 / sqrt(x)


@pointwise("rsqrt")
def _inverse_square_root(x: Any) -> Pair:
    return 1 / sqrt(x), -0.5 / (x * sqrt(x))


@pointwise("reciprocal")
def reciprocal(x: Any) -> Pair:
    return 1 / x, -1 / (x * x)


@pointwise()
def truncate(x: Any) -> Pair:
    return if_above(x, 0, floor(x), 0 - floor(0 - x)), filled(0)
