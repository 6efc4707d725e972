"""The default replay buffer: storage, n-step windows and priorities behind SB3's interface."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, NStepReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.actions import actions_for
from sb3_double_dueling.common.arrays import first_non_finite
from sb3_double_dueling.replay.batch import Batch
from sb3_double_dueling.replay.storage import make_storage, with_rows
from sb3_double_dueling.storage.files import NewerFormat

if TYPE_CHECKING:
    from sb3_double_dueling.replay.priorities import Priorities

FORMAT_VERSION = 1
_SCALARS = ("actions", "rewards", "dones", "timeouts", "continues")


@cache
def _window_kernel() -> Callable[..., None]:
    from sb3_double_dueling.replay.windows import follow_windows

    return follow_windows


def _shaped(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(values)
    return values if values.shape == shape else values.reshape(shape)


def _checked(values: Any, shape: tuple[int, ...], dtype: Any, name: str) -> np.ndarray:
    """In the form in which they will be stored, since a large float64 is an infinite float32."""
    stored = _shaped(values, shape).astype(dtype, copy=False)
    if (place := first_non_finite(stored)) is not None:
        raise ValueError(f"The {name} of env {place[0]} holds {stored[place]}, so nothing was stored.")
    return stored


class CompactReplayBuffer(NStepReplayBuffer):
    """Keeps each frame once, makes n-step returns for any observation space, and can sample by priority.

    It takes the arguments of SB3's ``NStepReplayBuffer``. ``optimize_memory_usage`` has nothing left to save.
    """

    #: The columns that ``add`` was given as ``extras``. A name that starts with ``next_`` is read at a window's end.
    extras: Mapping[str, np.ndarray] = MappingProxyType({})
    #: The transitions that ``leave_out`` has named, once there are any.
    _left_out: np.ndarray | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        # The classes in between would allocate every observation twice.
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, spaces.Discrete(1), device, n_envs)
        # SB3 cannot count the parts of an action of several axes.
        self.action_space, self.action_dim = action_space, math.prod(action_space.shape or ())
        self.format_version = FORMAT_VERSION
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self.priorities: Priorities | None = None

        rows = (self.buffer_size, n_envs)
        self._is_dict = isinstance(observation_space, spaces.Dict)
        self._storages = {
            key: make_storage((*rows, *shape), np.dtype(space.dtype))
            for (key, shape), space in zip(self._parts(self.obs_shape).items(), self._spaces(), strict=True)
        }
        self.actions = np.zeros((*rows, self.action_dim), np.int64)
        self.rewards, self.dones, self.timeouts = (np.zeros(rows, np.float32) for _ in range(3))
        #: Whether the env's next slot holds the step that followed.
        self.continues = np.zeros(rows, bool)
        self._trajectories_open = False
        self._action_kind = actions_for(action_space)

    def _parts(self, observations: Any) -> Any:
        return observations if self._is_dict else {"": observations}

    def _whole(self, parts: dict[str, Any]) -> Any:
        return parts if self._is_dict else parts[""]

    def _spaces(self) -> list[spaces.Space]:
        return list(self._parts(self.observation_space).values())

    @property
    def observations(self) -> Any:  # type: ignore[override]
        return self._whole({key: storage.observations for key, storage in self._storages.items()})

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return self._whole({key: storage.next_observations for key, storage in self._storages.items()})

    def _arrays_with(self, n_slots: int) -> dict[str, Any]:
        storages = {key: storage.with_slots(n_slots) for key, storage in self._storages.items()}
        arrays: dict[str, Any] = {name: with_rows(getattr(self, name), n_slots) for name in _SCALARS}
        if self.extras:
            arrays["extras"] = {name: with_rows(column, n_slots) for name, column in self.extras.items()}
        return arrays | {"_storages": storages}

    def __getstate__(self) -> dict[str, Any]:
        """Without the empty slots, which are most of a short run's buffer."""
        return self.__dict__ | self._arrays_with(self.size()) | {"_action_kind": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise NewerFormat(f"replay format {state['format_version']}", FORMAT_VERSION)
        self.__dict__.update(state)
        self.__dict__.update(self._arrays_with(self.buffer_size), _action_kind=actions_for(self.action_space))

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict],
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Store a transition for each env, or raise ValueError and store nothing. Actions count from 0."""
        n_envs, obs, next_obs = self.n_envs, dict(self._parts(obs)), dict(self._parts(next_obs))
        action, reward = _shaped(action, self.actions.shape[1:]), _checked(reward, (n_envs,), np.float32, "reward")
        done = _checked(done, (n_envs,), np.float32, "done")
        self._action_kind.check(action)
        if extras and self.size() and extras.keys() == self.extras.keys():
            extras = {name: _shaped(extras[name], column.shape[1:]) for name, column in self.extras.items()}
        for key, storage in self._storages.items():
            form = storage.observations.shape[1:], storage.observations.dtype
            obs[key] = _checked(obs[key], *form, "observation")
            next_obs[key] = _checked(next_obs[key], *form, "next observation")
        self.add_checked(self._whole(obs), self._whole(next_obs), action, reward, done, infos, extras)

    def add_checked(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict],
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """``add`` for arrays that are known to be sound, with a row for each env."""
        slot, n_envs, continues = self.pos, self.n_envs, self.continues
        if extras or self.extras:
            self._add_extras(slot, extras or {}, 0)
        if self._left_out is not None:
            self._left_out[slot] = False
        continues[slot - 1] = self._trajectories_open
        for key, storage in self._storages.items():
            pair = (obs[key], next_obs[key]) if self._is_dict else (obs, next_obs)
            if pair[0].ndim != storage.observations.ndim - 1:  # a Discrete observation has no axis of its own
                pair = pair[0][:, None], pair[1][:, None]
            for env in storage.add(slot, *pair):
                continues[slot - 1, env] = False
        continues[slot] = False
        self._trajectories_open = True
        self.actions[slot] = action.reshape(n_envs, -1)
        self.rewards[slot], self.dones[slot] = reward, done
        if self.handle_timeout_termination:
            for env, info in enumerate(infos):
                self.timeouts[slot, env] = 1.0 if info.get("TimeLimit.truncated") else 0.0
        if self.priorities is not None:
            self.priorities.add(slot * n_envs, n_envs)
        self.pos = (slot + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def add_many(
        self,
        obs: Any,
        next_obs: Any,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        timeouts: np.ndarray,
        extras: Mapping[str, np.ndarray],
    ) -> None:
        """``add_checked`` for up to ``buffer_size`` steps in a row. Each array starts with the axes (steps, envs)."""
        slots = (self.pos + np.arange(len(rewards))) % self.buffer_size
        self._add_extras(slots, extras, 1)
        if self._left_out is not None:
            self._left_out[slots] = False
        goes_on = np.ones(rewards.shape, bool)
        goes_on[0] = self._trajectories_open
        for key, storage in self._storages.items():
            goes_on &= ~storage.add_many(slots, self._parts(obs)[key], self._parts(next_obs)[key])
        self.continues[slots - 1] = goes_on
        self.continues[slots[-1]], self._trajectories_open = False, True
        self.actions[slots] = actions.reshape(*rewards.shape, -1)
        self.rewards[slots], self.dones[slots] = rewards, dones
        self.timeouts[slots] = timeouts & self.handle_timeout_termination
        if self.priorities is not None:
            before_end = min(len(slots), self.buffer_size - self.pos)
            self.priorities.add(self.pos * self.n_envs, before_end * self.n_envs)
            self.priorities.add(0, (len(slots) - before_end) * self.n_envs)
        self.full = self.full or self.pos + len(slots) >= self.buffer_size
        self.pos = (self.pos + len(slots)) % self.buffer_size

    def _add_extras(self, slots: Any, extras: Mapping[str, np.ndarray], env_axis: int) -> None:
        if not (self.pos or self.full):
            self.extras = {
                name: np.zeros((self.buffer_size, *rows.shape[env_axis:]), rows.dtype) for name, rows in extras.items()
            }
        if extras.keys() != self.extras.keys():
            raise ValueError(f"The replay holds the columns {list(self.extras)}, and was given {list(extras)}.")
        for name, column in self.extras.items():
            column[slots] = extras[name]

    def leave_out(self, env: int) -> None:
        """Learn nothing from this env's latest transition, alone or in a window, since its target is unknown."""
        if self._left_out is None:
            self._left_out = np.zeros_like(self.continues)
        slot = (self.pos - 1) % self.buffer_size
        self._left_out[slot, env], self.continues[slot - 1, env] = True, False
        if self.priorities is not None:
            self.priorities.update(np.array([slot * self.n_envs + env]), np.zeros(1, np.float32))

    def end_trajectories(self) -> None:
        """What is added next does not go on from what was added last, even if the observations agree."""
        self._trajectories_open = False

    def reset(self) -> None:
        super().reset()
        self.end_trajectories()
        if self.priorities is not None:
            alpha, self.priorities = self.priorities.alpha, None
            self.prioritize(alpha)

    def prioritize(self, alpha: float | None) -> None:
        """Sample by priority with this exponent, or uniformly for None. A new exponent starts all equal."""
        if alpha is None:
            self.priorities = None
        elif self.priorities is None or self.priorities.alpha != alpha:
            from sb3_double_dueling.replay.priorities import Priorities

            self.priorities = Priorities(self.buffer_size * self.n_envs, alpha)
            self.priorities.add(0, self.size() * self.n_envs)

    def bytes_per_transition(self) -> float:
        tree = 0 if self.priorities is None else 16
        observations = sum(storage.bytes_per_transition() for storage in self._storages.values())
        columns = [*(getattr(self, name) for name in _SCALARS), *self.extras.values()]
        return observations + sum(column.strides[0] for column in columns) / self.n_envs + tree

    def warm_up(self) -> None:
        """Load the compiled code."""
        positions = np.empty(0, np.int64)
        self._gather(positions, None, None)
        if self.priorities is not None:
            self.priorities.update(*self.priorities.draw(np.empty(0), 1))

    def draw(self, uniforms: np.ndarray, env: VecNormalize | None, beta: float) -> tuple[Batch, np.ndarray]:
        """A transition for each random number in [0, 1), and the positions that ``priorities.update`` takes."""
        if (size := self.size()) == 0:
            raise ValueError("The replay buffer is empty.")
        if self.priorities is None:
            positions, weights = (uniforms * float(size * self.n_envs)).astype(np.int64), None
        else:
            positions, weights = self.priorities.draw(uniforms, beta)
        if self._left_out is not None and len(kept := np.flatnonzero(~self._left_out.take(positions))):
            rows = np.where(self._left_out.take(positions), np.resize(kept, len(positions)), np.arange(len(positions)))
            positions, weights = positions[rows], None if weights is None else weights[rows]
        return self._gather(positions, weights, env)[0], positions

    def _gather(
        self, positions: np.ndarray, weights: np.ndarray | None, env: VecNormalize | None
    ) -> tuple[Batch, np.ndarray]:
        """The batch that starts at these positions, and the positions where its windows end."""
        count = len(positions)
        window, discounts = np.zeros((2, count, self.n_steps), np.float32), np.empty(count, np.float32)
        ends, ring = np.empty(count, np.int64), (self.rewards, self.dones, self.timeouts, self.continues)
        _window_kernel()(positions, *ring, float(self.gamma), window, ends, discounts)
        if env is not None:
            window[0] = self._normalize_reward(window[0], env)
        returns = window[0, :, 0] if self.n_steps == 1 else np.einsum("ij,ij->i", window[0], window[1])
        observations: Any = {}
        next_observations: Any = {}
        if self._is_dict:
            for key, storage in self._storages.items():
                observations[key], next_observations[key] = storage.take(positions, ends)
        else:
            observations, next_observations = self._storages[""].take(positions, ends)
        if env is not None:
            observations, next_observations = (env.normalize_obs(observations), env.normalize_obs(next_observations))
        shape = self.action_space.shape
        actions = self.actions.reshape(-1, *shape).take(positions, 0) if shape else self.actions.take(positions)
        extras = self._take_extras(positions, ends) if self.extras else None
        return Batch(observations, actions, returns, next_observations, discounts, weights, extras), ends

    def _take_extras(self, starts: np.ndarray, ends: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: column.reshape(-1, *column.shape[2:]).take(ends if name.startswith("next_") else starts, 0)
            for name, column in self.extras.items()
        }

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A uniform sample in SB3's form, from NumPy's global generator. Training does not use that one."""
        return BaseBuffer.sample(self, batch_size, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        positions = (batch_inds * self.n_envs + np.random.randint(self.n_envs, size=len(batch_inds))).astype(np.int64)
        batch, ends = self._gather(positions, None, env)
        tensors = batch.convert(self.to_torch)
        lengths = (ends // self.n_envs - batch_inds) % self.buffer_size + 1
        terminated = self.dones.take(ends) * (1 - self.timeouts.take(ends))
        discounts = self.to_torch((self.gamma**lengths).astype(np.float32))[:, None] if self.n_steps > 1 else None
        return (DictReplayBufferSamples if self._is_dict else ReplayBufferSamples)(
            tensors.observations,
            tensors.actions.reshape(len(positions), -1),
            tensors.next_observations,
            self.to_torch(terminated)[:, None],
            tensors.rewards[:, None],
            discounts,
        )
