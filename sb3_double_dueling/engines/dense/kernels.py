"""The element-wise kernels. Arrays arrive as addresses of contiguous float32 memory unless said otherwise."""

import math

import numpy as np

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.simd import doubles, floats, integers, octets, quads

f32 = np.float32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)
LEAKY_RELU, ELU, TANH, SIGMOID, SILU, GELU = range(6)
N_SETTINGS = 7


@kernel
def repeat(out: int, pattern: int, length: int, times: int) -> None:
    for time in range(times):
        row = floats(out + 4 * time * length)
        for index in range(length):
            row[index] = floats(pattern)[index]


@kernel
def add(out: int, other: int, size: int, scale: float) -> None:
    """``out = (out + other) * scale``."""
    values, factor = floats(out), f32(scale)
    for index in range(size):
        values[index] = (values[index] + floats(other)[index]) * factor


@kernel
def clear(out: int, size: int) -> None:
    for index in range(size):
        floats(out)[index] = ZERO


@kernel
def sum_rows(matrix: int, out: int, n_rows: int, width: int) -> None:
    clear(out, width)
    for row in range(n_rows):
        add(out, matrix + 4 * row * width, width, 1.0)


@kernel
def relu(address: int, size: int) -> None:
    values = floats(address)
    for index in range(size):
        values[index] *= f32(values[index] > ZERO)  # a condition here would compile to a slow masked store


@kernel
def relu_backward(gradient: int, outputs: int, size: int) -> None:
    values = floats(gradient)
    for index in range(size):
        values[index] *= f32(floats(outputs)[index] > ZERO)


@kernel
def _exp(x: np.float32) -> np.float32:
    """Numba's exp is a scalar library call. This one vectorizes: 2 ** n times a Taylor series of the rest."""
    x = f32(-87) if x < f32(-87) else (f32(87) if x > f32(87) else x)
    n = np.floor(x * f32(1 / math.log(2)) + HALF)
    rest = x - n * f32(math.log(2))
    series = ONE + rest * f32(1 / 6)
    for term in (f32(1 / 5), f32(1 / 4), f32(1 / 3), HALF, ONE):
        series = ONE + rest * term * series
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@kernel
def activate(address: int, slope_address: int, size: int, kind: int, setting: float) -> None:
    """Apply an activation in place and keep its derivative."""
    values, slopes, alpha = floats(address), floats(slope_address), f32(setting)
    if kind == LEAKY_RELU:
        for index in range(size):
            slope = ONE if values[index] > ZERO else alpha
            values[index], slopes[index] = values[index] * slope, slope
    elif kind == ELU:
        for index in range(size):
            x = values[index]
            curve = alpha * _exp(x)
            values[index], slopes[index] = (x if x > ZERO else curve - alpha), (ONE if x > ZERO else curve)
    elif kind == TANH:
        for index in range(size):
            y = ONE - f32(2) / (_exp(f32(2) * values[index]) + ONE)
            values[index], slopes[index] = y, ONE - y * y
    elif kind == SIGMOID:
        for index in range(size):
            y = ONE / (ONE + _exp(-values[index]))
            values[index], slopes[index] = y, y * (ONE - y)
    elif kind == SILU:
        for index in range(size):
            x = values[index]
            gate = ONE / (ONE + _exp(-x))
            values[index], slopes[index] = x * gate, gate * (ONE + x * (ONE - gate))
    else:
        for index in range(size):
            x = values[index]
            # The normal distribution's tail within 1e-7: Abramowitz and Stegun, formula 26.2.17.
            t = ONE / (ONE + f32(0.2316419) * abs(x))
            series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
            density = f32(1 / math.sqrt(2 * math.pi)) * _exp(-HALF * x * x)
            tail = density * t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
            gate = ONE - tail if x > ZERO else tail
            values[index], slopes[index] = x * gate, gate + x * density


@kernel
def multiply(out: int, other: int, size: int) -> None:
    for index in range(size):
        floats(out)[index] *= floats(other)[index]


@kernel
def layer_norm(
    inputs: int, out: int, scales: int, weight: int, bias: int, samples: int, width: int, eps: float
) -> None:
    """Leaves the standardized values in ``inputs`` and each sample's 1 / deviation in ``scales``."""
    for sample in range(samples):
        values, result = floats(inputs + 4 * sample * width), floats(out + 4 * sample * width)
        mean = variance = ZERO
        for index in range(width):
            mean += values[index]
        mean /= f32(width)
        for index in range(width):
            values[index] -= mean
            variance += values[index] * values[index]
        scale = ONE / np.sqrt(variance / f32(width) + f32(eps))
        floats(scales)[sample] = scale
        for index in range(width):
            values[index] *= scale
            result[index] = values[index] * floats(weight)[index] + floats(bias)[index]


