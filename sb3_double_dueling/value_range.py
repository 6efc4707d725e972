"""Widening a categorical network's range of returns, so that it keeps the distributions that it has learned."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch as th

#: Room beyond the returns that were seen, as a share of the range, so that widening is rare.
_MARGIN = 0.25
#: How far the logits of new atoms begin below those of the old range's end.
_UNLIKELY = 8.0


def keep_with_weights(network: Any) -> None:
    """The weights mean nothing without their range, so it goes wherever a state dict goes."""
    network.register_buffer("value_range", th.tensor(network.output_head.value_range))
    network.register_load_state_dict_post_hook(_follow_buffer)


def _follow_buffer(network: Any, *_: Any) -> None:
    if (ends := tuple(network.value_range.tolist())) != network.output_head.value_range:
        network.output_head = replace(network.output_head, value_range=ends)


@th.no_grad()
def widen(policy: Any, low: float, high: float) -> None:
    """Cover these returns too, in both networks. Each new atom takes over the weights of the nearest old one."""
    head = policy.q_net.output_head
    old_low, old_high = head.value_range
    margin = _MARGIN * (max(high, old_high) - min(low, old_low))
    ends = low - margin if low < old_low else old_low, high + margin if high > old_high else old_high
    places = np.rint((np.linspace(*ends, head.n_atoms) - old_low) * (head.n_atoms - 1) / (old_high - old_low))
    is_new = (places < 0) | (places >= head.n_atoms)
    is_new[np.abs(places - (head.n_atoms - 1) / 2).argmin()] = False  # the old range may fall between two atoms
    nearest = places.clip(0, head.n_atoms - 1).astype(np.int64)
    for network in (policy.q_net, policy.q_net_target):
        layers = network.output_layers()
        for parameter in (each for layer in layers for each in layer.parameters()):
            for tensor in (parameter, *policy.optimizer.state.get(parameter, {}).values()):
                if th.is_tensor(tensor) and tensor.shape == parameter.shape:
                    by_atom = tensor.view(-1, head.n_atoms, *tensor.shape[1:])
                    by_atom.copy_(by_atom[:, nearest])
        layers[0].bias.view(-1, head.n_atoms)[:, is_new] -= _UNLIKELY
        network.value_range.copy_(th.tensor(ends))
        _follow_buffer(network)
