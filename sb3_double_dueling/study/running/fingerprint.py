"""Telling whether the env is still the task that a study's earlier runs played."""

import hashlib
import random
import sys
import time
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from rl_zoo3.utils import get_class_by_name
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor

from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError, as_json, digest
from sb3_double_dueling.study.running.jobs import Job
from sb3_double_dueling.study.running.scoring import play_randomly, seeded
from sb3_double_dueling.study.running.user_code import UserCode

# A rollout ends at whichever comes first.
ROLLOUT_STEPS, ROLLOUT_SECONDS = 1024, 1.0
# An env that is only a little random can repeat itself by chance, so a difference must last this long.
RETRIES, RETRY_SECONDS = 30, 10.0
_CODE = f"code (on Python {sys.version_info.major}.{sys.version_info.minor})"

# For each part of a task, digests of more and more of it. Two fingerprints are compared as far as both go.
Fingerprint = dict[str, list[str]]


def check_tasks(jobs: Iterable[Job], folder: Path, started: list[str]) -> tuple[dict[str, Any], list[str]]:
    """
    Refuse an env that has changed since ``folder`` recorded it. Nothing is written.

    :param started: The folders of the runs that an earlier command started
    :return: What the folder should record, and the parts that could not be compared
    """
    path = folder / files.TASK
    record: dict[str, Any] = files.read_json(path) if path.exists() else {"tasks": {}, "unchecked_runs": started}
    not_compared: list[str] = []
    for key, job in {digest([job.spec.id, files.task_of(as_json(job.settings))]): job for job in jobs}.items():
        old = record["tasks"].get(key, {})
        new = _agreed(_fingerprint(job), _fingerprint(job))
        deadline = time.monotonic() + RETRY_SECONDS
        for _ in range(RETRIES):
            if _differences(old, new) and time.monotonic() < deadline:
                new = _agreed(new, _fingerprint(job))
        if changed := _differences(old, new):
            raise StudyError(
                f"{job.spec.id} is no longer the task that the runs in {folder} played. What changed: its "
                f"{', '.join(changed)}. Use another --out. If you are sure that no score would change, "
                f"delete {path}; the report then says that the earlier runs were not checked."
            )
        not_compared += [part for part in old if not (old[part] and new.get(part))]
        record["tasks"][key] = new | old
    return record, list(dict.fromkeys(not_compared))


def _agreed(first: Fingerprint, second: Fingerprint) -> Fingerprint:
    """What two rollouts share. The rest is chance that the env's seed does not decide."""
    return {part: [a for a, b in zip(first[part], second.get(part, []), strict=False) if a == b] for part in first}


def _differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    return [part for part in old if any(a != b for a, b in zip(old[part], new.get(part, []), strict=False))]


def _fingerprint(job: Job) -> Fingerprint:
    spec, task = job.spec, files.task_of(deepcopy(job.settings))
    generators = (random.Random, np.random.Generator, np.random.RandomState)
    registered = {key: value for key, value in spec.kwargs.items() if not isinstance(value, generators)}
    creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    wrappers = [
        next(iter(entry)) if isinstance(entry, dict) else entry for key in files.WRAPPERS for entry in task[key]
    ]
    classes = [get_class_by_name(name) if isinstance(name, str) else name for name in wrappers]
    with seeded(0), redirect_stdout(StringIO()), job.make_env(task) as env:
        code = UserCode([creator, type(env.unwrapped), classes, registered, task])
        # Each variable is a part of its own, so that one which counts steps is left out alone.
        described = {f"variable `{name}`": texts for name, texts in code.variables.items()} | {
            "time limit": task["env_kwargs"].get("max_episode_steps") or spec.max_episode_steps,
            "registered arguments": [registered, spec.additional_wrappers],
            "spaces": [files.label(env.observation_space), str(env.action_space)],
            _CODE: code.texts,
        }
        played = _rollout(env, job.has_masks)
    return {part: [digest(as_json(value))] for part, value in described.items()} | played


def _rollout(env: gym.Env, has_masks: bool) -> Fingerprint:
    """Play seeded random actions, and take digests after 1, 2, 4, ... steps."""
    hashes = {part: hashlib.sha256() for part in ("observations", "rewards", "episode ends")}
    digests: Fingerprint = {part: [] for part in hashes}
    monitor: Any = unwrap_wrapper(env, Monitor)
    with suppress(Exception):  # An env that breaks on the way is for the runs to report.
        steps = islice(play_randomly(env, has_masks, ROLLOUT_SECONDS), ROLLOUT_STEPS)
        for step, (observation, reward, *ends, _) in enumerate(steps, 1):
            # The monitor has the reward that is scored, from before any wrapper.
            for running, values in zip(
                hashes.values(), (observation, (reward, *monitor.rewards[-1:]), ends), strict=True
            ):
                running.update(_as_bytes(values))
            if step.bit_count() == 1:
                for part, running in hashes.items():
                    digests[part].append(running.hexdigest()[:12])
    return digests


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, dict | tuple):
        return b"".join(map(_as_bytes, value.values() if isinstance(value, dict) else value))
    return value.encode() if isinstance(value, str) else np.asarray(value, np.float32).tobytes()
