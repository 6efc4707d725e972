"""Feature extractors that SB3 lacks: for small images, a slim one, IMPALA's, and for numbers of any size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_double_dueling.common.counts import as_count

#: The pixels a side that the three convolutions of ``NatureCNN`` need.
NATURE_SIDE = 36
#: ``SmallCNN`` halves an image until it has no more cells than this.
_MAX_CELLS = 49
#: A network learns well from numbers up to this size.
_LARGE = 10.0


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal neighbours are the sides of a square. Without such a pair, the channels are the shorter end."""
    return shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] < shape[0])


def grid_sides(space: Any) -> tuple[int, ...]:
    """The height and width of an image or a board, and nothing for any other space."""
    if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3):
        return ()
    return space.shape[:2] if _has_channels_last(space.shape) else space.shape[1:]


def is_small_grid(space: spaces.Space) -> bool:
    return min(grid_sides(space), default=NATURE_SIDE) < NATURE_SIDE


def is_large_image(space: spaces.Space) -> bool:
    """Whether ``NatureCNN`` takes it."""
    return is_image_space(space) and sorted(space.shape or ())[1] >= NATURE_SIDE


def small_images(space: spaces.Space, normalized_image: bool = False) -> list[str]:
    """The entries of a Dict that SB3 would send through ``NatureCNN``, and that are too small for it."""
    parts = space.items() if isinstance(space, spaces.Dict) else ()
    return [key for key, part in parts if is_small_grid(part) and is_image_space(part, False, normalized_image)]


class _GridCNN(BaseFeaturesExtractor):
    """Convolutions and a dense layer, on three axes with the channels first or last."""

    def __init__(self, space: Any, features_dim: int, channels_last: bool | None) -> None:
        if not grid_sides(space):
            name = type(self).__name__
            raise ValueError(f"{name} needs a Box of three axes, with channels first or last, not {space}.")
        super().__init__(space, features_dim)
        self.channels_last = _has_channels_last(space.shape) if channels_last is None else channels_last
        self._channels_and_sides = (space.shape[2], *space.shape[:2]) if self.channels_last else space.shape

    def _build(self, layers: list[nn.Module], n_outputs: int) -> None:
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(n_outputs, self.features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(observations.permute(0, 3, 1, 2) if self.channels_last else observations))


class SmallCNN(_GridCNN):
    """Padded 3x3 convolutions and a dense layer, for images and boards from 1x1 to about 35x35, of any dtype.

    The first convolution has 16 filters. Those that follow have 32, and halve the sides down to 49 cells or fewer.

    :param features_dim: the width of the dense layer
    :param channels_last: whether the channels are the last axis; by default the shape decides
    :param normalized_image: SB3 passes it to switch off checks that are not made here
    """

    def __init__(
        self,
        observation_space: Any,
        features_dim: int = 128,
        channels_last: bool | None = None,
        normalized_image: bool = False,
    ) -> None:
        super().__init__(observation_space, features_dim, channels_last)
        channels, *sides = self._channels_and_sides
        layers, channels = [nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU()], 16
        while channels == 16 or math.prod(sides) > _MAX_CELLS:
            stride = 2 if math.prod(sides) > _MAX_CELLS else 1
            layers += [nn.Conv2d(channels, 32, 3, stride, padding=1), nn.ReLU()]
            channels, sides = 32, [math.ceil(side / stride) for side in sides]
        self._build(layers, channels * math.prod(sides))


class SlimCNN(_GridCNN):
    """``NatureCNN`` with half of its filters and dense units, or any other convolutions without padding.

    :param features_dim: the width of the dense layer
    :param convolutions: for each, the number of filters, the side of a filter and the stride
    :param channels_last: whether the channels are the last axis; by default the shape decides
    :param normalized_image: SB3 passes it to switch off checks that are not made here
    """

    def __init__(
        self,
        observation_space: Any,
        features_dim: int = 256,
        convolutions: Sequence[Sequence[int]] = ((16, 8, 4), (32, 4, 2), (32, 3, 1)),
        channels_last: bool | None = None,
        normalized_image: bool = False,
    ) -> None:
        super().__init__(observation_space, features_dim, channels_last)
        if np.array(convolutions, object).shape[1:] != (3,):
            raise ValueError(f"`convolutions` must list (filters, side, stride) for each, not {convolutions!r}.")
        layers, (channels, *sides) = [], self._channels_and_sides
        for numbers in convolutions:
            filters, size, stride = (as_count("convolutions: each number", number) for number in numbers)
            if size > min(sides):
                raise ValueError(
                    f"An image of shape {observation_space.shape} is too small for the `convolutions` {convolutions}: "
                    f"a filter of side {size} is left with {sides[0]}×{sides[1]} pixels."
                )
            layers += [nn.Conv2d(channels, filters, size, stride), nn.ReLU()]
            channels, sides = filters, [(side - size) // stride + 1 for side in sides]
        self._build(layers, channels * math.prod(sides))


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, images: th.Tensor) -> th.Tensor:
        return images + self.second(self.first(images.relu()).relu())


