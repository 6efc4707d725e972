"""Filling a model's replay from logged data."""

import warnings
from itertools import accumulate
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.common.arrays import rows_of
from sb3_double_dueling.compat import buffers
from sb3_double_dueling.compat.overrides import is_overridden
from sb3_double_dueling.offline.reading import MASK_COLUMNS, Table, Transitions, read_transitions
from sb3_double_dueling.replay import CompactReplayBuffer, memory
from sb3_double_dueling.replay.batch import MASK, NEXT_MASK

_SLOTS_AT_ONCE = 1024


def add_transitions(model: Any, data: Any) -> None:
    table, buffer = Table(data), model.replay_buffer
    model._configure_replay()
    found = read_transitions(table, model.observation_space, model.learner.actions, model.obeys_masks)
    if model.use_masking is None and not model.obeys_masks and MASK_COLUMNS[0] in table.columns:
        warnings.warn("The data has masks, which this model leaves unused. Pass use_masking=True.", stacklevel=3)
    count, n_envs = table.length, buffer.n_envs
    n_slots = -(-count // n_envs)
    if n_slots > buffer.buffer_size:
        raise ValueError(
            f"The data has {count:,} transitions, and the replay holds {buffer.buffer_size * n_envs:,}. "
            f"Make the model with buffer_size={n_slots * n_envs}."
        )
    memory.check_replay_fits(buffer, count)
    if (excess := buffer.size() + n_slots - buffer.buffer_size) > 0:
        warnings.warn(f"The replay is full, so its oldest {excess * n_envs:,} transitions make room.", stacklevel=3)

    # Each env's column of the replay takes a stretch of the data. They overlap if the rows do not divide evenly.
    firsts = np.linspace(0, count - n_slots, n_envs).round().astype(np.int64)
    buffers.end_trajectories(buffer)
    for slot in range(0, n_slots, _SLOTS_AT_ONCE):
        _store(buffer, found, firsts + np.arange(slot, min(slot + _SLOTS_AT_ONCE, n_slots))[:, None])
    buffers.end_trajectories(buffer)
    if (normalizer := model.get_vec_normalize_env()) is not None and normalizer.training:
        _update_statistics(normalizer, found)


def _store(buffer: Any, found: Transitions, rows: np.ndarray) -> None:
    """:param rows: of shape ``(slots, envs)``"""
    dones, timeouts = found.terminations[rows] | found.truncations[rows], found.truncations[rows]
    columns = [rows_of(column, rows) for column in (found.observations, found.next_observations, found.actions)]
    columns += [found.rewards[rows], dones]
    extras = {name: mask[rows] for name, mask in zip((MASK, NEXT_MASK), found.masks, strict=False)}
    if isinstance(buffer, CompactReplayBuffer) and not is_overridden(buffer.add):
        buffer.add_many(*columns, timeouts, extras)  # type: ignore[call-arg]
        return
    for slot in np.arange(len(rows)):
        infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts[slot]]
        buffer.add(*[rows_of(each, slot) for each in columns], infos, *[rows_of(extras, slot)] * bool(extras))


def _update_statistics(normalizer: VecNormalize, found: Transitions) -> None:
    """As if the data had passed through it, since it scales the replay's samples."""
    if normalizer.norm_obs:
        trackers: Any = normalizer.obs_rms
        for key, tracker in trackers.items() if isinstance(trackers, dict) else [(..., trackers)]:
            values = found.observations[key]
            tracker.update(values.astype(np.float64).reshape(-1, *tracker.mean.shape))
    if normalizer.norm_reward:
        carried = np.roll(normalizer.gamma * ~(found.terminations | found.truncations), 1).tolist()
        steps = zip(carried, found.rewards.tolist(), strict=True)
        returns = accumulate(steps, lambda total, step: total * step[0] + step[1], initial=0.0)
        normalizer.ret_rms.update(np.array(list(returns))[1:])
