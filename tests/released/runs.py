"""How the stored runs were built, and what is compared in them. It uses only public names, so any version runs it."""

import itertools
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_double_dueling as dd


class Ticker(gym.Env):
    """Observations are a pattern that moves with each step. Episodes terminate and are truncated in turn."""

    def __init__(self, observation_space, first_action=0):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(3, start=first_action)
        self.episodes = self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps = self.episodes + 1, 0
        return pattern(self.observation_space, self.episodes), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        ended, is_odd = self.steps == 7, self.episodes % 2 == 1
        observation = pattern(self.observation_space, self.episodes + 3 * self.steps + int(action))
        return observation, float(action) - self.steps / 4, ended and is_odd, ended and not is_odd, {}


def pattern(space, phase):
    if isinstance(space, spaces.Dict):
        return {key: pattern(part, phase) for key, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return space.start + phase % space.n
    ramp = (np.arange(np.prod(space.shape)) * 7 + phase * 13).reshape(space.shape) % 256
    return (ramp if space.dtype == np.uint8 else ramp / 128 - 1).astype(space.dtype)


def ticker(space, n_envs=1, first_action=0, **options):
    return make_vec_env(partial(Ticker, space, first_action), n_envs, **options)


VECTOR = spaces.Box(-1, 1, (5,), np.float32)
vectors = partial(ticker, VECTOR)
dicts = partial(ticker, spaces.Dict(vector=VECTOR, place=spaces.Discrete(4)), n_envs=2)


def frames():
    return VecFrameStack(ticker(spaces.Box(0, 255, (1, 36, 36), np.uint8)), 4)


SETTINGS = {
    "learning_rate": 1e-3,
    "learning_starts": 16,
    "batch_size": 8,
    "buffer_size": 200,
    "target_update_interval": 26,
    "exploration_fraction": 2,
    "gamma": 0.9,
    "seed": 1,
}
SMALL = {"net_arch": [16, 16]}
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}
PRIORITIZED = {"prioritized_replay": True, "prioritized_replay_alpha": 0.7, "prioritized_replay_beta": 0.5}
#: By name: the class, the policy, the env, the policy's arguments, and the other settings.
MODELS = {
    "vanilla": ("VanillaDQN", "MlpPolicy", vectors, SMALL, {}),
    "double": ("DoubleDQN", "MlpPolicy", vectors, SMALL, {"loss": "mse", "max_grad_norm": None, "buffer_size": 50}),
    "dueling": ("DuelingDQN", "MlpPolicy", vectors, SMALL | {"stream_arch": [8]}, {"exploration_decay": 0.9}),
    "dueling_double": ("DuelingDoubleDQN", "MlpPolicy", vectors, SMALL, {"layer_norm": True, **PRIORITIZED}),
    "layer_norm": ("DoubleDQN", "MlpPolicy", vectors, SMALL | {"init_std": 0.1}, {"layer_norm": True, "n_steps": 3}),
    "first_action": ("DoubleDQN", "MlpPolicy", partial(vectors, first_action=1), SMALL, {}),
    "named_replay": (
        *("DoubleDQN", "MlpPolicy", vectors, SMALL),
        {"replay_buffer_class": dd.CompactReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.8}},
    ),
    "dict": ("VanillaDQN", "MultiInputPolicy", dicts, SMALL, {"layer_norm": True}),
    "dueling_dict": ("DuelingDQN", "MultiInputPolicy", dicts, SMALL, {"n_steps": 3, **PRIORITIZED}),
    "frames": (
        *("DoubleDQN", "CnnPolicy", frames, SMALL_CNN | {"optimizer_class": th.optim.RMSprop}),
        {"layer_norm": True, "learning_rate": 1e-5},
    ),
    "dueling_frames": (
        *("DuelingDoubleDQN", "CnnPolicy", frames, SMALL_CNN),
        {"n_steps": 3, "buffer_size": 50, **PRIORITIZED},
    ),
}
STEPS, MORE_STEPS = 64, 24

CHECKPOINT_STEP, CHECKPOINT_TOTAL = 120, 240


def normalized_env(folder):
    return VecNormalize(vectors(n_envs=2, monitor_dir=str(folder)))


