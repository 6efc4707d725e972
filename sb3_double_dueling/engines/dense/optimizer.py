"""Clipping the gradients and stepping Adam, AdamW or RMSprop, in place on the memory of torch's own state."""

import math

import numpy as np
import torch as th

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.kernels.simd import (
    LANES,
    absolute,
    doubles,
    filled,
    floats,
    if_above,
    load,
    prefetch_to_write,
    sqrt,
    store,
    total,
)
from sb3_double_dueling.engines.dense.tape import ELEMENT_WORK, Tape, allocate

N_SETTINGS = 7
#: Each thread's sum of squares has a cache line of its own, after that of the settings.
_LINE = 8


@kernel
def _add_squares(gradient: int, size: int, out: int, is_first: int, step: int) -> None:
    """Add the sum of squares to a float64, and count a step if that is not null."""
    one = other = filled(0)
    for index in range(0, size, 2 * LANES):
        these, those = (
            load(gradient + 4 * index, size - index),
            load(gradient + 4 * (index + LANES), size - index - LANES),
        )
        one, other = one + these * these, other + those * those
    doubles(out)[0] = total(one + other) + (0 if is_first else doubles(out)[0])
    if step:
        floats(step)[0] += 1


@kernel
def _step(
    weights: int, gradient: int, means: int, squares: int, size: int, step: int, settings: int, n_parts: int
) -> None:
    """Clip, and take torch's Adam step, which ``step`` already counts. Without ``means`` it is RMSprop's.

    :param settings: float64: the largest gradient norm, and then ``optimizers.step_settings``
    """
    values, squared_norm = doubles(settings), 0.0
    for part in range(1, n_parts + 1):
        squared_norm += values[part * _LINE]
    clip = min(values[0] / (math.sqrt(squared_norm) + 1e-6), 1.0) if values[0] < np.inf else 1.0
    learning_rate, beta1, beta2, eps, penalty = values[1], values[2], values[3], values[4], values[5]
    shrink, step_size, correction = 1 - learning_rate * values[6], learning_rate, 1.0
    if means:
        count = np.float64(floats(step)[0])
        step_size, correction = learning_rate / (1 - beta1**count), 1 / math.sqrt(1 - beta2**count)
    for index in range(0, size, LANES):
        place, rest = 4 * index, size - index
        prefetch_to_write(weights + place + 4096)
        weight, slope = load(weights + place, rest), load(gradient + place, rest)
        if clip != 1:
            slope *= clip
            store(gradient + place, slope, rest)
        mean = slope = slope + penalty * weight
        # A dead unit's averages decay into subnormal numbers, which are slow and move no weight.
        if means:
            mean = load(means + place, rest)
            mean += (1 - beta1) * (slope - mean)
            mean = if_above(absolute(mean), 1e-30, mean, 0)
            store(means + place, mean, rest)
        square = beta2 * load(squares + place, rest) + (1 - beta2) * slope * slope
        square = if_above(square, 1e-36, square, 0)
        store(squares + place, square, rest)
        store(weights + place, weight * shrink - step_size * mean / (sqrt(square) * correction + eps), rest)


KERNELS = _add_squares, _step


def record_step(
    tape: Tape, gradients: dict[th.Tensor, np.ndarray], states: dict[th.Tensor, dict[str, th.Tensor]]
) -> np.ndarray:
    """Return the array that the settings are read from."""
    memory = allocate(tape.threads + 1, _LINE, dtype=np.float64)
    rows: list[tuple] = []
    for parameter, state in states.items():
        tensors = parameter, state.get("exp_avg"), state.get("exp_avg_sq", state.get("square_avg")), state["step"]
        weights, means, squares, step = (
            None if each is None else each.detach().numpy().reshape(-1) for each in tensors
        )
        rows.append((step, [weights, gradients[parameter].reshape(-1), means, squares]))
    work = 4 * ELEMENT_WORK * sum(gradient.size for gradient in gradients.values())
    n_parts = tape.n_parts(tape.threads, work)

    def shares(thread: int) -> list:
        """Each thread takes the same part of each parameter as in the product that made its gradient."""
        cuts = [[arrays[0].size * end // n_parts for end in (thread, thread + 1)] for _, arrays in rows]
        return [
            (step, [None if array is None else array[first:last] for array in arrays], last - first)
            for (step, arrays), (first, last) in zip(rows, cuts, strict=True)
        ]

    for part in tape.split(n_parts, work):
        for index, (step, arrays, size) in enumerate(shares(part.start)):
            tape.call(_add_squares, arrays[1], size, memory[part.stop], index == 0, None if part.start else step)
    for part in tape.split(n_parts, work):
        for step, arrays, size in shares(part.start):
            tape.call(_step, *arrays, size, step, memory, n_parts)
    return memory[0, :N_SETTINGS]
