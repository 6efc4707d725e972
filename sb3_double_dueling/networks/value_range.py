"""Widening a categorical network's range of returns, so that it keeps the distributions that it has learned."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
import torch.nn.functional as F

from sb3_double_dueling.common.arrays import map_observations

#: Room beyond the returns that were seen, as a share of the range, so that widening is rare.
_MARGIN = 0.25
_RIDGE, _MOST_ROWS = 0.01, 256


def keep_with_weights(network: Any) -> None:
    """The weights mean nothing without their range, so it goes wherever a state dict goes."""
    network.register_buffer("value_range", th.tensor(network.output_head.value_range))
    network.register_load_state_dict_post_hook(_follow_buffer)


def _follow_buffer(network: Any, *_: Any) -> None:
    if (ends := tuple(network.value_range.tolist())) != network.output_head.value_range:
        network.output_head = replace(network.output_head, value_range=ends)


@th.no_grad()
def widen(policy: Any, low: float, high: float, observations: Any) -> None:
    """Cover these returns too, in both networks. Each new atom takes over the weights of the nearest old one.

    :param observations: a typical batch
    """
    policy.set_training_mode(False)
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
        # The atoms beyond the old range begin as likely, together, as its end.
        weights, bias = _step_by(math.log(max(is_new.sum(), 1)), layers[0], network, observations)
        layers[0].weight.view(-1, head.n_atoms, len(weights))[:, is_new] -= weights
        layers[0].bias.view(-1, head.n_atoms)[:, is_new] -= bias
        network.value_range.copy_(th.tensor(ends))
        _follow_buffer(network)


def _step_by(size: float, layer: Any, network: Any, observations: Any) -> tuple[th.Tensor, th.Tensor]:
    """The least weights and bias that add about this to a layer's output for each observation, by ridge regression.

    A step in the bias alone is too large for an optimizer to unlearn, and keeps pulling Q towards the old range.
    One that outweighs the layer's own weights is unlearned by switching off the units before it, for good.
    """
    seen: list[th.Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        network(map_observations(lambda part: th.as_tensor(part[:_MOST_ROWS]).clone(), observations))
    rows = F.pad(seen[0].cpu().double(), (0, 1), value=1)
    ridge = _RIDGE * len(rows) + 1e-9 * rows.square().sum()  # large features would round the first term away
    products = rows @ rows.T + ridge * th.eye(len(rows))
    step = size * th.linalg.solve(products, rows).sum(0).to(layer.bias)
    share = (0.5 * layer.weight.norm(dim=1).mean() / (step[:-1].norm() + 1e-30)).clip(max=1)
    return share * step[:-1], share * step[-1] + (1 - share) * size
