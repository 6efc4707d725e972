"""A network's passes over a batch of fixed size, shared among threads when the batch is worth it."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th

from sb3_double_dueling.engines.dense import kernels
from sb3_double_dueling.engines.dense.crew import MAX_THREADS, Job
from sb3_double_dueling.engines.dense.inputs import make_writer
from sb3_double_dueling.engines.dense.kernels import N_SETTINGS
from sb3_double_dueling.engines.dense.layers import Recording, memory_of
from sb3_double_dueling.engines.dense.network import Network
from sb3_double_dueling.engines.dense.product import SCRATCH_FLOATS
from sb3_double_dueling.engines.dense.tape import Matrix, Tape, allocate

#: Below these, reading the weights once more costs more than another thread saves.
MULTIPLICATIONS_PER_THREAD = 1_000_000
SAMPLES_PER_THREAD = 16
IMAGES_PER_THREAD = 4


def _split(length: int, parts: int) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(length * part // parts for part in range(parts + 1))]


class ForwardPass:
    """Q-values of ``samples`` observations under each of some networks, one network's after another's."""

    def __init__(self, networks: list[Network], samples: int) -> None:
        first = networks[0]
        images, total = len(first.input_shape) > 1, samples * len(networks)
        by_work = total * first.multiplications // MULTIPLICATIONS_PER_THREAD
        by_samples = total // (IMAGES_PER_THREAD if images else SAMPLES_PER_THREAD)
        threads = max(1, min(th.get_num_threads(), MAX_THREADS, by_work, by_samples))
        # Networks are shared out before samples are, so that each thread reads one network's weights.
        self._shards = _split(samples, max(1, threads // len(networks)))
        inputs = np.zeros((samples, *first.input_shape), np.uint8 if images else np.float32)
        self._write = make_writer(first.observation_space, inputs, first.pixel_scale)
        self._recordings = [self._record(network, inputs[shard]) for network in networks for shard in self._shards]
        self._forward = Job([recording.forward for recording in self._recordings], alone=threads == 1)
        self._outputs = [recording.q.values.reshape(-1, *first.output_shape) for recording in self._recordings]

    def _record(self, network: Network, inputs: np.ndarray) -> Recording:
        return Recording(network, inputs)

    def __call__(self, observations: Any) -> np.ndarray:
        self._write(observations)
        self._forward.run()
        outputs = self._outputs
        return outputs[0].copy() if len(outputs) == 1 else np.concatenate(outputs)


class LearningPass(ForwardPass):
    """A forward pass that can be followed by the backward pass and an optimizer step."""

    def __init__(self, network: Network, samples: int, states: dict[th.Tensor, dict[str, th.Tensor]]) -> None:
        self._parameters = list(states)
        self._gradients: list[dict[th.Tensor, np.ndarray]] = []
        super().__init__([network], samples)
        self._d_outputs = np.zeros((samples, *network.output_shape), np.float32)
        self._settings = np.zeros(N_SETTINGS + MAX_THREADS)
        backward, add_up, step = ([Tape(allocate(SCRATCH_FLOATS)) for _ in self._shards] for _ in range(3))
        for tape, recording, shard in zip(backward, self._recordings, self._shards, strict=True):
            tape.call(kernels.repeat, recording.q.gradient, self._d_outputs[shard], recording.q.values.size, 1)
            tape.extend(recording.backward)
        backward[0].call(kernels.clear, self._settings[N_SETTINGS:], 2 * MAX_THREADS)
        for parameter, state in states.items():
            self._record_optimizer(parameter, state, add_up, step)
        self._shown_gradient: th.Tensor | None = th.empty(0)
        self._step = Job(backward, add_up, step)

    def _record(self, network: Network, inputs: np.ndarray) -> Recording:
        self._gradients.append({parameter: allocate(*parameter.shape) for parameter in self._parameters})
        return Recording(network, inputs, self._gradients[-1])

    def _record_optimizer(
        self, parameter: th.Tensor, state: dict[str, th.Tensor], add_up: list[Tape], step: list[Tape]
    ) -> None:
        """Each thread completes, measures and steps its own rows of the parameter."""
        total, *others = (gradients[parameter] for gradients in self._gradients)
        weights, count = memory_of(parameter), memory_of(state["step"])
        if "exp_avg" in state:
            means, squares, age = memory_of(state["exp_avg"]), memory_of(state["exp_avg_sq"]), count
        else:  # RMSprop. At an infinite age, Adam's corrections are 1.
            means, squares, age = allocate(*total.shape), memory_of(state["square_avg"]), np.full(1, np.inf, np.float32)
        factors = [r.outer_products[parameter] for r in self._recordings if parameter in r.outer_products]
        add_up[0].call(kernels.count_step, count)
        for thread, rows in enumerate(_split(len(total), len(self._shards))):
            tape, own = add_up[thread], total[rows]
            if factors:
                slopes, inputs = (Matrix.stacked(list(arrays)) for arrays in zip(*factors, strict=True))
                own_slopes = replace(slopes, columns=slopes.columns[rows])
                tape.product(own_slopes.T, inputs, Matrix.of(own), start=allocate(own.shape[1]))
            else:
                for other in others:
                    tape.call(kernels.add, own, other[rows], own.size, 1.0)
            tape.call(kernels.add_squares, own, own.size, self._settings[N_SETTINGS + thread :])
            arrays = (weights[rows], own, means[rows], squares[rows])
            step[thread].call(kernels.adam, *arrays, own.size, age, self._settings, len(self._shards))

    def step(self, d_outputs: np.ndarray, max_grad_norm: float | None, settings: tuple[float, ...]) -> None:
        """Backpropagate, clip, and step with ``optimizers.step_settings``."""
        self._d_outputs[...] = d_outputs
        self._settings[:N_SETTINGS] = (max_grad_norm or math.inf, *settings)
        self._step.run()
        if self._parameters[0].grad is not self._shown_gradient:  # at first, and after `zero_grad`
            for parameter, gradient in self._gradients[0].items():
                parameter.grad = th.from_numpy(gradient)
            self._shown_gradient = self._parameters[0].grad
