"""Speed-ups against SB3's DQN on many networks, sizes, spaces and features.

The columns are ``VanillaDQN``, ``DoubleDQN``, and ``DoubleDQN`` with ``engine="torch"``.

python benchmarks/shapes.py [WORD ...]   # only the rows whose name has one of the words
"""

import io
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from networks import NETWORKS
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from timing import EnvClock, interleave, speedup, thread_counts, torch_threads
from torch import nn

from sb3_double_dueling import DoubleDQN, OverestimationCallback, ResumeCheckpointCallback, TargetQCallback, VanillaDQN
from sb3_double_dueling.atari import make_native_atari_env

CLOCK = EnvClock()
SECONDS_A_ROUND = 0.25
FOLDER = tempfile.TemporaryDirectory()


class OnTorch(DoubleDQN):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, engine="torch")


OURS = (VanillaDQN, DoubleDQN, OnTorch)


class NoiseEnv(gym.Env):
    """Random observations: nothing in them is sparse or repeats."""

    def __init__(self, observation_space, n_actions=4):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(n_actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), self.np_random.random() < 0.01, False, {}


def named(env_id):
    return lambda: CLOCK.wrap(gym.make(env_id))


def noise(space, n_actions=4):
    return lambda: CLOCK.wrap(NoiseEnv(space, n_actions))


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


ACROBOT, VECTOR = named("Acrobot-v1"), spaces.Box(-1, 1, (20,))


def build(algorithm, env=ACROBOT, policy="MlpPolicy", batch_size=32, options=None, **policy_kwargs):
    settings = {"buffer_size": 20_000, "batch_size": batch_size, "learning_starts": 4, "seed": 0}
    settings |= {"exploration_initial_eps": 0.05, "target_update_interval": 1000}
    return algorithm(policy, env(), policy_kwargs=policy_kwargs, **settings | (options or {}))


def learning(callback=None, stock_callback=None, steps=4, **description):
    def prepare(algorithm):
        model = build(algorithm, **description)
        make = stock_callback if algorithm is DQN else callback
        extra = make() if make else None
        return lambda repeats: model.learn(steps * model.n_envs * repeats, extra, reset_num_timesteps=False)

    return prepare


def repeating(action, steps=40, **description):
    def prepare(algorithm):
        call = action(build(algorithm, **description).learn(steps))
        return lambda repeats: [call() for _ in range(repeats)]

    return prepare


@th.no_grad()
def stock_q(model, observations):
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).numpy()


def predicting(count, q_values=False):
    def action(model):
        batch = np.stack([model.observation_space.sample() for _ in range(count)])
        observations = batch[0] if count == 1 else batch
        if q_values:
            return partial(getattr(type(model), "predict_q", stock_q), model, observations)
        return partial(model.predict, observations, deterministic=True)

    return action


def new_path():
    return Path(tempfile.mkdtemp(dir=FOLDER.name), "file")


def constructing(steps):
    def action(model):
        construct = partial(
            type(model),
            "CnnPolicy" if len(model.observation_space.shape) == 3 else "MlpPolicy",
            model.env,
            buffer_size=20_000,
        )
        return (lambda: construct().learn(steps)) if steps else construct

    return action


def saving(model):
    return lambda: model.save(io.BytesIO())


def loading(model):
    model.save(file := io.BytesIO())
    return partial(type(model).load, file)


def saving_replay(model):
    return partial(model.save_replay_buffer, new_path())


def loading_replay(model):
    model.save_replay_buffer(path := new_path())
    return partial(model.load_replay_buffer, path)


def evaluation():
    return EvalCallback(Monitor(ACROBOT()), n_eval_episodes=1, eval_freq=2000, verbose=0)