@kernel
def layer_norm_backward(
    gradient: int, standardized: int, scales: int, weight: int, weight_gradient: int, samples: int, width: int
) -> None:
    """Turns the output's gradient into the input's, in place."""
    clear(weight_gradient, width)
    for sample in range(samples):
        slopes, values = floats(gradient + 4 * sample * width), floats(standardized + 4 * sample * width)
        for index in range(width):
            floats(weight_gradient)[index] += slopes[index] * values[index]
        mean = projection = ZERO
        for index in range(width):
            slope = slopes[index] * floats(weight)[index]
            slopes[index] = slope
            mean += slope
            projection += slope * values[index]
        mean, projection, scale = mean / f32(width), projection / f32(width), floats(scales)[sample]
        for index in range(width):
            slopes[index] = (slopes[index] - mean - values[index] * projection) * scale


@kernel
def dueling(value: int, advantages: int, samples: int, n_actions: int) -> None:
    """Turns A into Q = V + A - mean(A), in place."""
    for sample in range(samples):
        row, total = floats(advantages + 4 * sample * n_actions), ZERO
        for action in range(n_actions):
            total += row[action]
        shift = floats(value)[sample] - total / f32(n_actions)
        for action in range(n_actions):
            row[action] += shift


@kernel
def dueling_backward(value_gradient: int, gradient: int, samples: int, n_actions: int) -> None:
    """Turns Q's gradient into A's, in place, and writes V's."""
    for sample in range(samples):
        row, total = floats(gradient + 4 * sample * n_actions), ZERO
        for action in range(n_actions):
            total += row[action]
        floats(value_gradient)[sample] = total
        for action in range(n_actions):
            row[action] -= total / f32(n_actions)


@kernel
def gather_quads(images: int, out: int, offsets: int, samples: int, image_bytes: int, n_quads: int) -> None:
    """Reorder each image of bytes, four pixels at a time."""
    for sample in range(samples):
        image, row = images + sample * image_bytes, quads(out + 4 * sample * n_quads)
        for index in range(n_quads):
            row[index] = quads(image + integers(offsets)[index])[0]


@kernel
def find_background(images: int, background: int, samples: int, size: int) -> None:
    """Each pixel's median over three images of bytes. A poor guess costs time, not accuracy."""
    first, middle, last = (octets(images), octets(images + samples // 2 * size), octets(images + (samples - 1) * size))
    for index in range(size):
        low, high = min(first[index], middle[index]), max(first[index], middle[index])
        octets(background)[index] = max(low, min(high, last[index]))


@kernel
def subtract_background(images: int, background: int, out: int, samples: int, size: int, scale: float) -> None:
    base, factor = octets(background), f32(scale)
    for sample in range(samples):
        pixels, row = octets(images + sample * size), floats(out + 4 * sample * size)
        for index in range(size):
            row[index] = (f32(pixels[index]) - f32(base[index])) * factor


@kernel
def add_squares(address: int, size: int, total: int) -> None:
    """Add the sum of squares to a float64."""
    values, squares = floats(address), ZERO
    for index in range(size):
        squares += values[index] * values[index]
    doubles(total)[0] += squares


@kernel
def adam(
    parameter: int, gradient: int, average: int, square: int, size: int, step: int, settings: int, n_parts: int
) -> None:
    """Clip the gradient and take torch's Adam step. ``step`` already counts this one.

    :param settings: float64: largest gradient norm, learning rate, the betas, eps, L2 penalty, decoupled weight
        decay, and the gradient's sum of squares in ``n_parts`` parts
    """
    weights, slopes, means, squares = floats(parameter), floats(gradient), floats(average), floats(square)
    values, count = doubles(settings), np.float64(floats(step)[0])
    squared_norm = 0.0
    for part in range(N_SETTINGS, N_SETTINGS + n_parts):
        squared_norm += values[part]
    clip = f32(min(values[0] / (math.sqrt(squared_norm) + 1e-6), 1.0)) if values[0] < np.inf else ONE
    learning_rate, beta1, beta2 = values[1], values[2], values[3]
    eps, penalty, shrink = f32(values[4]), f32(values[5]), f32(1 - learning_rate * values[6])
    step_size, correction = f32(learning_rate / (1 - beta1**count)), f32(1 / math.sqrt(1 - beta2**count))
    rate1, rate2, keep2 = f32(1 - beta1), f32(1 - beta2), f32(beta2)
    if clip != ONE:
        for index in range(size):
            slopes[index] *= clip
    for index in range(size):
        slope = slopes[index] + penalty * weights[index]
        mean = means[index] + rate1 * (slope - means[index])
        second = keep2 * squares[index] + rate2 * slope * slope
        # A dead unit's moments decay into subnormal numbers, which are slow and move no weight.
        mean = ZERO if abs(mean) < f32(1e-30) else mean
        second = ZERO if second < f32(1e-36) else second
        means[index], squares[index] = mean, second
        weights[index] = weights[index] * shrink - step_size * mean / (np.sqrt(second) * correction + eps)


@kernel
def count_step(step: int) -> None:
    floats(step)[0] += ONE
