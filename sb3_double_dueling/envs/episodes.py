"""Playing evaluation episodes in batches, without touching training."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_double_dueling.actions import Actions, actions_for
from sb3_double_dueling.envs.masks import MaskReader, has_method, is_in_observation

# A batch of observations -> Q-values, shaped (batch, actions).
QFunction = Callable[[Any], np.ndarray]
# A greedy policy can go round for ever. This is Atari's own limit, were each frame a step.
STEP_CAP = 108_000
MAX_EPISODES = 100_000


def is_lost_life(info: dict[str, Any]) -> bool:
    """Whether an episode that has terminated is only one life of a game that goes on."""
    return "episode" not in info and info.get("lives", 0) > 0


@dataclass
class Episode:
    """
    One whole game, which on Atari spans several lives.

    :param max_q: The highest Q-value of a legal action at each state visited
    :param rewards: The reward of each step, as the env's outermost wrapper gave it
    :param terminals: Whether the return ends at each step (a lost life ends it, too)
    :param env_rewards: The env's own rewards, before any clipping or normalization. Their sum is the score.
        Filled only for an env with a ``Monitor``, in this process
    :param cut: Whether a time limit ended it
    :param truncated: Whether that limit was the env's own, and not ``max_steps``
    """

    max_q: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminals: list[bool] = field(default_factory=list)
    env_rewards: list[float] = field(default_factory=list)
    cut: bool = False
    truncated: bool = False

    def record(self, max_q: float, reward: float, done: bool, info: dict[str, Any], max_steps: float) -> bool:
        """Add one step, and return whether the game is over."""
        truncated = done and info.get("TimeLimit.truncated", False)
        self.max_q.append(max_q)
        self.rewards.append(reward)
        self.terminals.append(done and not truncated)
        ended = done and (truncated or not is_lost_life(info))
        if not ended and len(self.rewards) < max_steps:
            return False
        self.cut, self.truncated = bool(truncated or not ended), bool(truncated)
        return True


def monitored_rewards(env: VecEnv) -> list[list[float]]:
    """
    The list that each env's ``Monitor`` fills during the present game, for the envs in this process.

    Unlike ``info["episode"]``, it also gives the score of a game that an outer wrapper ends.
    """
    # Not get_attr: an outer wrapper may have "rewards" of its own.
    monitors = [unwrap_wrapper(member, Monitor) for member in getattr(env.unwrapped, "envs", [])]
    return [monitor.rewards for monitor in monitors if isinstance(monitor, Monitor)]


@dataclass
class _Table:
    """A vector env, and the games that are still going on in it, by position."""

    env: VecEnv
    observations: Any = None
    masks: MaskReader | None = None
    games: dict[int, tuple[Episode, np.random.Generator]] = field(default_factory=dict)


def play_episodes(
    q_function: QFunction,
    envs: Sequence[VecEnv],
    n_episodes: int,
    *,
    seed: int | Sequence[int],
    epsilon: float = 0.0,
    max_steps: float = STEP_CAP,
    actions: Actions | None = None,
    use_masking: bool | None = None,
) -> list[Episode]:
    """
    Play epsilon-greedy episodes, with one call of ``q_function`` for all the envs at each step.

    Exactly ``n_episodes`` are started and each is played to its end, so short ones are not favoured.
    Several envs of size one waste no step: each starts its next episode without waiting for the others.

    :param q_function: Maps a batch of observations to Q-values
    :param envs: The vector envs to play in
    :param n_episodes: How many whole games to play
    :param seed: Decides each episode's env seed and random actions
    :param epsilon: The probability of a uniformly random action
    :param max_steps: Stop an episode that has not ended after this many steps, with a warning
    :param actions: What the Q-values stand for, if not the default for the envs. ``rules_of`` gives a model's
    :param use_masking: Whether to take only legal actions. None does so if the envs have ``action_masks()``, or a
        mask in their observations
    """
    episodes: list[Episode] = []
    seeds = np.random.SeedSequence(seed).spawn(n_episodes)
    tables = [_Table(env) for env in envs]
    actions = actions or actions_for(envs[0].action_space)
    if use_masking is None:
        use_masking = is_in_observation(envs[0].observation_space) or has_method(envs[0])
    while True:
        for table in tables:
            if not table.games and len(episodes) < n_episodes:
                episodes += _start_games(table, seeds[len(episodes) : len(episodes) + table.env.num_envs])
                table.masks = MaskReader(table.env, actions, table.observations) if use_masking else None
        tables = [table for table in tables if table.games]
        if not tables:
            if any(episode.cut and not episode.truncated for episode in episodes):
                warnings.warn(
                    f"An evaluation episode had not ended after {max_steps:,} steps, and was cut.", stacklevel=2
                )
            return episodes
        q_values = q_function(_concatenate([table.observations for table in tables]))
        masks = [table.masks.current for table in tables if table.masks is not None]
        greedy = actions.greedy(q_values, np.concatenate(masks) if masks else None)
        max_q = actions.take(q_values, greedy).tolist()
        row = 0
        for table in tables:
            chosen = greedy[row : row + table.env.num_envs]
            for position, (_, rng) in table.games.items() if epsilon else ():
                own = chosen[position : position + 1]
                mask = None if table.masks is None else table.masks.current[position : position + 1]
                own[:] = actions.epsilon_greedy(own.copy, epsilon, 1, rng, mask)
            table.observations, rewards, dones, infos = table.env.step(actions.to_env(chosen))
            if table.masks is not None:
                table.masks.step(table.observations, dones, infos)
            for position, (episode, _) in list(table.games.items()):
                step = max_q[row + position], float(rewards[position]), bool(dones[position]), infos[position]
                if episode.record(*step, max_steps):
                    del table.games[position]
            row += table.env.num_envs


def _start_games(table: _Table, seeds: Sequence[np.random.SeedSequence]) -> list[Episode]:
    generators = [np.random.default_rng(seed) for seed in seeds]
    table.env.seed(int(generators[0].integers(2**30)))
    table.observations = table.env.reset()
    table.games = {position: (Episode(), rng) for position, rng in enumerate(generators)}
    episodes = [episode for episode, _ in table.games.values()]
    for episode, env_rewards in zip(episodes, monitored_rewards(table.env), strict=False):
        episode.env_rewards = env_rewards
    return episodes


def _concatenate(batches: list[Any]) -> Any:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def rules_of(model: Any) -> dict[str, Any]:
    """The arguments with which ``play_episodes`` chooses actions as this model does in training."""
    if not hasattr(model, "learner"):  # stock DQN and QR-DQN know no masks
        return {"use_masking": False}
    return {"actions": model.learner.actions, "use_masking": model.obeys_masks}


def q_function_of(model: BaseAlgorithm) -> QFunction:
    """The online network's Q-values, for our variants, stock DQN and QR-DQN (the mean of its quantiles)."""
    if hasattr(model, "predict_q"):
        return model.predict_q
    policy: Any = model.policy
    has_quantiles = hasattr(policy, "quantile_net")
    if not has_quantiles and not hasattr(policy, "q_net"):
        raise TypeError(f"{type(model).__name__} has no Q-network: expected a DQN or QR-DQN model")
    policy.set_training_mode(False)

    def q_values(observations: Any) -> np.ndarray:
        tensor, _ = policy.obs_to_tensor(observations)
        with th.no_grad():
            q = policy.quantile_net(tensor).mean(dim=1) if has_quantiles else policy.q_net(tensor)
        return q.cpu().numpy()

    return q_values


@contextmanager
def global_random_state_kept() -> Iterator[None]:
    """Put the global generators back afterwards: stock DQN and many envs draw from them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Seeding torch seeds every GPU. Asking for their states would start CUDA.
    cuda_states = th.cuda.get_rng_state_all() if th.cuda.is_initialized() else None
    try:
        with th.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if cuda_states is not None:
            th.cuda.set_rng_state_all(cuda_states)


@contextmanager
def normalized_as_in_training(model: BaseAlgorithm, env: VecEnv) -> Iterator[None]:
    """Make ``env`` scale observations and rewards as the model's own env does now, with frozen statistics."""
    source, target = model.get_vec_normalize_env(), unwrap_vec_normalize(env)
    if source is None and target is None:
        yield
        return
    if source is None or target is None:
        raise ValueError("Wrap the evaluation env in VecNormalize if, and only if, the training env is")
    own = dict(vars(target))
    # A VecNormalize's pickled state is all of it but the env that it wraps.
    vars(target).update(source.__getstate__(), num_envs=env.num_envs, training=False)
    try:
        yield
    finally:
        vars(target).clear()
        vars(target).update(own)