PONG = {"env": lambda: make_native_atari_env("PongNoFrameskip-v4", 4), "policy": "CnnPolicy"}
FULL_REPLAY = {"steps": 20_000, "options": {"learning_starts": 20_000}}
DEFAULT_REPLAY = {"steps": 20_000, "options": {"learning_starts": 20_000, "buffer_size": 1_000_000}}
FULL_PONG = PONG | {"steps": 4000, "options": {"learning_starts": 4000, "buffer_size": 4000}}
ROWS = {
    name: learning(env=noise(space), policy="MultiInputPolicy", features_extractor_class=extractor, net_arch=[64])
    for name, (space, extractor) in NETWORKS.items()
}
ROWS |= {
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
    "2 actions": learning(env=noise(VECTOR, 2)),
    "500 actions": learning(env=noise(VECTOR, 500)),
    "1 env": learning(),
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
    "EvalCallback every 2,000 steps": learning(evaluation, evaluation, steps=2000),
    "OverestimationCallback, against that": learning(
        lambda: OverestimationCallback(ACROBOT(), 2000, 1), evaluation, steps=2000
    ),
    "ResumeCheckpointCallback every 2,000 steps, against CheckpointCallback": learning(
        lambda: ResumeCheckpointCallback(2000, new_path()),
        lambda: CheckpointCallback(2000, new_path(), save_replay_buffer=True),
        steps=2000,
    ),
    "AdamW": learning(optimizer_class=th.optim.AdamW),
    "RMSprop": learning(optimizer_class=th.optim.RMSprop),
    "SGD (torch engine)": learning(optimizer_class=th.optim.SGD),
    "noise images, 3x40x40": learning(env=noise(image(3, 40, 40)), policy="CnnPolicy"),
    "noise images, 12x84x84": learning(env=noise(image(12, 84, 84)), policy="CnnPolicy"),
    "predict 1 observation": repeating(predicting(1)),
    "predict 1,000 observations": repeating(predicting(1000)),
    "predict 1,000 noise images": repeating(predicting(1000), env=noise(image(4, 84, 84)), policy="CnnPolicy"),
    "predict_q 1 observation, against q_net": repeating(predicting(1, q_values=True)),
    "predict_q 1,000 observations, against q_net": repeating(predicting(1000, q_values=True)),
    "evaluate_policy": repeating(lambda model: partial(evaluate_policy, model, Monitor(ACROBOT()), 1)),
    "construct": repeating(constructing(0)),
    "construct, Atari": repeating(constructing(0), **PONG),
    "construct and learn to the first update": repeating(constructing(104)),
    "save to memory": repeating(saving),
    "save to disk": repeating(lambda model: partial(model.save, new_path())),
    "save to memory, Atari": repeating(saving, **PONG),
    "load": repeating(loading),
    "load, Atari": repeating(loading, **PONG),
    "save a replay of 20,000 to disk": repeating(saving_replay, **FULL_REPLAY),
    "save a replay of 20,000 in the default 1M slots": repeating(saving_replay, **DEFAULT_REPLAY),
    "save a replay of 4,000 to disk, Atari": repeating(saving_replay, **FULL_PONG),
    "load a replay of 20,000": repeating(loading_replay, **FULL_REPLAY),
    "load a replay of 20,000 in the default 1M slots": repeating(loading_replay, **DEFAULT_REPLAY),
    "load a replay of 4,000, Atari": repeating(loading_replay, **FULL_PONG),
}


def measure(prepare) -> list[float]:
    peers = {algorithm.__name__: (algorithm, th.get_num_threads()) for algorithm in OURS}
    peers |= {f"SB3 on {count}": (DQN, count) for count in thread_counts()}
    runs = {name: prepare(algorithm) for name, (algorithm, _) in peers.items()}
    for run in runs.values():
        run(2)
    start = time.perf_counter()
    runs["SB3 on 1"](1)
    repeats = max(1, round(SECONDS_A_ROUND / (time.perf_counter() - start)))

    def turn(name):
        with torch_threads(peers[name][1]):
            runs[name](repeats)

    times = interleave({name: partial(turn, name) for name in runs}, 5, CLOCK)
    return [speedup(times, algorithm.__name__, "SB3", "learner") for algorithm in OURS]


if __name__ == "__main__":
    for row, prepare in ROWS.items():
        if any(word in row for word in sys.argv[1:] or [""]):
            print(f"| {row} | " + " | ".join(f"{ratio:.1f}x" for ratio in measure(prepare)) + " |", flush=True)
