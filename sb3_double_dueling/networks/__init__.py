"""The Q-networks: SB3's single stream with any head and actions, and the dueling network."""

import math
from itertools import groupby
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as stock
from torch import nn

from sb3_double_dueling.actions import MAX_JOINT_ACTIONS, actions_for
from sb3_double_dueling.learning_rule.categorical import CategoricalHead
from sb3_double_dueling.learning_rule.heads import SCALAR, Head
from sb3_double_dueling.networks.extractors import GRID_CNNS
from sb3_double_dueling.networks.noisy import make_noisy
from sb3_double_dueling.networks.value_range import keep_with_weights

#: These extractors end in a dense layer, which gets what the layers after it get.
END_IN_DENSE = (NatureCNN, *GRID_CNNS)


def head_of(network: nn.Module) -> Head:
    return getattr(network, "output_head", SCALAR)


def outputs_of(network: Any, observations: Any) -> th.Tensor:
    """What an engine runs. With the scalar head that is the network itself, with its hooks and overrides."""
    return network.outputs(observations) if head_of(network).shape else network(observations)


def has_offset(space: spaces.Space) -> bool:
    """Whether a discrete space, or one in a Dict, starts somewhere else than at 0."""
    if isinstance(space, spaces.Dict):
        return any(map(has_offset, space.values()))
    return bool(np.any(getattr(space, "start", 0)))


def _from_zero(observations: Any, space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _from_zero(part, space[key]) for key, part in observations.items()}
    if not has_offset(space):
        return observations
    return observations.long() - th.as_tensor(np.int64(space.start), device=observations.device)


def with_wide_counts(space: spaces.Space) -> spaces.Space:
    """SB3 adds up the sizes of a ``MultiDiscrete`` in its own dtype. That overflows, unless it is int64."""
    if isinstance(space, spaces.Dict):
        parts = [(key, with_wide_counts(part)) for key, part in space.items()]
        return space if all(part is space[key] for key, part in parts) else spaces.Dict(parts)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.dtype != np.int64:
        return spaces.MultiDiscrete(space.nvec, start=space.start)
    return space


class NatureConvolutions(NatureCNN):
    """The three convolutions of SB3's ``NatureCNN`` without its dense layer, so that streams can split there."""

    def __init__(self, observation_space: spaces.Space, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim=1, normalized_image=normalized_image)
        self._features_dim = int(self.linear[0].in_features)  # type: ignore[arg-type]
        self.linear = nn.Sequential()


