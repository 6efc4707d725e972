"""Interleaved rounds and median ratios: speed drifts, so only neighbours in time are compared."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import torch as th


class EnvClock:
    """Adds up the time inside the envs' own ``step`` and ``reset``."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, env: gym.Env) -> gym.Env:
        env.step, env.reset = self._timed(env.step), self._timed(env.reset)
        return env

    def _timed(self, method: Callable) -> Callable:
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        return call


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = th.get_num_threads()
    th.set_num_threads(count)
    try:
        yield
    finally:
        th.set_num_threads(before)


def thread_counts() -> list[int]:
    """What a peer is tried with, to find its best."""
    return sorted({1, th.get_num_threads()})


def interleave(peers: dict[str, Callable[[], object]], rounds: int, clock: EnvClock | None = None) -> dict:
    """For each peer, its "wall" and "learner" seconds in each round, after one round of warm-up."""
    clock = clock or EnvClock()
    times = {name: {"wall": [], "learner": []} for name in peers}
    for round_number in range(rounds + 1):
        for name in list(peers)[:: 1 if round_number % 2 else -1]:
            clock.seconds, start = 0.0, time.perf_counter()
            peers[name]()
            wall = time.perf_counter() - start
            if round_number:
                times[name]["wall"].append(wall)
                times[name]["learner"].append(wall - clock.seconds)
    return times


def fastest(times: dict, prefix: str, kind: str) -> str:
    return min((name for name in times if name.startswith(prefix)), key=lambda n: statistics.median(times[n][kind]))


def speedup(times: dict, ours: str, peer: str, kind: str) -> float:
    """The median ratio to the fastest peer whose name starts with ``peer``."""
    theirs = times[fastest(times, peer, kind)][kind]
    return statistics.median(a / b for a, b in zip(theirs, times[ours][kind], strict=True))


def play_side_by_side(act: Callable[[list], np.ndarray], make_env: Callable[[], gym.Env], count: int) -> np.ndarray:
    """The scores of episodes whose seeds no training uses, for an agent of any library."""
    envs, scores = [make_env() for _ in range(count)], np.zeros(count)
    playing = {index: env.reset(seed=10**6 + index)[0] for index, env in enumerate(envs)}
    while playing:
        for index, action in zip(list(playing), act(list(playing.values())), strict=True):
            playing[index], reward, terminated, truncated, _ = envs[index].step(action)
            scores[index] += reward
            if terminated or truncated:
                del playing[index]
    return scores
