"""Listing the torch calls that a network makes on one batch.

The network runs on real tensors, so ``len(x)``, ``if x.dim() == 3`` and SB3's preprocessing all work, which they would
not on the stand-ins of ``torch.fx``. A call that could bring a tensor's values into Python, such as ``item``, is
refused like any other that no operation is named after.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from sb3_double_dueling.common.arrays import map_observations
from sb3_double_dueling.engines.base import Unsupported, require
from sb3_double_dueling.networks import outputs_of

#: These tell Python nothing that could change from one batch to the next.
_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "len", "numel", "dtype", "device", "is_cuda", "is_nested"}
_QUERIES |= {"requires_grad", "is_floating_point", "is_contiguous", "set_grad_enabled"}
_FROM_SHAPES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_FROM_NUMBERS = {"tensor", "as_tensor", "zeros", "ones", "full", "arange", "linspace", "eye"}


@dataclass(eq=False)
class Node:
    """A tensor as it was at one point of the trace. Changing it in place makes a new node."""

    tensor: th.Tensor
    learns: bool = False
    from_observations: bool = False
    #: How often its memory had been written to.
    version: int = 0
    n_uses: int = 0
    backward: Any = None


@dataclass
class Call:
    name: str
    function: Any
    arguments: Any
    keywords: Any
    inputs: list[Node]
    outputs: list[Node]


@dataclass
class Trace:
    #: The observations' node, or a dict of them.
    observations: Any
    #: Parameters, buffers and constants, each with the tensor that holds its values.
    leaves: list[tuple[Node, th.Tensor]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    output: Any = None


def _memory(tensor: th.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Tracer(TorchFunctionMode):
    def __init__(self, observations: Any, known_names: Container[str], known_tensors: Container[th.Tensor]) -> None:
        super().__init__()
        self._known_names, self._known_tensors = known_names, known_tensors
        self._nodes: dict[int, Node] = {}
        self._writes: Counter[int] = Counter()
        self._networks_memory: set[int] = set()
        #: Kept, since the network's code may catch it and go another way.
        self.refusal: Unsupported | None = None
        self.trace = Trace(map_observations(lambda part: self._bind(Node(part, from_observations=True)), observations))

    def _bind(self, node: Node) -> Node:
        self._nodes[id(node.tensor)], node.version = node, self._writes[_memory(node.tensor)]
        node.backward = node.tensor.grad_fn
        return node

    def read(self, tensor: th.Tensor) -> Node:
        # The trace sees the calls inside such a function, but not that it has a backward pass of its own.
        if isinstance(backward := tensor.grad_fn, th.autograd.function.BackwardCFunction):
            is_seen = id(tensor) in self._nodes and self._nodes[id(tensor)].backward is backward
            require(is_seen, f"the autograd function {type(backward).__name__.removesuffix('Backward')}")
        if id(tensor) not in self._nodes:
            is_known = tensor in self._known_tensors and tensor.grad_fn is None
            require(is_known, "a tensor that is neither the network's nor made by a known operation")
            self.trace.leaves.append((self._bind(Node(tensor, tensor.requires_grad)), tensor))
            self._networks_memory.add(_memory(tensor))
        node = self._nodes[id(tensor)]
        require(node.version == self._writes[_memory(tensor)], "a change in place to a tensor that has other views")
        return node

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        try:
            return self._call(function, arguments, keywords or {})
        except Unsupported as refusal:
            self.refusal = refusal
            raise

    def _call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        full_name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        name = full_name.strip("_")
        if name in _QUERIES:
            return function(*arguments, **keywords)
        inputs: list[Node] = []

        def read(argument: Any) -> Any:
            if not isinstance(argument, th.Tensor):
                return argument
            inputs.append(self.read(argument))
            return inputs[-1]

        given = map_aggregate((arguments, keywords), read)
        if name in _FROM_SHAPES or (name in _FROM_NUMBERS and not inputs):
            require(len(inputs) < 2 and not keywords.get("requires_grad"), f"these arguments of {name}")
            # Copies, since `as_tensor` may share an array's memory, and the network may change the result in place.
            result = function(*arguments, **keywords).clone()
            self.trace.leaves.append((self._bind(Node(result)), result.clone()))
            return result
        require(name in self._known_names, f"the operation {name}")
        in_place = full_name == f"{name}_" or keywords.get("inplace", False)
        if in_place:
            require(_memory(arguments[0]) not in self._networks_memory, f"{full_name} on the network's own tensors")
            require(th.is_grad_enabled() or not arguments[0].requires_grad, f"{full_name} out of autograd's sight")
        result = function(*arguments, **keywords)
        if in_place:
            self._writes[_memory(result)] += 1
        elif inputs and result is inputs[0].tensor:
            return result
        tensors = [each for each in (result if isinstance(result, tuple) else [result]) if each is not None]
        require(all(isinstance(each, th.Tensor) and each.numel() for each in tensors), f"this use of {name}")
        varies = any(node.from_observations for node in inputs)
        outputs = [self._bind(Node(each, each.requires_grad and th.is_grad_enabled(), varies)) for each in tensors]
        self.trace.calls.append(Call(name, function, *given, inputs, outputs))  # type: ignore[misc]
        return result


def trace(
    network: nn.Module, observations: Any, learning: bool, names: Container[str], tensors: Container[th.Tensor]
) -> Trace:
    """The calls that the network's outputs depend on.

    :param names: the functions that may be called
    :param tensors: those that the network may read
    :raises Unsupported: before any other call is made
    """
    with th.inference_mode(False), th.set_grad_enabled(learning), th.random.fork_rng([]):
        given = map_observations(lambda part: th.from_numpy(np.array(part, order="C")), observations)
        with (tracer := _Tracer(given, names, tensors)):
            outputs = outputs_of(network, given)
    if tracer.refusal:
        raise tracer.refusal
    result, needed = tracer.trace, []
    require(isinstance(outputs, th.Tensor), "outputs that are not a tensor")
    result.output = tracer.read(outputs)
    result.output.n_uses = 1
    for call in reversed(result.calls):
        if any(node.n_uses for node in call.outputs):
            needed.append(call)
            for node in call.inputs:
                node.n_uses += 1
    result.calls = needed[::-1]
    return result