class ImpalaCNN(_GridCNN):
    """The residual network of IMPALA (Espeholt et al. 2018), for images and boards.

    It has three stages of 16, 32 and 32 filters. Each is a convolution, a max-pooling that halves the sides, and two
    residual blocks. A dense layer follows.

    :param features_dim: the width of the dense layer
    :param width: multiplies the number of filters
    :param channels_last: whether the channels are the last axis; by default the shape decides
    :param normalized_image: SB3 passes it to switch off checks that are not made here
    """

    def __init__(
        self,
        observation_space: Any,
        features_dim: int = 256,
        width: int = 1,
        channels_last: bool | None = None,
        normalized_image: bool = False,
    ) -> None:
        super().__init__(observation_space, features_dim, channels_last)
        width, layers, (channels, *sides) = as_count("width", width), [], self._channels_and_sides
        for filters in (16 * width, 32 * width, 32 * width):
            layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [_ResidualBlock(filters), _ResidualBlock(filters)]
            channels, sides = filters, [math.ceil(side / 2) for side in sides]
        self._build([*layers, nn.ReLU()], channels * math.prod(sides))


GRID_CNNS = (SmallCNN, SlimCNN, ImpalaCNN)


class PixelNorm(nn.LayerNorm):
    """A LayerNorm over the channels of each pixel."""

    def forward(self, images: th.Tensor) -> th.Tensor:
        return super().forward(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SmallImageCombinedExtractor(CombinedExtractor):
    """SB3's ``CombinedExtractor``, with ``SmallCNN`` for the images that are too small for ``NatureCNN``."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False):
        keys, features = small_images(observation_space, normalized_image), spaces.Box(0, np.inf, (cnn_output_dim,))
        others = spaces.Dict([(key, features if key in keys else part) for key, part in observation_space.items()])
        super().__init__(others, cnn_output_dim, normalized_image)
        self._observation_space = observation_space
        self.extractors.update({key: SmallCNN(observation_space[key], cnn_output_dim) for key in keys})


def _parts(observations: Any) -> Any:
    return observations if isinstance(observations, dict | spaces.Dict) else {"": observations}


def scalable_parts(space: spaces.Space) -> list[str]:
    """The Boxes whose bounds allow large numbers. Small images count, since their bytes are often codes."""
    return [
        key
        for key, part in _parts(space).items()
        if isinstance(part, spaces.Box)
        and max(-float(part.low.min()), float(part.high.max())) > _LARGE
        and (is_small_grid(part) or not is_image_space(part))
    ]


class _Scale(nn.Module):
    offset: th.Tensor
    factor: th.Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self._is_image, self._is_grid = is_image_space(space), bool(grid_sides(space))
        self.register_buffer("offset", th.zeros(1 if self._is_grid else space.shape))
        self.register_buffer("factor", th.ones_like(self.offset))

    def forward(self, values: th.Tensor) -> th.Tensor:
        return values * self.factor if self._is_grid else (values - self.offset) * self.factor

    def fit(self, values: th.Tensor) -> None:
        if self._is_grid:  # every cell alike, as a convolution needs
            largest = float(values.abs().max())
            self.factor[:] = 1 / largest if largest > (0 if self._is_image else _LARGE) else 1
            return
        values = values.double().reshape(-1, *self.offset.shape)
        mean, is_large = values.mean(0), values.abs().amax(0) > _LARGE
        # A number that has hardly moved so far, such as an account's balance, may yet move by its own size.
        deviation = values.std(0, correction=0)
        spread = th.where(deviation > 1e-3 * mean.abs(), deviation, mean.abs())
        self.offset.copy_(th.where(is_large, mean, 0))
        self.factor.copy_(th.where(is_large, 1 / spread, 1))


class ScaledExtractor(BaseFeaturesExtractor):
    """Another extractor, behind a fixed scaling that is saved and exported with the network."""

    is_fitted: th.Tensor

    def __init__(self, observation_space: spaces.Space, extractor: BaseFeaturesExtractor) -> None:
        super().__init__(observation_space, extractor.features_dim)
        self.extractor, self._keys = extractor, scalable_parts(observation_space)
        self.scales = nn.ModuleList(_Scale(_parts(observation_space)[key]) for key in self._keys)
        self.register_buffer("is_fitted", th.zeros(1))

    def forward(self, observations: Any) -> th.Tensor:
        if not isinstance(observations, dict):
            return self.extractor(self.scales[0](observations))
        scaled = {key: scale(observations[key]) for key, scale in zip(self._keys, self.scales, strict=True)}
        return self.extractor(observations | scaled)

    def fit(self, observations: Any, normalize_images: bool) -> None:
        """Give each feature that exceeds 10 in this batch a mean of 0 and a deviation of 1. Leave the others."""
        for key, scale in zip(self._keys, self.scales, strict=True):
            values = th.as_tensor(_parts(observations)[key])
            scale.fit(preprocess_obs(values, _parts(self._observation_space)[key], normalize_images))  # type: ignore[operator]
        self.is_fitted.fill_(1)
