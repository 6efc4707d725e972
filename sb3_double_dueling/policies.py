"""The dueling policies, and single-stream ones for what SB3's cannot do."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as stock
from torch import nn

from sb3_double_dueling.actions import MAX_JOINT_ACTIONS, BranchingActions, actions_for
from sb3_double_dueling.learning_rule.heads import SCALAR, Head
from sb3_double_dueling.networks import (
    END_IN_DENSE,
    BranchingQNetwork,
    DuelingQNetwork,
    NatureConvolutions,
    QNetwork,
    has_offset,
    with_wide_counts,
)
from sb3_double_dueling.networks.extractors import (
    GRID_CNNS,
    PixelNorm,
    ScaledExtractor,
    SlimCNN,
    SmallCNN,
    SmallImageCombinedExtractor,
    is_small_grid,
    scalable_parts,
    small_images,
)

#: In these extractors, `cnn` is convolutions that each have a ReLU after them.
_PLAIN_CNNS = (NatureCNN, NatureConvolutions, SlimCNN, SmallCNN)
#: With `layer_norm` but no `pixel_norm`, nothing keeps the convolutions' outputs from shrinking. From torch's small
#: initial weights, a few hundred updates can switch off every unit of the last one for good.
_CONVOLUTION_GAIN = 4
#: A model's options that its policy takes too.
NETWORK_SWITCHES = ("layer_norm", "pixel_norm", "scale_observations", "noisy")
_POLICY_KEYWORDS = (
    *("pixel_norm", "scale_observations", "init_std"),
    *("stream_arch", "trunk_gradient_scale", "max_joint_actions"),
)


def _plain_convolutions(network: nn.Module) -> list[tuple[Any, int]]:
    """Each as the stack of layers that holds it, and its place there."""
    stacks: list[Any] = [module.cnn for module in network.modules() if type(module) in _PLAIN_CNNS]
    return [(stack, index) for stack in stacks for index, layer in enumerate(stack) if isinstance(layer, nn.Conv2d)]


class MlpPolicy(stock.DQNPolicy):
    """SB3's ``MlpPolicy``, for any head and actions, and for discrete spaces of any start and dtype.

    :param layer_norm: put a LayerNorm between each hidden Linear layer and its activation
    :param pixel_norm: the same for each convolution, over the channels of a pixel
    :param noisy: use noisy layers in place of the Linear ones
    :param scale_observations: put a fixed scaling, which the model sets at its first update, before the extractor
    :param init_std: draw the weights from a normal distribution of this scale, cut at twice that, and zero the biases
    :param stream_arch: hidden layers of each stream, after those of ``net_arch``; none by default
    :param trunk_gradient_scale: factor on the gradient that two streams send into the trunk; one stream ignores it
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        *args: Any,
        layer_norm: bool = False,
        pixel_norm: bool = False,
        noisy: bool = False,
        scale_observations: bool = False,
        head: Head = SCALAR,
        max_joint_actions: int = MAX_JOINT_ACTIONS,
        init_std: float | None = None,
        stream_arch: list[int] | None = None,
        trunk_gradient_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if init_std is not None and not (isinstance(init_std, int | float) and 0 < init_std < math.inf):
            raise ValueError(f"`init_std` must be a number above 0, or None, not {init_std!r}.")
        self.layer_norm, self.pixel_norm, self.init_std = layer_norm, pixel_norm, init_std
        # The last two only where they are on, so that a subclass's network need not know them.
        self._network_options: dict[str, Any] = {"layer_norm": layer_norm}
        self._network_options |= ({} if head == SCALAR else {"head": head}) | ({"noisy": True} if noisy else {})
        self.stream_arch, self.trunk_gradient_scale = stream_arch, trunk_gradient_scale
        self.max_joint_actions, self.scale_observations = max_joint_actions, scale_observations
        super().__init__(with_wide_counts(observation_space), *args, **kwargs)

    @property
    def _network_class(self) -> type[QNetwork]:
        return QNetwork

    def _streams(self) -> dict[str, Any]:
        return {"net_arch": [*self.net_arch, *(self.stream_arch or [])]}

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        space, extractor_class, options = (
            self.observation_space,
            self.features_extractor_class,
            self.features_extractor_kwargs,
        )
        if extractor_class is CombinedExtractor and small_images(space, options.get("normalized_image", False)):
            extractor_class = SmallImageCombinedExtractor
        extractor = extractor_class(space, **options)
        if self.pixel_norm:
            for stack, index in reversed(_plain_convolutions(extractor)):
                stack.insert(index + 1, PixelNorm(stack[index].out_channels))
        return ScaledExtractor(space, extractor) if self.scale_observations and scalable_parts(space) else extractor

    def make_q_net(self) -> QNetwork:
        arguments = self._update_features_extractor(self.net_args, features_extractor=None) | self._streams()
        network = self._network_class(**arguments, **self._network_options, max_joint_actions=self.max_joint_actions)
        self._initialize(network)
        return network.to(self.device)

    def _initialize(self, network: QNetwork) -> None:
        """Not in the network's constructor, which ``load`` hands an extractor that is already trained."""
        if (std := self.init_std) is not None:
            for layer in (module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d)):
                nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        elif self.layer_norm and not self.pixel_norm:
            for stack, index in _plain_convolutions(network):
                stack[index].weight.data *= _CONVOLUTION_GAIN

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _POLICY_KEYWORDS}
        return super()._get_constructor_parameters() | self._network_options | own