class QNetwork(stock.QNetwork):
    """SB3's Q-network, for any head and any actions. Calling it gives Q-values, and ``outputs`` what they come from.

    :param layer_norm: put a LayerNorm between each hidden Linear layer and its activation
    :param noisy: use noisy layers in place of the Linear ones
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        *args: Any,
        layer_norm: bool = False,
        noisy: bool = False,
        head: Head = SCALAR,
        max_joint_actions: int = MAX_JOINT_ACTIONS,
        **kwargs: Any,
    ) -> None:
        actions = actions_for(action_space, max_joint_actions)
        n_outputs = actions.n_outputs * math.prod(head.shape)
        super().__init__(observation_space, spaces.Discrete(n_outputs), *args, **kwargs)
        self.action_space, self.action_kind, self.output_head = action_space, actions, head
        self.layer_norm, self.noisy, self.max_joint_actions = layer_norm, noisy, max_joint_actions
        self._offset_observations = has_offset(self.observation_space)
        if layer_norm:
            self.q_net = self._make_mlp(self.features_dim, self.net_arch, n_outputs)
            for stack in self._extractor_stacks():
                if len(stack) == 2:
                    stack.insert(1, nn.LayerNorm(stack[0].out_features))
        if noisy:
            self.noise = make_noisy([*self._extractor_stacks(), self.q_net])
        if isinstance(head, CategoricalHead):
            keep_with_weights(self)

    def _extractor_stacks(self) -> list[Any]:
        return [module.linear for module in self.features_extractor.modules() if type(module) in END_IN_DENSE]

    def output_layers(self) -> list[Any]:
        return [self.q_net[-1]]

    def _make_mlp(self, n_inputs: int, hidden: list[int], n_outputs: int) -> nn.Sequential:
        norms: list[type[nn.Module]] = [nn.LayerNorm] if self.layer_norm else []
        return nn.Sequential(*create_mlp(n_inputs, n_outputs, hidden, self.activation_fn, post_linear_modules=norms))

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        if self._offset_observations:
            obs = _from_zero(obs, self.observation_space)
        return super().extract_features(obs, features_extractor)

    def _by_action(self, flat: th.Tensor) -> th.Tensor:
        return flat.unflatten(1, (-1, *self.output_head.shape)) if self.output_head.shape else flat

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        """Of shape ``(batch, actions, *head.shape)``."""
        return self.output_head.activate(self._by_action(super().forward(obs)))

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self.output_head.q_values(self.outputs(obs))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.action_kind.to_env(self.action_kind.greedy(self(observation)))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("layer_norm", "noisy", "max_joint_actions")}
        own["head"] = self.output_head
        return super()._get_constructor_parameters() | own


class _ScaleGradient(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: th.Tensor, scale: float) -> th.Tensor:
        ctx.scale = scale
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> tuple[th.Tensor, None]:  # type: ignore[override]
        return gradient * ctx.scale, None


@th.overrides.wrap_torch_function(lambda features, scale: (features,))  # so that a trace sees one call
def scale_gradient(features: th.Tensor, scale: float) -> th.Tensor:
    return _ScaleGradient.apply(features, scale)


class DuelingQNetwork(QNetwork):
    """Q = V + A - mean(A), from two streams on a shared trunk (Wang et al. 2016).

    :param net_arch: hidden layers of the trunk, after the features extractor
    :param stream_arch: hidden layers of each stream
    :param trunk_gradient_scale: factor on the gradient that the streams send into the trunk
    """

    def __init__(
        self, *args: Any, stream_arch: list[int] | None = None, trunk_gradient_scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.stream_arch, self.trunk_gradient_scale = stream_arch or [], trunk_gradient_scale
        self.trunk = self.q_net[:-1]
        del self.q_net
        width, each = self.net_arch[-1] if self.net_arch else self.features_dim, math.prod(self.output_head.shape)
        self.value_net = self._make_mlp(width, self.stream_arch, each)
        self.advantage_net = self._make_mlp(width, self.stream_arch, self.action_kind.n_outputs * each)
        if self.noisy:
            self.noise = make_noisy([*self._extractor_stacks(), self.trunk, self.value_net, self.advantage_net])

    def output_layers(self) -> list[Any]:
        return [self.value_net[-1], self.advantage_net[-1]]

    def value_and_advantages(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        """V, of shape ``(batch, 1)``, and A less its mean over the actions. With the scalar head, Q is their sum."""
        features = self.trunk(self.extract_features(obs, self.features_extractor))
        if self.trunk_gradient_scale != 1 and self.training and features.requires_grad:
            features = scale_gradient(features, self.trunk_gradient_scale)
        # In float32 under autocast too, where adding V would round the advantages away.
        value, advantages = (self._by_action(net(features).float()) for net in (self.value_net, self.advantage_net))
        return value, self._centered(advantages)

    def _centered(self, advantages: th.Tensor) -> th.Tensor:
        return advantages - advantages.mean(dim=1, keepdim=True)

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        value, advantages = self.value_and_advantages(obs)
        return self.output_head.activate(value + advantages)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"stream_arch": self.stream_arch, "trunk_gradient_scale": self.trunk_gradient_scale}
        return super()._get_constructor_parameters() | own


class BranchingQNetwork(DuelingQNetwork):
    """One V, and advantages that have a mean of 0 for each part of the action (Tavakoli, Pardo and Kormushev 2018)."""

    def _centered(self, advantages: th.Tensor) -> th.Tensor:
        runs = [(len(list(parts)), size) for size, parts in groupby(self.action_kind.sizes.tolist())]
        pieces, first = [], 0
        for n_parts, size in runs:  # neighbours of one size go together
            piece = advantages[:, first : first + n_parts * size].unflatten(1, (n_parts, size))
            pieces.append((piece - piece.mean(dim=2, keepdim=True)).flatten(1, 2))
            first += n_parts * size
        return th.cat(pieces, dim=1)
