"""The dueling policies, and single-stream twins of SB3's for what those cannot do."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as stock
from torch import nn

from sb3_double_dueling.networks import DuelingQNetwork, NatureConvolutions, QNetwork, with_wide_counts

#: A LayerNorm hides the scale of the features before it, so nothing keeps them from shrinking. From torch's small
#: initial weights, a few hundred updates can switch off every unit of the last convolution for good.
_CONVOLUTION_GAIN = 4


class MlpPolicy(stock.DQNPolicy):
    """SB3's ``MlpPolicy``, for discrete spaces that start anywhere.

    :param layer_norm: put a LayerNorm between each hidden Linear layer and its activation
    :param init_std: draw the weights from a normal distribution of this scale, cut at twice that, and zero the biases
    """

    _network_class: type[QNetwork] = QNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        *args: Any,
        layer_norm: bool = False,
        init_std: float | None = None,
        **kwargs: Any,
    ) -> None:
        if init_std is not None and not (isinstance(init_std, int | float) and 0 < init_std < math.inf):
            raise ValueError(f"`init_std` must be a number above 0, or None, not {init_std!r}.")
        self.layer_norm, self.init_std = layer_norm, init_std
        super().__init__(with_wide_counts(observation_space), *args, **kwargs)

    def _network_options(self) -> dict[str, Any]:
        return {"layer_norm": self.layer_norm}

    def make_q_net(self) -> QNetwork:
        arguments = self._update_features_extractor(self.net_args, features_extractor=None)
        network = self._network_class(**arguments, **self._network_options())
        self._initialize(network)
        return network.to(self.device)

    def _initialize(self, network: QNetwork) -> None:
        """Not in the network's constructor, which ``load`` hands an extractor that is already trained."""
        std = self.init_std
        for module in network.modules():
            if std is not None and isinstance(module, nn.Linear | nn.Conv2d):
                nn.init.trunc_normal_(module.weight, std=std, a=-2 * std, b=2 * std)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif std is None and self.layer_norm and type(module) in (NatureCNN, NatureConvolutions):
                for convolution in module.cnn[:-1:2]:  # type: ignore[index,union-attr]
                    convolution.weight.data *= _CONVOLUTION_GAIN

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._network_options() | {"init_std": self.init_std}


class CnnPolicy(MlpPolicy, stock.CnnPolicy):
    """The same for SB3's ``CnnPolicy``."""


class MultiInputPolicy(MlpPolicy, stock.MultiInputPolicy):
    """The same for SB3's ``MultiInputPolicy``."""


class DuelingMlpPolicy(MlpPolicy):
    """A dueling network. It takes the arguments of ``MlpPolicy`` above, whose ``net_arch`` sizes the trunk.

    :param stream_arch: hidden layers of the value stream and of the advantage stream; none by default
    :param trunk_gradient_scale: factor on the gradient that the streams send into the trunk
    """

    q_net: DuelingQNetwork
    _network_class = DuelingQNetwork

    def __init__(
        self,
        *args: Any,
        stream_arch: list[int] | None = None,
        trunk_gradient_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.stream_arch, self.trunk_gradient_scale = stream_arch, trunk_gradient_scale
        super().__init__(*args, **kwargs)

    def _network_options(self) -> dict[str, Any]:
        own = {"stream_arch": self.stream_arch, "trunk_gradient_scale": self.trunk_gradient_scale}
        return super()._network_options() | own

    def predict_value_and_advantages(
        self, observation: np.ndarray | dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """V, and A less its mean, for one observation or a batch. Q is ``V[..., None] + A``."""
        self.set_training_mode(False)
        tensor, is_batch = self.obs_to_tensor(observation)
        with th.no_grad():
            value, advantages = (part.cpu().numpy() for part in self.q_net.value_and_advantages(tensor))
        return (value[:, 0], advantages) if is_batch else (value[0, 0], advantages[0])


class DuelingCnnPolicy(DuelingMlpPolicy):
    """The network of Wang et al. (2016): two 512-unit streams from the third convolution.

    The gradient that enters the convolutions is scaled by 1/sqrt(2). ``features_dim`` among the
    ``features_extractor_kwargs`` sizes the streams, since they take the place of that layer of ``NatureCNN``.
    With another extractor, the defaults are those of ``DuelingMlpPolicy``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] = NatureConvolutions,
        features_extractor_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if features_extractor_class is NatureConvolutions:
            features_extractor_kwargs = dict(features_extractor_kwargs or {})
            width = features_extractor_kwargs.pop("features_dim", 512)
            # SB3's `net_arch` follows the 512-unit layer, which is in the streams here.
            if kwargs.get("stream_arch") is None:
                kwargs["stream_arch"], net_arch = [width, *(net_arch or [])], []
            kwargs.setdefault("trunk_gradient_scale", 1 / math.sqrt(2))
            net_arch = net_arch or []
        extractor = (features_extractor_class, features_extractor_kwargs)
        super().__init__(observation_space, action_space, lr_schedule, net_arch, activation_fn, *extractor, **kwargs)


class DuelingMultiInputPolicy(DuelingMlpPolicy, stock.MultiInputPolicy):
    """``DuelingMlpPolicy`` on SB3's ``CombinedExtractor``, for Dict observations."""


def with_one_stream(policy: str | type, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """A dueling policy's arguments for its single-stream twin, which gets the trunk and one stream."""
    kwargs = {key: value for key, value in policy_kwargs.items() if key != "trunk_gradient_scale"}
    if (stream := kwargs.pop("stream_arch", None)) is None:
        return kwargs
    if (
        policy == "CnnPolicy"
        and kwargs.setdefault("features_extractor_class", NatureConvolutions) is NatureConvolutions
    ):
        given = kwargs.get("features_extractor_kwargs") or {}
        kwargs["features_extractor_kwargs"] = {key: value for key, value in given.items() if key != "features_dim"}
    if (trunk := kwargs.get("net_arch")) is None:
        trunk = [] if kwargs.get("features_extractor_class") in (NatureCNN, NatureConvolutions) else [64, 64]
    return kwargs | {"net_arch": [*trunk, *stream]}


_STOCK = (stock.MlpPolicy, stock.CnnPolicy, stock.MultiInputPolicy)
_SINGLE_STREAM = (MlpPolicy, CnnPolicy, MultiInputPolicy)
_DUELING = (DuelingMlpPolicy, DuelingCnnPolicy, DuelingMultiInputPolicy)
SINGLE_STREAM_TWINS: dict[type, type[MlpPolicy]] = dict(zip(_STOCK, _SINGLE_STREAM, strict=True))
DUELING_TWINS: dict[type, type[MlpPolicy]] = dict(zip(_STOCK + _SINGLE_STREAM, _DUELING * 2, strict=True))
