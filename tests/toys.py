"""Small envs and helpers that the tests share."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, DuelingDQN, VanillaDQN

VARIANTS = [VanillaDQN, DoubleDQN, DuelingDQN, DuelingDoubleDQN]
ENGINES = ["dense", "torch"]
VECTOR = spaces.Box(-1, 1, (5,))
IMAGE = spaces.Box(0, 255, (3, 36, 40), np.uint8)
DICT = spaces.Dict({"vector": VECTOR, "state": spaces.Discrete(4), "bits": spaces.MultiBinary(3)})


class NoiseEnv(gym.Env):
    """Random observations and rewards. It checks the actions that it gets and keeps them."""

    def __init__(self, observation_space=VECTOR, action_space=None, length=7):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)
        self.length, self.actions = length, []

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(np.asarray(action).tolist())
        self.age += 1
        return (
            self.observe(),
            float(self.np_random.normal()),
            self.np_random.random() < 0.1,
            self.age >= self.length,
            {},
        )


class CountingEnv(gym.Env):
    """The observation counts the steps of the episode, and each step pays 1."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=10**9):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.full(1, self.age, np.float32), 1.0, False, self.age >= self.length, {}


class ScriptedBuffer(ReplayBuffer):
    """Hands out the same seeded batches to whoever asks."""

    def __init__(self, buffer_size, observation_space, action_space, n_step=False, **kwargs):
        super(ReplayBuffer, self).__init__(buffer_size, observation_space, action_space, "cpu")
        self.n_step, self.generator = n_step, np.random.default_rng(0)

    def _observations(self, space, count):
        if isinstance(space, spaces.Dict):
            return {key: self._observations(part, count) for key, part in space.items()}
        space.seed(int(self.generator.integers(2**31)))
        values = np.stack([np.atleast_1d(space.sample()) for _ in range(count)])
        if values.dtype == np.uint8:  # sprites on a background, as in a game
            values = np.where(self.generator.random(values.shape) < 0.1, values, values[0])
        return th.as_tensor(values)

    def sample(self, batch_size, env=None):
        def column(values):
            return th.as_tensor(values, dtype=th.float32)[:, None]

        return ReplayBufferSamples(
            self._observations(self.observation_space, batch_size),
            th.as_tensor(self.generator.integers(self.action_space.n, size=(batch_size, 1))),
            self._observations(self.observation_space, batch_size),
            column(self.generator.random(batch_size) < 0.3),
            column(2 * self.generator.normal(size=batch_size)),
            column(0.9 ** self.generator.integers(1, 4, batch_size)) if self.n_step else None,
        )


class Each(BaseCallback):
    """Calls a function with the model at every step; it stops training by returning False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


def policy_for(space):
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if len(space.shape) == 3 and min(space.shape[1:]) >= 36 else "MlpPolicy"


def scripted(algorithm, space=VECTOR, n_actions=3, n_step=False, **options):
    """A model that trains on scripted batches, whose target network differs from its online network."""
    env = NoiseEnv(space, spaces.Discrete(n_actions))
    buffer = {"replay_buffer_class": ScriptedBuffer, "replay_buffer_kwargs": {"n_step": n_step}}
    model = algorithm(policy_for(space), env, seed=0, device="cpu", **buffer, **options)
    assert "engine" not in options or model.engine.name == options["engine"]
    if not isinstance(model, VanillaDQN):
        model.set_logger(Logger(None, []))
    generator = th.Generator().manual_seed(1)
    with th.no_grad():
        for parameter in model.policy.parameters():
            spread = parameter.std() if parameter.dim() > 1 and parameter.numel() > 1 else 0.1
            parameter.add_(spread * th.randn(parameter.shape, generator=generator))
    return model


def weights(model):
    return model.policy.parameters_to_vector()


def small(algorithm=DoubleDQN, env=None, **options):
    env = NoiseEnv() if env is None else env
    defaults = {
        "seed": 0,
        "learning_starts": 10,
        "batch_size": 8,
        "buffer_size": 500,
        "target_update_interval": 20,
    }
    model = algorithm(policy_for(env.observation_space), env, **defaults | options)
    assert options.get("engine") not in ENGINES or model.engine.name == options["engine"]
    return model