class CnnPolicy(MlpPolicy, stock.CnnPolicy):
    """The same for SB3's ``CnnPolicy``. Any streams take the place of ``NatureCNN``'s dense layer.

    An image or a board with a side of under 36 pixels gets ``SmallCNN``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if features_extractor_class is None and is_small_grid(observation_space):
            features_extractor_class = SmallCNN
        if features_extractor_class in END_IN_DENSE:
            net_arch = net_arch or []
        has_streams = isinstance(self, DuelingMlpPolicy) or kwargs.get("stream_arch") is not None
        features_extractor_class = features_extractor_class or (NatureConvolutions if has_streams else NatureCNN)
        if has_streams and features_extractor_class is NatureConvolutions:
            features_extractor_kwargs = dict(features_extractor_kwargs or {})
            width = features_extractor_kwargs.pop("features_dim", 512)
            # SB3's `net_arch` follows the 512-unit layer, which is in the streams here.
            if kwargs.get("stream_arch") is None:
                kwargs["stream_arch"], net_arch = [width, *(net_arch or [])], []
            kwargs.setdefault("trunk_gradient_scale", 1 / math.sqrt(2))
            net_arch = net_arch or []
        first = (
            action_space,
            lr_schedule,
            net_arch,
            activation_fn,
            features_extractor_class,
            features_extractor_kwargs,
        )
        super().__init__(observation_space, *first, *args, **kwargs)


class MultiInputPolicy(MlpPolicy, stock.MultiInputPolicy):
    """The same for SB3's ``MultiInputPolicy``."""


class DuelingMlpPolicy(MlpPolicy):
    """A dueling network: a value stream and an advantage stream, on a trunk that ``net_arch`` sizes."""

    q_net: DuelingQNetwork

    @property
    def _network_class(self) -> type[QNetwork]:
        branches = isinstance(actions_for(self.action_space, self.max_joint_actions), BranchingActions)
        return BranchingQNetwork if branches else DuelingQNetwork

    def _streams(self) -> dict[str, Any]:
        return {"stream_arch": self.stream_arch, "trunk_gradient_scale": self.trunk_gradient_scale}

    def predict_value_and_advantages(
        self, observation: np.ndarray | dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """V, and A less its mean, for one observation or a batch. Q is ``V[..., None] + A``."""
        self.set_training_mode(False)
        tensor, is_batch = self.obs_to_tensor(observation)
        with th.no_grad():
            if self.q_net.output_head.shape:  # the streams give parts of a distribution
                q_values = self.q_net(tensor)
                parts = (mean := q_values.mean(1, keepdim=True)), q_values - mean
            else:
                parts = self.q_net.value_and_advantages(tensor)
        value, advantages = (part.cpu().numpy() for part in parts)
        return (value[:, 0], advantages) if is_batch else (value[0, 0], advantages[0])


class DuelingCnnPolicy(DuelingMlpPolicy, CnnPolicy):
    """The network of Wang et al. (2016): two 512-unit streams from the third convolution.

    The gradient that enters the convolutions is scaled by 1/sqrt(2). ``features_dim`` among the
    ``features_extractor_kwargs`` sizes the streams, since they take the place of that layer of ``NatureCNN``.
    With another extractor, the defaults are those of ``DuelingMlpPolicy``.
    """


class DuelingMultiInputPolicy(DuelingMlpPolicy, MultiInputPolicy):
    """``DuelingMlpPolicy`` on SB3's ``CombinedExtractor``, for Dict observations."""


#: For each kind of observation, its policies from the plainest on.
_FAMILIES = (
    (stock.MlpPolicy, MlpPolicy, DuelingMlpPolicy),
    (stock.CnnPolicy, CnnPolicy, DuelingCnnPolicy),
    (stock.MultiInputPolicy, MultiInputPolicy, DuelingMultiInputPolicy),
)


def _has_our_extractor(model: Any) -> bool:
    if named := model.policy_kwargs.get("features_extractor_class"):
        return named in GRID_CNNS
    if model.policy_class is stock.CnnPolicy:
        return is_small_grid(model.observation_space)
    options = model.policy_kwargs.get("features_extractor_kwargs") or {}
    return bool(small_images(model.observation_space, options.get("normalized_image", False)))


def choose_policy(model: Any) -> type[stock.DQNPolicy]:
    """The plainest of its policy's family that serves a model. Files with SB3's own open without this package."""
    given, observations, actions = model.policy_class, model.observation_space, model.action_space
    keywords = [name for name in ("head", "noisy", "layer_norm", *_POLICY_KEYWORDS) if name in model.policy_kwargs]
    are_plain = isinstance(actions, spaces.Discrete) and not has_offset(actions) and not has_offset(observations)
    needs_ours = (
        keywords or not are_plain or with_wide_counts(observations) is not observations or _has_our_extractor(model)
    )
    base = DuelingMlpPolicy if model.dueling else MlpPolicy if needs_ours else stock.DQNPolicy
    family = next((family[family.index(given) :] for family in _FAMILIES if given in family), (given,))
    chosen = next((policy for policy in family if issubclass(policy, base)), given)
    if model.dueling and not issubclass(chosen, base):
        raise ValueError(
            f"{type(model).__name__} needs a dueling policy, and {chosen.__name__} has a single stream. "
            "Subclass DuelingMlpPolicy, DuelingCnnPolicy or DuelingMultiInputPolicy instead."
        )
    if not isinstance(actions, spaces.Discrete) and not issubclass(chosen, base):
        raise ValueError(f"The actions {actions} need a policy from sb3_double_dueling, not {chosen.__name__}.")
    is_shaped = model.head != "scalar" or any(getattr(model, name) for name in NETWORK_SWITCHES)
    if is_shaped and not issubclass(chosen, base):
        raise ValueError(f"`{keywords[0]}` needs a policy from sb3_double_dueling, not {chosen.__name__}.")
    return chosen
