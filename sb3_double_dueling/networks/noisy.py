"""Noisy layers with factorized Gaussian noise (Fortunato et al. 2018)."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
import torch.nn.functional as F
from torch import nn

_INITIAL_SIGMA = 0.5
_NO_NOISE = nullcontext()
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # not on the network, which must pickle


class Noise(nn.Module):
    """A number for each input and each output of a network's noisy layers.

    They are zeros except inside ``noise_from``, so whoever else calls the network gets the mean weights.
    """

    values: th.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("values", th.zeros(size), persistent=False)


def lock_of(network: nn.Module) -> AbstractContextManager:
    """Held while the network predicts or has noise, so that no thread gets another's."""
    return _LOCKS.get(network) or _LOCKS.setdefault(network, threading.RLock())


def noise_from(stream: np.random.Generator | None, policy: Any, also_target: bool = False) -> AbstractContextManager:
    """Meanwhile the online network has one fresh sample of noise, unless the stream is None."""
    if stream is None:
        return _NO_NOISE
    networks = [policy.q_net, policy.q_net_target] if also_target else [policy.q_net]
    return _drawn(stream, networks)


@contextmanager
def _drawn(stream: np.random.Generator, networks: list[Any]) -> Iterator[None]:
    buffers = [network.noise.values for network in networks]
    with lock_of(networks[0]):
        try:
            for values in buffers:
                normal = stream.standard_normal(values.numel(), np.float32)
                values.copy_(th.from_numpy(np.copysign(np.sqrt(np.abs(normal)), normal)))
            yield
        finally:
            for values in buffers:
                values.zero_()


class NoisyLinear(nn.Linear):
    """``weight`` and ``bias`` are the means, and the sigmas learn how far the noise moves each of them."""

    noise: Noise
    #: Where this layer's part of the noise begins.
    first: int

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, _INITIAL_SIGMA / in_features**0.5))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, _INITIAL_SIGMA / in_features**0.5))

    def forward(self, input: th.Tensor) -> th.Tensor:
        middle, values = self.first + self.in_features, self.noise.values
        of_inputs, of_outputs = values[self.first : middle], values[middle : middle + self.out_features]
        weight = th.addcmul(self.weight, self.weight_sigma, th.outer(of_outputs, of_inputs))
        return F.linear(input, weight, th.addcmul(self.bias, self.bias_sigma, of_outputs))


def make_noisy(stacks: list[Any]) -> Noise:
    """Replace the Linear layers in these ``nn.Sequential``s, and return the noise that they share."""
    layers: list[Any] = []
    for stack in stacks:
        for index, layer in enumerate(stack):
            if type(layer) is nn.Linear:
                stack[index] = NoisyLinear(layer.in_features, layer.out_features)
            layers += [stack[index]] * isinstance(layer, nn.Linear)
    ends = np.cumsum([0, *(layer.in_features + layer.out_features for layer in layers)]).tolist()
    noise = Noise(ends[-1])
    for layer, first in zip(layers, ends, strict=False):
        layer.noise, layer.first = noise, first
    return noise
