"""A network's passes over batches of one shape, from NumPy to NumPy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_double_dueling.common.arrays import map_observations
from sb3_double_dueling.common.jit import address_of
from sb3_double_dueling.engines import optimizers
from sb3_double_dueling.engines.base import require
from sb3_double_dueling.engines.dense import operations, optimizer, tape  # noqa: F401 (importing registers the operations)
from sb3_double_dueling.engines.dense.crew import MAX_THREADS, Job
from sb3_double_dueling.engines.dense.graph import Graph, Storage, Value
from sb3_double_dueling.engines.dense.kernels import product
from sb3_double_dueling.engines.dense.operations.pixels import Pixels
from sb3_double_dueling.engines.dense.tape import Tape, allocate
from sb3_double_dueling.engines.dense.trace import Trace


class BadIndex(Exception):
    """An observation is out of the range of a one-hot vector or of an embedding."""


def make_inputs(observations: Any) -> tuple[Any, Callable[[Graph], Any]]:
    """Arrays for such observations, and what makes a graph's values of them."""

    def array_for(part: np.ndarray) -> np.ndarray:
        return allocate(*part.shape, dtype=np.uint8 if part.dtype == np.uint8 else np.float32)

    def value_of(graph: Graph, array: np.ndarray) -> Value:
        if array.dtype != np.uint8:
            return Value(array, Storage(array.reshape(-1)), is_disposable=False)
        pixels = Pixels(graph, array)
        pixels.is_disposable = False
        return pixels

    arrays = map_observations(array_for, observations)
    return arrays, lambda graph: map_observations(partial(value_of, graph), arrays)


def threads_for(multiplications: int) -> int:
    """On a tiny pass, moving the weights between two cores' caches costs more than the second core saves."""
    return 1 if multiplications < 25 * tape.WORK_PER_THREAD else min(th.get_num_threads(), MAX_THREADS)


def warm_up(graph: Graph) -> None:
    """Compile or load the kernels that a graph's passes need."""
    graph.forward.tables()
    graph.tape.tables()
    for function in (*optimizer.KERNELS, product.product, product.dot_products):
        address_of(function)
    Job(Tape(), 1).run()


class ForwardPass:
    """The outputs of one network, or of several side by side.

    :raises Unsupported: also if they are not torch's outputs for the batch that was traced
    """

    def __init__(self, traces: list[Trace], observations: Any, threads: int) -> None:
        self._threads = threads
        self._inputs, values = make_inputs(observations)
        # Networks are shared out first, so that each thread reads one network's weights.
        self._graphs = [Graph(each, values, max(1, self._threads // len(traces))) for each in traces]
        self._outputs = [graph.output.data for graph in self._graphs]
        self._flags = [graph.bad_index for graph in self._graphs if graph.bad_index is not None]
        tapes = [graph.forward for graph in self._graphs]
        is_large = min(each.work for each in tapes) >= 2 * tape.WORK_PER_THREAD
        self._forward = Job(Tape.side_by_side(tapes), self._threads if is_large else 1)
        for ours, each in zip(self(observations), traces, strict=True):
            theirs = each.output.tensor.detach().numpy()
            error = np.abs(ours - theirs).max() if np.isfinite(theirs).all() else 0
            require(
                not error > 1e-2 * np.abs(theirs).max() + 1e-4 and error == error, "outputs that differ from torch's"
            )

    def __call__(self, observations: Any) -> list[np.ndarray]:
        if type(inputs := self._inputs) is dict:
            for key, part in inputs.items():
                part[...] = observations[key]
        else:
            inputs[...] = observations
        self._forward.run()
        for flag in self._flags:
            if flag[0]:
                for each in self._flags:
                    each[0] = 0
                raise BadIndex
        return [*map(np.ndarray.copy, self._outputs)]


class LearningPass(ForwardPass):
    """A forward pass that can be followed by the backward pass and an optimizer step."""

    def __init__(self, traces: list[Trace], observations: Any, threads: int, stepper: th.optim.Optimizer) -> None:
        super().__init__(traces, observations, threads)
        graph, self._optimizer = self._graphs[0], stepper
        self._d_outputs = allocate(*graph.output.shape)
        self._gradients = graph.record_backward(self._d_outputs)
        self.states = optimizers.state_of(stepper, list(self._gradients))
        self._settings = optimizer.record_step(graph.tape, self._gradients, self.states)
        self._step = Job(graph.tape, self._threads)
        self._first, self._shown = next(iter(self._gradients)), th.empty(0)

    def step(self, d_outputs: np.ndarray, max_grad_norm: float | None) -> None:
        self._d_outputs[...] = d_outputs
        self._settings[:] = (max_grad_norm or math.inf, *optimizers.step_settings(self._optimizer))
        self._step.run()
        if self._first.grad is not self._shown:  # at first, and after `zero_grad`
            self._optimizer.zero_grad()
            for parameter, gradient in self._gradients.items():
                parameter.grad = th.from_numpy(gradient)
            self._shown = self._first.grad  # type: ignore[assignment]
