"""A network's passes over a batch of fixed size, shared among threads when the batch is worth it."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th

from sb3_double_dueling.engines.dense import kernels
from sb3_double_dueling.engines.dense.inputs import make_writer
from sb3_double_dueling.engines.dense.layers import Recording, memory_of
from sb3_double_dueling.engines.dense.network import Network
from sb3_double_dueling.engines.dense.tape import Tape, allocate

#: Below these, waking a thread or reading the weights once more costs more than the thread saves.
MULTIPLICATIONS_PER_THREAD = 12_000_000
SAMPLES_PER_THREAD = 4


@cache
def _pool() -> ThreadPoolExecutor:
    """Its threads sleep between tasks. BLAS and OpenMP threads spin, which starves a run next door."""
    return ThreadPoolExecutor(thread_name_prefix="dense-engine")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _run_together(tapes: list[Tape]) -> None:
    if len(tapes) == 1:
        return tapes[0].run()
    others = [_pool().submit(tape.run) for tape in tapes[1:]]
    try:
        tapes[0].run()
    finally:
        wait(others)
    for other in others:
        other.result()


def _split(length: int, parts: int) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(length * part // parts for part in range(parts + 1))]


class ForwardPass:
    """Q-values of ``samples`` observations."""

    def __init__(self, network: Network, samples: int) -> None:
        worthwhile = samples * network.multiplications // MULTIPLICATIONS_PER_THREAD
        self._shards = _split(
            samples, max(1, min(th.get_num_threads(), worthwhile, samples // SAMPLES_PER_THREAD))
        )
        inputs = np.zeros(
            (samples, *network.input_shape), np.uint8 if network.input_shape[1:] else np.float32
        )
        self._write = make_writer(network.observation_space, inputs, network.pixel_scale)
        self._recordings = [self._record(network, inputs[shard]) for shard in self._shards]
        self._forward = [recording.forward for recording in self._recordings]
        self._outputs = [recording.q.values for recording in self._recordings]

    def _record(self, network: Network, inputs: np.ndarray) -> Recording:
        return Recording(network, inputs)

    def __call__(self, observations: Any) -> np.ndarray:
        self._write(observations)
        _run_together(self._forward)
        return np.concatenate(self._outputs)


class LearningPass(ForwardPass):
    """A forward pass that can be followed by the backward pass and an Adam step."""

    def __init__(
        self, network: Network, samples: int, adam_state: dict[th.Tensor, dict[str, th.Tensor]]
    ) -> None:
        self._parameters = list(adam_state)
        self._gradients: list[dict[th.Tensor, np.ndarray]] = []
        super().__init__(network, samples)
        self._rows = np.arange(samples)
        self._backward = [recording.backward for recording in self._recordings]
        self._squares = np.zeros((len(self._shards), 1))
        self._settings = np.zeros(7)
        # Each thread sums, measures and steps its own slice of every parameter.
        self._sum = [Tape() for _ in self._shards]
        self._step = [Tape() for _ in self._shards]
        for parameter, state in adam_state.items():
            self._record_optimizer(parameter, state)

    def _record(self, network: Network, inputs: np.ndarray) -> Recording:
        self._gradients.append({parameter: allocate(*parameter.shape) for parameter in self._parameters})
        return Recording(network, inputs, self._gradients[-1])

    def _record_optimizer(self, parameter: th.Tensor, state: dict[str, th.Tensor]) -> None:
        total, *others = (gradients[parameter].ravel() for gradients in self._gradients)
        weights, means, squares = (
            memory_of(x).ravel() for x in (parameter, state["exp_avg"], state["exp_avg_sq"])
        )
        parameter.grad = th.from_numpy(total).view_as(parameter)
        count = memory_of(state["step"])
        self._sum[0].call(kernels.count_step, count)
        for thread, part in enumerate(_split(total.size, len(self._shards))):
            size = part.stop - part.start
            for other in others:
                self._sum[thread].call(kernels.add, total[part], other[part], size, real=1.0)
            self._sum[thread].call(kernels.add_squares, total[part], size, self._squares[thread])
            arrays = (weights[part], total[part], means[part], squares[part])
            self._step[thread].call(kernels.adam, *arrays, size, count, self._settings)

    def step(self, actions: np.ndarray, slopes: np.ndarray, max_grad_norm: float | None, group: dict) -> None:
        """Backpropagate ``slopes`` from the taken actions, clip, and step with the Adam settings in ``group``."""
        for recording, shard in zip(self._recordings, self._shards, strict=True):
            gradient = recording.q.gradient
            assert gradient is not None
            gradient.fill(0)
            gradient[self._rows[: len(gradient)], actions[shard]] = slopes[shard]
        _run_together(self._backward)
        self._squares.fill(0)
        _run_together(self._sum)
        norm = sum(self._squares.flat) ** 0.5
        clip = 1.0 if max_grad_norm is None else min(max_grad_norm / (norm + 1e-6), 1.0)
        decay = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
        self._settings[:] = (clip, group["lr"], *group["betas"], group["eps"], *decay)
        _run_together(self._step)
