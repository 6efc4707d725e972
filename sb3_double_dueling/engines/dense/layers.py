"""Each layer's forward and backward pass, recorded as kernel calls for a fixed number of samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_double_dueling.engines.dense import kernels, product
from sb3_double_dueling.engines.dense.network import ACTIVATIONS, Network
from sb3_double_dueling.engines.dense.tape import Matrix, Tape, allocate


def memory_of(tensor: Any) -> np.ndarray:
    return tensor.detach().numpy()


@dataclass(frozen=True)
class Signal:
    """What flows between two layers, with a row for each sample."""

    values: np.ndarray
    #: None where nothing upstream learns, or in a pass without a backward half.
    gradient: np.ndarray | None = None
    #: For images: where each (channel, y, x) lies in a row.
    layout: np.ndarray | None = None


class Recording:
    """One network applied to the rows of ``inputs``.

    :param gradients: where the backward pass writes each parameter's gradient; None records no backward pass
    """

    def __init__(
        self, network: Network, inputs: np.ndarray, gradients: dict[th.Tensor, np.ndarray] | None = None
    ) -> None:
        self._network = network
        self._samples = len(inputs)
        self._gradients: dict[Any, np.ndarray] = gradients or {}
        self._scratch = allocate(product.SCRATCH_FLOATS)
        self._backward_steps: list[Tape] = []
        self.forward = Tape(self._scratch)
        #: Weights whose gradient, ``slopes.T @ inputs``, is left to the caller, who can do all threads' at once.
        self.outer_products: dict[th.Tensor, tuple[np.ndarray, np.ndarray]] = {}

        self.q = self._stack(network.trunk, Signal(inputs))
        if network.streams:
            self.q = self._dueling(self.q)
        self.backward = Tape()
        for step in reversed(self._backward_steps):
            self.backward.extend(step)

    def _new_signal(self, width: int, layout: np.ndarray | None = None) -> Signal:
        gradient = allocate(self._samples, width) if self._gradients else None
        return Signal(allocate(self._samples, width), gradient, layout)

    def _backward_step(self) -> Tape:
        self._backward_steps.append(Tape(self._scratch))
        return self._backward_steps[-1]

    def _stack(self, layers: list[nn.Module], signal: Signal) -> Signal:
        for layer in layers:
            if isinstance(layer, nn.Linear):
                signal = self._linear(layer, signal)
            elif isinstance(layer, nn.Conv2d):
                signal = (self._first_convolution if signal.layout is None else self._convolution)(layer, signal)
            elif isinstance(layer, nn.Flatten):
                signal = self._flatten(signal)
            elif isinstance(layer, nn.LayerNorm):
                signal = self._layer_norm(layer, signal)
            else:
                self._activate(layer, signal)
        return signal

    def _linear(self, layer: nn.Linear, inputs: Signal) -> Signal:
        weight, bias = memory_of(layer.weight), memory_of(layer.bias)
        n_out, n_in = weight.shape
        out, values = self._new_signal(n_out), Matrix.of(inputs.values)
        if n_out <= 8 or self._samples <= 4:
            self.forward.call(product.dot_products, inputs.values, weight, bias, out.values, self._samples, n_in, n_out)
        else:
            self.forward.product(values, Matrix.of(weight).T, Matrix.of(out.values), start=bias)
        if out.gradient is None:
            return out

        tape, slopes, zeros = self._backward_step(), Matrix.of(out.gradient), allocate(max(n_in, n_out))
        tape.call(kernels.sum_rows, out.gradient, self._gradients[layer.bias], self._samples, n_out)
        if n_in <= 24 or (inputs.gradient is None and self._network.one_hot):
            # Here the inputs have the fewer non-zeros, so they go on the left.
            transposed = Matrix.of(allocate(n_in, n_out))
            tape.product(values.T, slopes, transposed, start=zeros)
            tape.copy(transposed.T, Matrix.of(self._gradients[layer.weight]))
        else:
            self.outer_products[layer.weight] = (out.gradient, inputs.values)
        if inputs.gradient is not None:
            tape.product(slopes, Matrix.of(weight), Matrix.of(inputs.gradient), start=zeros)
        return out

    def _prepare_convolution(self, layer: nn.Conv2d, inputs: Signal) -> tuple[Matrix, np.ndarray, Matrix, Signal]:
        """The input's patches, the weights' columns in patch order, the weights so ordered, and the output."""
        assert inputs.layout is not None
        (height, width), (down, across) = layer.kernel_size, layer.stride
        _, rows, columns = inputs.layout.shape
        corners = inputs.layout[0, : rows - height + 1 : down, : columns - width + 1 : across]
        within = inputs.layout[:, :height, :width].ravel()
        order = np.argsort(within)
        firsts = np.arange(self._samples)[:, None] * inputs.values.shape[1]
        patches = Matrix(inputs.values, (firsts + corners.ravel()).ravel(), within[order])

        weights = Matrix.of(allocate(layer.out_channels, len(order))).T
        self.forward.copy(_filters(memory_of(layer.weight), order), weights.T)
        channels_last = np.arange(corners.size * layer.out_channels).reshape(*corners.shape, -1)
        return patches, order, weights, self._new_signal(channels_last.size, channels_last.transpose(2, 0, 1))

    def _convolution(self, layer: nn.Conv2d, inputs: Signal) -> Signal:
        patches, order, weights, out = self._prepare_convolution(layer, inputs)
        self.forward.product(patches, weights, _by_pixel(out.values, layer), start=memory_of(layer.bias))
        if out.gradient is None or inputs.gradient is None:
            return out

        tape, slopes = self._backward_step(), _by_pixel(out.gradient, layer)
        weight_gradient = allocate(layer.out_channels, len(order))
        tape.call(kernels.sum_rows, out.gradient, self._gradients[layer.bias], *map(len, (slopes.rows, slopes.columns)))
        tape.call(kernels.clear, weight_gradient, weight_gradient.size)
        tape.product(slopes.T, patches, Matrix.of(weight_gradient))
        tape.copy(Matrix.of(weight_gradient), _filters(self._gradients[layer.weight], order))
        tape.call(kernels.clear, inputs.gradient, inputs.gradient.size)
        tape.product(slopes, weights.T, replace(patches, data=inputs.gradient))
        return out

    def _first_convolution(self, layer: nn.Conv2d, images: Signal) -> Signal:
        """conv(image) = conv(background) + conv(image - background), and the difference is mostly zeros."""
        layout, quad_offsets = _cells(images.values.shape[1:])
        size, scale = layout.size, self._network.pixel_scale
        cells, (background, black) = np.zeros((self._samples, size), np.uint8), np.zeros((2, size), np.uint8)
        differences, scenery = allocate(self._samples, size), allocate(1, size)
        sizes = (self._samples, images.values[0].size, len(quad_offsets))
        self.forward.call(kernels.gather_quads, images.values, cells, quad_offsets, *sizes)
        self.forward.call(kernels.find_background, cells, background, self._samples, size)
        self.forward.call(
            kernels.subtract_background, cells, background, differences, self._samples, size, float(scale)
        )
        self.forward.call(kernels.subtract_background, background, black, scenery, 1, size, float(scale))

        patches, order, weights, out = self._prepare_convolution(layer, Signal(differences, layout=layout))
        width, n_pixels = out.values.shape[1], len(patches.rows) // self._samples
        scenery_patches, shared = Matrix(scenery, patches.rows[:n_pixels], patches.columns), allocate(width)
        self.forward.product(scenery_patches, weights, _by_pixel(shared, layer), start=memory_of(layer.bias))
        self.forward.call(kernels.repeat, out.values, shared, width, self._samples)
        self.forward.product(patches, weights, _by_pixel(out.values, layer))
        if out.gradient is None:
            return out

        tape, weight_gradient = self._backward_step(), Matrix.of(allocate(len(order), layer.out_channels))
        tape.call(kernels.sum_rows, out.gradient, shared, self._samples, width)
        tape.call(kernels.sum_rows, shared, self._gradients[layer.bias], n_pixels, layer.out_channels)
        tape.product(scenery_patches.T, _by_pixel(shared, layer), weight_gradient, allocate(layer.out_channels))
        tape.product(patches.T, _by_pixel(out.gradient, layer), weight_gradient)
        tape.copy(weight_gradient.T, _filters(self._gradients[layer.weight], order))
        return out

    def _flatten(self, images: Signal) -> Signal:
        assert images.layout is not None
        out = self._new_signal(images.layout.size)
        channels_first = replace(Matrix.of(images.values), columns=images.layout.ravel())
        self.forward.copy(channels_first, Matrix.of(out.values))
        if out.gradient is not None and images.gradient is not None:
            self._backward_step().copy(Matrix.of(out.gradient), replace(channels_first, data=images.gradient))
        return out

    def _layer_norm(self, layer: nn.LayerNorm, inputs: Signal) -> Signal:
        shape, weight, scales = inputs.values.shape, memory_of(layer.weight), allocate(self._samples)
        out = Signal(allocate(*shape), inputs.gradient)
        arguments = (inputs.values, out.values, scales, weight, memory_of(layer.bias), *shape)
        self.forward.call(kernels.layer_norm, *arguments, float(layer.eps))
        if out.gradient is not None:
            tape, weight_gradient = self._backward_step(), self._gradients[layer.weight]
            tape.call(kernels.sum_rows, out.gradient, self._gradients[layer.bias], *shape)
            tape.call(kernels.layer_norm_backward, out.gradient, inputs.values, scales, weight, weight_gradient, *shape)
        return out

    def _activate(self, layer: nn.Module, signal: Signal) -> None:
        values = signal.values
        if isinstance(layer, nn.ReLU):
            self.forward.call(kernels.relu, values, values.size)
            backward, kept = kernels.relu_backward, values
        else:
            backward, kept = kernels.multiply, allocate(values.size)
            kind, setting = (
                ACTIVATIONS.index(type(layer)),
                getattr(layer, "negative_slope", getattr(layer, "alpha", 0)),
            )
            self.forward.call(kernels.activate, values, kept, values.size, kind, float(setting))
        if signal.gradient is not None:
            self._backward_step().call(backward, signal.gradient, kept, values.size)

    def _dueling(self, trunk: Signal) -> Signal:
        branch = trunk
        if trunk.gradient is not None:
            branch = replace(trunk, gradient=allocate(*trunk.gradient.shape))
            scale = self._network.trunk_gradient_scale
            self._backward_step().call(kernels.add, trunk.gradient, branch.gradient, trunk.values.size, float(scale))
        value_stream, advantage_stream = self._network.streams
        value, q = self._stack(value_stream, branch), self._stack(advantage_stream, trunk)
        self.forward.call(kernels.dueling, value.values, q.values, *q.values.shape)
        if q.gradient is not None:
            self._backward_step().call(kernels.dueling_backward, value.gradient, q.gradient, *q.values.shape)
        return q


def _filters(weight: np.ndarray, order: np.ndarray) -> Matrix:
    return replace(Matrix.of(weight.reshape(len(weight), -1)), columns=order)


def _by_pixel(images: np.ndarray, layer: nn.Conv2d) -> Matrix:
    return Matrix.of(images.reshape(-1, layer.out_channels))


def _cells(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Keep each 4 x 4 cell of an image together, so that a patch is two long runs of memory.

    Return where each pixel goes, and where each four pixels come from. Pixels past the last cell are in no patch.
    """
    channels, rows, columns = shape[0], shape[1] // 4, shape[2] // 4
    pixels = np.arange(np.prod(shape)).reshape(shape)[:, : 4 * rows, : 4 * columns]
    sources = pixels.reshape(channels, rows, 4, columns, 4).transpose(1, 3, 0, 2, 4)
    places = np.arange(sources.size).reshape(sources.shape).transpose(2, 0, 3, 1, 4).reshape(pixels.shape)
    return places, sources[..., 0].ravel().astype(np.int64)
