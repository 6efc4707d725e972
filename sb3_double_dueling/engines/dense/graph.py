"""Turning a trace into tapes, one operation at a time, with the backward pass in the opposite order."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import numpy as np
import torch as th
from torch.fx.node import map_aggregate

from sb3_double_dueling.engines.base import Unsupported, require
from sb3_double_dueling.engines.dense.elementwise import copy, multiply_add
from sb3_double_dueling.engines.dense.tape import Tape, address, allocate
from sb3_double_dueling.engines.dense.trace import Call, Node, Trace

#: By the name of a torch function or method, without underscores around it. Each takes the graph and torch's arguments.
OPERATIONS: dict[str, Callable[..., Any]] = {}
_signature = cache(inspect.signature)


def operation(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def differentiable(function: Callable[..., Iterator["Value"]]) -> Callable[..., "Value"]:
    """For a function that records its forward pass, yields its result, and goes on to record its backward pass."""

    @wraps(function)
    def forward(graph: "Graph", *arguments: Any, **keywords: Any) -> Value:
        steps = function(graph, *arguments, **keywords)
        result = next(steps)
        given: list[Any] = []
        map_aggregate((arguments, keywords), given.append)
        result.learns = graph.is_learning and any(each.learns for each in given if isinstance(each, Value))
        if result.learns:
            graph.unfinished.append((result, steps))
        return result

    return forward


@dataclass(eq=False)
class Storage:
    memory: np.ndarray
    #: Laid out like ``memory``. It is None until the backward pass first writes to it.
    gradient: np.ndarray | None = None


class Value:
    """A tensor in a pass: a view of a storage, in any layout. Whole numbers are held as floats too."""

    #: Whether the loss has a derivative in it.
    learns = False

    def __init__(self, data: np.ndarray, storage: Storage, is_disposable: bool = True) -> None:
        self.data, self.storage, self.shape = data, storage, data.shape
        #: Whether the operation that takes it may overwrite its whole storage, which nothing else needs.
        self.is_disposable = is_disposable

    def view(self, data: np.ndarray) -> "Value":
        result = Value(data, self.storage, self.is_disposable and data.size == self.data.size)
        result.learns = self.learns
        return result

    def within(self, memory: np.ndarray) -> np.ndarray:
        """The same view of other memory of the storage's size."""
        offset = address(self.data) - address(self.storage.memory)
        return np.ndarray(self.shape, np.float32, memory, offset, self.data.strides)

    @property
    def gradient(self) -> np.ndarray:
        assert self.storage.gradient is not None
        return self.within(self.storage.gradient)

    @property
    def fills_storage(self) -> bool:
        return self.data.size == self.storage.memory.size


def new(shape: tuple[int, ...], order: Any = None) -> Value:
    """:param order: the axes from the outermost in memory to the innermost"""
    order = list(range(len(shape)) if order is None else order)
    memory = allocate(math.prod(shape))
    data = memory.reshape([shape[axis] for axis in order]).transpose([order.index(axis) for axis in sorted(order)])
    return Value(data, Storage(memory))


