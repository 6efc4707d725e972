"""Linear layers, on any leading axes."""

from collections.abc import Iterator

from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense.graph import Graph, Value, differentiable, new, operation
from sb3_double_dueling.engines.dense.matrices import Matrix, product
from sb3_double_dueling.engines.dense.operations.layout import contiguous, with_innermost


@operation("linear")
@differentiable
def linear(graph: Graph, input: Value, weight: Value, bias: Value | None = None) -> Iterator[Value]:
    require(len(weight.shape) == 2 and (bias is None or bias.shape == weight.shape[:1]), "these arguments of linear")
    input, bias = with_innermost(graph, input, -1), bias and contiguous(graph, bias)
    out = new((*input.shape[:-1], weight.shape[0]))
    inputs, weights = Matrix.of(input.data), Matrix.of(weight.data)
    product(graph.tape, inputs, weights.T, Matrix.of(out.data), bias.data if bias else 0)
    graph.multiplications += out.data.size * weight.shape[1]
    yield out

    gradients = Matrix.of(out.gradient)
    graph.add_gradient(bias, out.gradient)
    if weight.learns:
        gradient, start = graph.claim_for_product(weight)
        if gradient.strides[0] < gradient.strides[1]:  # as in `x @ weight`
            product(graph.tape, inputs.T, gradients, Matrix.of(gradient).T, start)
        else:
            product(graph.tape, gradients.T, inputs, Matrix.of(gradient), start)
    if input.learns:
        gradient, start = graph.claim_for_product(input)
        product(graph.tape, gradients, weights, Matrix.of(gradient), start)
