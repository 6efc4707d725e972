"""Networks as people write them, for the benchmarks and the tests. Each comes with the observations that it is for."""

from functools import partial

import numpy as np
import torch as th
import torch.nn.functional as F
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_double_dueling import ImpalaCNN


class ResidualMlp(BaseFeaturesExtractor):
    def __init__(self, space, width=128):
        super().__init__(space, width)
        self.first = nn.Linear(space.shape[0], width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, observations):
        x = self.first(observations)
        for block in self.blocks:
            x = x + block(x)
        return F.relu(x)


class WindowAndVector(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 96)
        length, channels = space["window"].shape
        self.conv1, self.conv2 = nn.Conv1d(channels, 16, 5), nn.Conv1d(16, 32, 3)
        self.window, self.vector = nn.Linear(32 * (length - 6), 64), nn.Linear(space["vector"].shape[0], 32)

    def forward(self, observations):
        x = F.relu(self.conv2(F.relu(self.conv1(observations["window"].permute(0, 2, 1)))))
        return th.cat([self.window(x.view(len(x), -1)), self.vector(observations["vector"])], dim=1).relu()


class Convolutional(BaseFeaturesExtractor):
    """Some layers, and a dense one after them."""

    def __init__(self, space, layers, features_dim=128):
        super().__init__(space, features_dim)
        self.cnn = nn.Sequential(*layers(space.shape[0]), nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(self.cnn(th.zeros(1, *space.shape)).shape[1], features_dim), nn.ReLU())

    def forward(self, observations):
        return self.linear(self.cnn(observations))


def minigrid_layers(channels):
    sizes = [(channels, 16), (16, 32), (32, 64)]
    return [layer for size in sizes for layer in (nn.Conv2d(*size, 2), nn.ReLU())]


def minatar_layers(channels):
    return nn.Conv2d(channels, 16, 3), nn.ReLU()


def board_layers(channels):
    return (
        *(nn.Conv2d(channels, 32, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    )


class Attention(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 64)
        self.embed = nn.Linear(space.shape[1], 64)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)

    def forward(self, observations):
        return self.encoder(self.embed(observations)).mean(dim=1)


def _image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def _floats(*shape):
    return spaces.Box(-1, 1, shape)


NETWORKS = {
    "residual MLP": (_floats(20), ResidualMlp),
    "Conv1d beside a vector": (spaces.Dict(window=_floats(30, 5), vector=_floats(6)), WindowAndVector),
    "MiniGrid's CNN": (_image(3, 7, 7), partial(Convolutional, layers=minigrid_layers)),
    "MinAtar's CNN": (spaces.Box(0, 1, (4, 10, 10), bool), partial(Convolutional, layers=minatar_layers)),
    "padded CNN on a board": (spaces.Box(0, 1, (3, 8, 8), np.int8), partial(Convolutional, layers=board_layers)),
    "64x64 image in a Dict": (spaces.Dict(camera=_image(3, 64, 64), joints=_floats(10)), CombinedExtractor),
    "IMPALA trunk": (_image(3, 64, 64), ImpalaCNN),
    "attention over 10 entities": (_floats(10, 7), Attention),
}
