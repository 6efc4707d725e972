"""Reading a torch Q-network as plain layers, if it is something that the kernels reproduce exactly."""

import re
from dataclasses import dataclass, field

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork as StockQNetwork
from torch import nn

from sb3_double_dueling.actions import actions_for
from sb3_double_dueling.networks import DuelingQNetwork, NatureConvolutions, QNetwork, head_of

#: An activation's place here is its ``kind`` in ``kernels.activate``.
ACTIVATIONS = (nn.LeakyReLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.ReLU)
_LETTERS = {nn.Conv2d: "C", nn.Flatten: "F", nn.Linear: "L", nn.LayerNorm: "N"} | dict.fromkeys(ACTIVATIONS, "a")
_DENSE = "(LN?a?)"
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_METHODS = ("forward", "extract_features", "outputs", "value_and_advantages")
#: Attributes of modules that the kernels copy.
SETTINGS = ("eps", "negative_slope", "alpha", "approximate", "trunk_gradient_scale", "normalize_images")


class Unsupported(Exception):
    """Says what the dense engine cannot reproduce."""


@dataclass(frozen=True)
class Network:
    observation_space: spaces.Space
    #: Of one sample: bytes of an image for convolutions, else float32 features.
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    pixel_scale: float
    one_hot: bool
    trunk: list[nn.Module]
    #: Value and advantage, or none.
    streams: list[list[nn.Module]] = field(default_factory=list)
    trunk_gradient_scale: float = 1.0

    @property
    def multiplications(self) -> int:
        """In one sample's forward pass."""
        total, pixels = 0, np.array(self.input_shape[1:])
        for layer in sum(self.streams, self.trunk):
            if isinstance(layer, nn.Conv2d):
                pixels = (pixels - layer.kernel_size) // layer.stride + 1
                total += layer.weight.numel() * int(pixels.prod())
            elif isinstance(layer, nn.Linear):
                total += layer.weight.numel()
        return total


def hook_tables(q_net: nn.Module) -> list[dict]:
    """Every table in which torch keeps hooks that a call of this network would run."""
    own = [getattr(module, name) for module in q_net.modules() for name in _MODULE_HOOKS]
    return own + [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]


def has_hooks(q_net: nn.Module) -> bool:
    try:
        return any(hook_tables(q_net))
    except AttributeError:  # a later torch has other names for the tables
        return True


def read_network(q_net: nn.Module) -> Network:
    """:raises Unsupported: for anything but the known layers, run the known way"""
    _require(type(q_net) in (StockQNetwork, QNetwork, DuelingQNetwork), f"the network {type(q_net).__name__}")
    assert isinstance(q_net, StockQNetwork)
    _require(not any(hook_tables(q_net)), "a hook on a module")
    for module in q_net.modules():
        _require(vars(module).keys().isdisjoint(_METHODS), f"a replaced method of {type(module).__name__}")
    parameters = [parameter for _, parameter in q_net.named_parameters(remove_duplicate=False)]
    _require(len(set(parameters)) == len(parameters), "a shared parameter")
    for parameter in parameters:
        _require(parameter.device.type == "cpu", f"the device {parameter.device}")
        _require(parameter.dtype == th.float32 and parameter.is_contiguous(), "weights that are not plain float32")

    space, trunk = q_net.observation_space, _extractor_layers(q_net)
    if isinstance(q_net, DuelingQNetwork):
        trunk += _layers(q_net.trunk)
        streams, scale = [_layers(q_net.value_net), _layers(q_net.advantage_net)], q_net.trunk_gradient_scale
    else:
        trunk += _layers(q_net.q_net)
        streams, scale = [], 1.0
    _require_pattern(trunk, f"((Ca?)+F)?{_DENSE}*")
    convolves = bool(trunk) and isinstance(trunk[0], nn.Conv2d)
    _require(not convolves or is_image_space(space), "convolutions on anything but images of bytes")
    _require(not convolves or (trunk[0].kernel_size, trunk[0].stride) == ((8, 8), (4, 4)), "this first convolution")
    input_shape = space.shape if convolves and space.shape else (_n_features(space),)
    shape = _output_shape(trunk, input_shape)
    for stream in streams:
        _require_pattern(stream, f"{_DENSE}*L")
    outputs = [_output_shape(stream, shape) for stream in streams] or [shape]
    output_shape = (actions_for(q_net.action_space).n_outputs, *head_of(q_net).shape)
    _require(outputs[-1] == (np.prod(output_shape),) and outputs[:-1] in ([], [(1,)]), "outputs of another size")
    used = {parameter for layer in sum(streams, trunk) for parameter in layer.parameters()}
    _require(used == set(parameters), "a parameter outside the layers")

    one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    pixel_scale = 1 / 255 if q_net.normalize_images else 1.0
    return Network(space, input_shape, output_shape, pixel_scale, one_hot, trunk, streams, scale)


def _require(condition: bool, obstacle: str) -> None:
    if not condition:
        raise Unsupported(obstacle)


def _require_pattern(layers: list[nn.Module], pattern: str) -> None:
    letters = "".join(_LETTERS[type(layer)] for layer in layers)
    _require(re.fullmatch(pattern, letters) is not None, "this order of layers")


def _n_features(space: spaces.Space) -> int:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return sum(int(get_flattened_obs_dim(part)) for part in parts)


def _extractor_layers(q_net: StockQNetwork) -> list[nn.Module]:
    extractor, space = q_net.features_extractor, q_net.observation_space
    if type(extractor) is NatureCNN:
        return _layers(extractor.cnn) + _layers(extractor.linear)
    if type(extractor) is NatureConvolutions:
        return _layers(extractor.cnn)
    if type(extractor) is CombinedExtractor and isinstance(space, spaces.Dict):
        flat = [(key, type(module)) for key, module in extractor.extractors.items()]
        _require(flat == [(key, nn.Flatten) for key in space], "images in a Dict observation")
        return []
    plain = type(extractor) is FlattenExtractor and type(extractor.flatten) is nn.Flatten
    _require(plain and not isinstance(space, spaces.Dict), f"the extractor {type(extractor).__name__}")
    return []


def _layers(module: nn.Module) -> list[nn.Module]:
    if type(module) is nn.Sequential:
        return [layer for child in module for layer in _layers(child)]
    _require(type(module) in _LETTERS, f"the module {type(module).__name__}")
    usual = getattr(module, "bias", True) is not None and getattr(module, "approximate", "none") == "none"
    if isinstance(module, nn.Conv2d):
        usual &= (module.padding, module.dilation, module.groups) == ((0, 0), (1, 1), 1)
    _require(usual, f"the options of {module}")
    return [module]


def _output_shape(layers: list[nn.Module], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The kernels do not check bounds, so layers that do not fit together are left to torch to report."""
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            pixels = (np.array(shape[1:]) - layer.kernel_size) // layer.stride + 1
            expected, shape = ((layer.out_channels, shape[0], *layer.kernel_size), (layer.out_channels, *pixels))
        elif isinstance(layer, nn.Linear):
            expected, shape = (layer.out_features, *shape), (layer.out_features,)
        elif isinstance(layer, nn.LayerNorm):
            expected = shape
        else:
            shape = (int(np.prod(shape)),) if isinstance(layer, nn.Flatten) else shape
            continue
        fits = layer.weight.shape == expected and layer.bias is not None and layer.bias.shape == shape[:1]
        _require(fits and min(shape) > 0, f"the shape of {layer}")
    return shape