def callbacks(folder):
    return [
        dd.TargetQCallback(window=2, csv_path=Path(folder, "target_q.csv")),
        dd.OverestimationCallback(VecNormalize(vectors()), 50, 2, csv_path=Path(folder, "overestimation.csv")),
        EvalCallback(VecNormalize(vectors()), None, None, 2, 25, str(folder), str(folder), verbose=0),
        dd.ResumeCheckpointCallback(30, folder, keep_last=2),
    ]


ZOO_RUN = "logs/ddqn/CartPole-v1_1"
ZOO_TOTAL = 4000
CHANGES = {"buffer_size": 1000, "policy_kwargs": "dict(net_arch=[16, 16])"}
STUDY = {
    "env": "CartPole-v1",
    "algos": ["dueling_ddqn"],
    "seeds": 3,
    "n_timesteps": 20_000,
    "hyperparams": CHANGES,
    "eval_episodes": 2,
    "n_evaluations": 4,
    "jobs": 1,
    "checkpoint_seconds": 0.1,
    "out": "study",
}
FINISHED, INTERRUPTED, PENDING = (f"study/dueling_ddqn/CartPole-v1_{number}" for number in (1, 2, 3))

COUNTERS = ("num_timesteps", "_n_updates", "_episode_num", "exploration_rate")
OPTIONS = (
    *("cumulative_reward", "gamma", "n_steps", "loss", "layer_norm", "exploration_decay", "batch_size"),
    *("buffer_size", "prioritized_replay", "prioritized_replay_alpha", "prioritized_replay_beta"),
)


def probe(space):
    observations = [pattern(space, phase) for phase in range(6)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([observation[key] for observation in observations]) for key in space}
    return np.array(observations)


def counters(model):
    return {name: getattr(model, name) for name in COUNTERS}


def model_contents(model):
    observations = probe(model.observation_space)
    with th.no_grad():
        target_q = model.q_net_target(model.policy.obs_to_tensor(observations)[0])
    optimizer = model.policy.optimizer.state_dict()["state"]
    return {
        **counters(model),
        **{name: getattr(model, name) for name in OPTIONS},
        "class": type(model).__name__,
        "q": model.predict_q(observations).tolist(),
        "target_q": target_q.tolist(),
        "optimizer": {name: [part[name].abs().sum().item() for part in optimizer.values()] for name in optimizer[0]},
        # These follow from where the stream of exploration stood.
        "actions": [model.predict(observations)[0].tolist() for _ in range(4)],
    }


def replay_contents(buffer):
    """Observations are given by their sum under weights that tell each place from the others."""
    slots = list(itertools.product(range(buffer.size()), range(buffer.n_envs)))

    def sums(observations):
        if isinstance(observations, dict):
            return {key: sums(part) for key, part in observations.items()}
        rows = np.array([observations[slot][env].ravel() for slot, env in slots], np.float64)
        return (rows @ np.cos(np.arange(rows.shape[1]))).tolist()

    columns = ("actions", "rewards", "dones", "timeouts")
    return {
        **{name: getattr(buffer, name) for name in ("pos", "full", "buffer_size", "n_envs", "n_steps", "gamma")},
        **{name: getattr(buffer, name)[: buffer.size()].ravel().tolist() for name in columns},
        "observations": sums(buffer.observations),
        "next_observations": sums(buffer.next_observations),
        "priorities": None if buffer.priorities is None else buffer.priorities.values[: len(slots)].tolist(),
    }


def sample_contents(buffer):
    """A sample shows where n-step windows end."""
    np.random.seed(0)
    sample = buffer.sample(64)
    return {
        name: None if (column := getattr(sample, name)) is None else column.ravel().tolist()
        for name in ("actions", "rewards", "dones", "discounts")
    }


def run_contents(model):
    contents = {"model": model_contents(model), "replay": replay_contents(model.replay_buffer)}
    if (normalize := model.get_vec_normalize_env()) is not None:
        for name in ("obs_rms", "ret_rms"):
            contents[name] = {key: np.ravel(value).tolist() for key, value in vars(getattr(normalize, name)).items()}
    return contents
