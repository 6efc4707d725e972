"""``DoubleDQN`` against SB3's DQN on sizes, spaces and features that the engine was not tuned on.

python benchmarks/shapes.py [WORD ...]   # only the rows whose name has one of the words
"""

import io
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from timing import EnvClock, interleave, speedup, thread_counts, torch_threads
from torch import nn

from sb3_double_dueling import DoubleDQN, TargetQCallback

CLOCK = EnvClock()
SECONDS_A_ROUND = 0.25


class NoiseEnv(gym.Env):
    """Random observations: nothing in them is sparse or repeats."""

    def __init__(self, observation_space, n_actions=4):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(n_actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), self.np_random.random() < 0.01, False, {}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 64)
        first = nn.Conv2d(space.shape[0], 16, 5, 3) if len(space.shape) == 3 else nn.Identity()
        self.layers = nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.LazyLinear(64), nn.ReLU())
        self(th.zeros(1, *space.shape))

    def forward(self, observations):
        return self.layers(observations)


def named(env_id):
    return lambda: CLOCK.wrap(gym.make(env_id))


def noise(space, n_actions=4):
    return lambda: CLOCK.wrap(NoiseEnv(space, n_actions))


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


ACROBOT, VECTOR = named("Acrobot-v1"), spaces.Box(-1, 1, (20,))


def build(algorithm, env=ACROBOT, policy="MlpPolicy", batch_size=32, options=None, **policy_kwargs):
    settings = {"buffer_size": 20_000, "batch_size": batch_size, "learning_starts": 16, "seed": 0}
    settings |= {"exploration_initial_eps": 0.05, "target_update_interval": 1000}
    return algorithm(policy, env(), policy_kwargs=policy_kwargs, **settings | (options or {}))


def learning(callback=None, **description):
    def prepare(algorithm):
        model = build(algorithm, **description)
        extra = callback() if callback and algorithm is not DQN else None
        return lambda repeats: model.learn(4 * model.n_envs * repeats, extra, reset_num_timesteps=False)

    return prepare


def repeating(action, **description):
    def prepare(algorithm):
        call = action(build(algorithm, **description).learn(40))
        return lambda repeats: [call() for _ in range(repeats)]

    return prepare


def predicting(count):
    def action(model):
        batch = np.stack([model.observation_space.sample() for _ in range(count)])
        return partial(model.predict, batch[0] if count == 1 else batch, deterministic=True)

    return action


def loading(model):
    model.save(file := io.BytesIO())
    return partial(type(model).load, file)


ROWS = {
    "width 16, batch 8": learning(net_arch=[16, 16], batch_size=8),
    "width 128, batch 64": learning(net_arch=[128, 128], batch_size=64),
    "width 64, batch 1024": learning(batch_size=1024),
    "width 512, batch 256": learning(net_arch=[512, 512], batch_size=256),
    "width 1024, batch 8": learning(net_arch=[1024, 1024], batch_size=8),
    "width 1024, batch 1024": learning(net_arch=[1024, 1024], batch_size=1024),
    "five layers of 128": learning(net_arch=[128] * 5),
    "tanh, width 256, batch 128": learning(net_arch=[256, 256], batch_size=128, activation_fn=nn.Tanh),
    "tanh, width 1024, batch 1024": learning(net_arch=[1024, 1024], batch_size=1024, activation_fn=nn.Tanh),
    "Discrete(500) observations": learning(env=named("Taxi-v4")),
    "Dict observations": learning(env=noise(spaces.Dict(a=VECTOR, b=spaces.Discrete(9))), policy="MultiInputPolicy"),
    "500 actions": learning(env=noise(VECTOR, 500)),
    "8 envs": learning(env=lambda: make_vec_env(ACROBOT, 8)),
    "64 envs": learning(env=lambda: make_vec_env(ACROBOT, 64)),
    "VecNormalize": learning(env=lambda: VecNormalize(make_vec_env(ACROBOT))),
    "HER": learning(
        env=lambda: CLOCK.wrap(BitFlippingEnv(8)),
        policy="MultiInputPolicy",
        options={"replay_buffer_class": HerReplayBuffer},
    ),
    "5-step returns": learning(options={"n_steps": 5}),
    "TargetQCallback(window=1)": learning(callback=lambda: TargetQCallback(1)),
    "AdamW": learning(optimizer_class=th.optim.AdamW),
    "RMSprop (torch engine)": learning(optimizer_class=th.optim.RMSprop),
    "custom extractor (torch engine)": learning(features_extractor_class=Extractor),
    "noise images, 3x40x40": learning(env=noise(image(3, 40, 40)), policy="CnnPolicy"),
    "noise images, 12x84x84": learning(env=noise(image(12, 84, 84)), policy="CnnPolicy"),
    "noise images, custom extractor (torch engine)": learning(
        env=noise(image(3, 64, 64)), policy="CnnPolicy", features_extractor_class=Extractor
    ),
    "predict 1 observation": repeating(predicting(1)),
    "predict 1,000 observations": repeating(predicting(1000)),
    "predict 1,000 noise images": repeating(predicting(1000), env=noise(image(4, 84, 84)), policy="CnnPolicy"),
    "evaluate_policy": repeating(lambda model: partial(evaluate_policy, model, Monitor(ACROBOT()), 1)),
    "construct": repeating(lambda model: partial(type(model), "MlpPolicy", model.env)),
    "save to memory": repeating(lambda model: lambda: model.save(io.BytesIO())),
    "load": repeating(loading),
}


def measure(prepare) -> float:
    threads = {"ours": th.get_num_threads()} | {f"SB3 on {count}": count for count in thread_counts()}
    runs = {name: prepare(DoubleDQN if name == "ours" else DQN) for name in threads}
    for run in runs.values():
        run(5)
    start = time.perf_counter()
    runs["SB3 on 1"](2)
    repeats = max(1, round(2 * SECONDS_A_ROUND / (time.perf_counter() - start)))

    def turn(name):
        with torch_threads(threads[name]):
            runs[name](repeats)

    return speedup(interleave({name: partial(turn, name) for name in runs}, 5, CLOCK), "ours", "SB3", "learner")


if __name__ == "__main__":
    for row, prepare in ROWS.items():
        if any(word in row for word in sys.argv[1:] or [""]):
            print(f"| {row} | {measure(prepare):.1f}x |", flush=True)