def order_of(array: np.ndarray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


class Graph:
    """A network's forward pass for one shape of batch, and if ``record_backward`` is called, its backward pass.

    :param observations: makes the observations' value, or a dict of them
    """

    def __init__(self, trace: Trace, observations: Callable[["Graph"], Any], threads: int) -> None:
        #: Where operations record: the forward pass, and later the backward pass.
        self.tape = self.forward = Tape(threads)
        self.multiplications = 0
        #: Kernels set this to 1 if an index is out of range.
        self.bad_index: np.ndarray | None = None
        self.unfinished: list[tuple[Value, Iterator[Value]]] = []
        self.parameters: dict[th.Tensor, Storage] = {}
        given, nodes = observations(self), trace.observations
        self._values = {nodes[key]: given[key] for key in nodes} if isinstance(nodes, dict) else {nodes: given}
        #: The observations, and whatever else holds exactly the numbers that it holds in torch.
        self.unrounded = set(self._values)
        for node, tensor in trace.leaves:
            data = tensor.detach().float().numpy()
            self._values[node] = value = Value(data, Storage(data.reshape(-1)), is_disposable=False)
            if node.learns:
                value.learns, self.parameters[tensor] = True, value.storage
        for call in trace.calls:
            self._record(call)
        self.output = self._values[trace.output]
        self.output.data  # noqa: B018 (bytes become floats only when they are asked for)
        del self._values, self.unrounded  # the trace's tensors are as large as the pass

    def _record(self, call: Call) -> None:
        #: The call that is being recorded, whose outputs tell an operation the shape of its result.
        self.call, self.is_learning = call, call.outputs[0].learns
        function = OPERATIONS[call.name]
        arguments, keywords = map_aggregate(  # type: ignore[misc]
            (call.arguments, call.keywords), lambda each: self._values[each] if isinstance(each, Node) else each
        )
        keywords = {name: each for name, each in keywords.items() if name != "inplace"}
        try:
            _signature(function).bind(self, *arguments, **keywords)
        except TypeError:
            raise Unsupported(f"these arguments of {call.name}") from None
        results = function(self, *arguments, **keywords)
        for node, value in zip(call.outputs, results if isinstance(results, list) else [results], strict=False):
            # Other dtypes round or overflow in their own ways, so they may only be looked at.
            dtype, moves = node.tensor.dtype, function.__module__.endswith(".layout")
            require(dtype in (th.float32, th.int64, th.int32) or moves, f"{call.name} in {dtype}")
            require(value.shape == node.tensor.shape, f"this use of {call.name}")
            value.learns &= node.learns
            # Past a `detach`, sharing a storage would share its gradient too.
            is_detached = not node.learns and any(each.learns for each in call.inputs)
            value.is_disposable &= node.n_uses == 1 and len(call.outputs) == 1 and not is_detached
            if dtype in (th.int64, th.int32) or (
                self.unrounded.issuperset(call.inputs) and (moves or call.name == "float")
            ):
                self.unrounded.add(node)
            self._values[node] = value

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(self.call.outputs[0].tensor.shape)

    def record_backward(self, d_outputs: np.ndarray) -> dict[th.Tensor, np.ndarray]:
        """Begin a new tape with the backward pass. Return the gradient of each parameter that gets one."""
        require(self.output.learns, "outputs without a gradient")
        self.tape = self.forward.next()
        self.add_gradient(self.output, d_outputs)
        while self.unfinished:
            result, steps = self.unfinished.pop()
            if result.storage.gradient is not None:
                next(steps, None)
        learners = self.parameters.items()
        return {tensor: own.gradient.reshape(tensor.shape) for tensor, own in learners if own.gradient is not None}

    def claim_gradient(self, value: Value, may_overwrite: bool = True) -> tuple[np.ndarray, bool]:
        """A value's gradient, and whether the caller is the first to write to it, and so must overwrite it all."""
        storage = value.storage
        if storage.gradient is None:
            storage.gradient = allocate(storage.memory.size)
            if value.fills_storage and may_overwrite:
                return value.gradient, True
            copy(self.tape, storage.gradient, 0)
        return value.gradient, False

    def add_gradient(self, value: Any, left: np.ndarray, right: Any = 1, scale: float = 1.0) -> None:
        """Add ``scale * left * right``, summed over any axes along which the value was broadcast."""
        if isinstance(value, Value) and value.learns:
            gradient, is_first = self.claim_gradient(value)
            multiply_add(self.tape, gradient, 0 if is_first else gradient, left, right, scale)

    def claim_for_product(self, value: Value) -> tuple[np.ndarray, int | None]:
        """A value's gradient, and the ``start`` with which a matrix product adds to it."""
        gradient, is_first = self.claim_gradient(value)
        return gradient, 0 if is_first else None

    def add_partial_gradients(self, value: Value | None, parts: list[np.ndarray]) -> None:
        """Add what each thread has summed. The parts share a layout, so it is changed only once."""
        for other in parts[1:]:
            multiply_add(self.tape, parts[0], parts[0], other)
        if parts:
            self.add_gradient(value, parts[0])
