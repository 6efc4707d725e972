"""Write own_code.zip: a model and a checkpoint of a script with code of its own. Its lines must not move.

Commit d26dcd8 (release 0.1.0) ran it on Python 3.10 and 3.11, in this folder, so that no absolute path is saved:

    PYTHONPATH=<a checkout of d26dcd8> python -c "import runpy; runpy.run_path('own_code.py', run_name='__main__')"
"""

import json
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_double_dueling import DoubleDQN, ResumeCheckpointCallback

GAIN = 3


class Waves(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = th.nn.ModuleList([th.nn.Linear(4, 4) for _ in range(2)])

    def forward(self, observations):
        return th.cat([th.tanh(GAIN * layer(observations)) for layer in self.layers], 1)


class HalvedDQN(DoubleDQN):
    def compute_target(self, batch, networks):
        return super().compute_target(batch, networks) / 2


def falling(start):
    return lambda left: start * (0.5 + left)


def main():
    network = {"features_extractor_class": Waves, "net_arch": [8]}
    model = HalvedDQN("MlpPolicy", "CartPole-v1", falling(0.01), 100, 8, 8, policy_kwargs=network, seed=1)
    with TemporaryDirectory() as scratch, zipfile.ZipFile("own_code.zip", "a", zipfile.ZIP_DEFLATED) as archive:
        model.learn(32, ResumeCheckpointCallback(32, scratch))
        Path(scratch, "q.json").write_text(json.dumps(model.predict_q(np.eye(4, dtype=np.float32)).tolist()))
        for path in Path(scratch).iterdir():
            archive.write(path, "{}.{}/".format(*sys.version_info) + path.name)


if __name__ == "__main__":
    main()
