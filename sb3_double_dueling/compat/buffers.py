"""Working with SB3's replay buffers and users' own."""

import threading
import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling.common.arrays import rows_of
from sb3_double_dueling.compat.overrides import is_overridden
from sb3_double_dueling.replay.batch import NEXT_MASK, Batch
from sb3_double_dueling.replay.buffer import CompactReplayBuffer

STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
_global_random: Any = np.random  # its stubs lack the two functions below
_global_generator_lock = threading.Lock()


def is_compact(buffer: Any) -> bool:
    """Whether this is the default buffer, sampling in its own way."""
    return type(buffer) is CompactReplayBuffer or (
        isinstance(buffer, CompactReplayBuffer) and not any(map(is_overridden, (buffer.sample, buffer._get_samples)))
    )


def require_masks(buffer: Any) -> None:
    if not is_compact(buffer):
        raise ValueError(
            f"{type(buffer).__name__} has no room for masks. Use the default replay buffer, put the mask in the "
            "observation as 'action_mask', or set use_masking=False."
        )
    if NEXT_MASK not in buffer.extras and buffer.size():
        raise ValueError(
            "The replay was filled without masks, and use_masking=True needs them. "
            "Empty it with `replay_buffer.reset()`, or set use_masking=False."
        )


def fitted_to(model: Any, buffer: ReplayBuffer, truncate_last_traj: bool) -> ReplayBuffer:
    """A buffer that was read from a file, as the model's own."""
    for name in ("n_envs", "observation_space", "action_space"):
        if getattr(buffer, name) != getattr(model, name):
            raise ValueError(
                f"The replay buffer was saved with {name}={getattr(buffer, name)}, "
                f"and the model has {name}={getattr(model, name)}."
            )
    if type(buffer) in STOCK_BUFFERS and model.replay_buffer_class is None:
        buffer = to_compact(buffer)
    if isinstance(buffer, CompactReplayBuffer):
        buffer.end_trajectories()
    if isinstance(buffer, HerReplayBuffer):
        assert model.env is not None, "You must pass an environment at load time when using `HerReplayBuffer`"
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    buffer.device = model.device
    return buffer


def sample_foreign(
    buffer: ReplayBuffer, batch_size: int, env: VecNormalize | None, gamma: float, stream: np.random.Generator
) -> Batch:
    """A batch of tensors. These buffers draw from NumPy's global generator, so ``stream`` stands in for it."""
    with _global_generator_lock:
        users_generator = _global_random.get_bit_generator()
        _global_random.set_bit_generator(stream.bit_generator)
        try:
            samples = buffer.sample(batch_size, env=env)
        finally:
            _global_random.set_bit_generator(users_generator)
    discounts = getattr(samples, "discounts", None)
    discounts = (1 - samples.dones.float()) * (gamma if discounts is None else discounts)
    actions, rewards = (
        samples.actions.to(th.int64).reshape(-1, *(buffer.action_space.shape or ())),
        samples.rewards.reshape(-1),
    )
    if (lowest := int(actions.min())) < 0:  # NumPy would count it from the end
        raise ValueError(f"{type(buffer).__name__} gave the action {lowest}. A replay counts actions from 0.")
    return Batch(samples.observations, actions, rewards, samples.next_observations, discounts.reshape(-1))


def can_sample(buffer: ReplayBuffer) -> bool:
    """HER has nothing to give until an episode has ended."""
    return not isinstance(buffer, HerReplayBuffer) or bool(buffer.ep_length[: buffer.size()].any())


def end_trajectories(buffer: ReplayBuffer) -> None:
    """The envs are about to be reset, so no n-step return or relabelled goal may reach past what is stored."""
    if isinstance(buffer, CompactReplayBuffer):
        buffer.end_trajectories()
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it asks whether the episode really ends here
            buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
        buffer.timeouts[buffer.pos - 1, buffer.dones[buffer.pos - 1] == 0] = 1


def bytes_per_transition(buffer: ReplayBuffer) -> float:
    if isinstance(buffer, CompactReplayBuffer):
        return buffer.bytes_per_transition()
    members = [part for value in vars(buffer).values() for part in _values(value)]
    rows = (buffer.buffer_size, buffer.n_envs)
    return sum(part[0, :1].nbytes for part in members if isinstance(part, np.ndarray) and part.shape[:2] == rows)


def _values(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else [value]


def to_compact(stock: ReplayBuffer) -> CompactReplayBuffer:
    """The transitions of one of SB3's own buffers, oldest first."""
    size, space = stock.buffer_size, stock.observation_space
    compact = CompactReplayBuffer(size * stock.n_envs, space, stock.action_space, stock.device, stock.n_envs)
    compact.handle_timeout_termination = stock.handle_timeout_termination
    # With this option SB3 keeps each next observation in the following slot, over the oldest observation.
    in_one_array = stock.optimize_memory_usage
    following = stock.observations if in_one_array else stock.next_observations
    oldest = stock.pos - size + in_one_array if stock.full else 0
    for slot in range(oldest, stock.pos):
        compact.add(
            rows_of(stock.observations, slot),
            rows_of(following, (slot + in_one_array) % size),
            stock.actions[slot],
            stock.rewards[slot],
            stock.dones[slot],
            [{"TimeLimit.truncated": timeout} for timeout in stock.timeouts[slot]],
        )
    return compact
