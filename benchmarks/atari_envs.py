"""Throughput of our Atari envs against SB3's wrappers, under random play.

Every contender stacks four frames. Rounds are interleaved, and ratios are medians over the rounds,
with their quartiles.
"""

import argparse
import time

import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from sb3_double_dueling.atari import AtariWrapper, make_native_atari_env


def seconds_per_step(env: VecEnv, actions: np.ndarray) -> float:
    start = time.perf_counter()
    for batch in actions:
        env.step(batch)
    return (time.perf_counter() - start) / actions.size


def measure(game: str, args: argparse.Namespace) -> str:
    env_id = f"{game}NoFrameskip-v4"
    wrapped = make_vec_env(env_id, args.n_envs, seed=0, wrapper_class=AtariWrapper)
    envs = {
        "native": make_native_atari_env(env_id, args.n_envs, seed=0),
        "AtariWrapper": VecFrameStack(wrapped, 4),
        "SB3": VecFrameStack(make_atari_env(env_id, args.n_envs, seed=0), 4),
    }
    if args.subproc:
        workers = make_atari_env(f"ale_py:{env_id}", args.n_envs, seed=0, vec_env_cls=SubprocVecEnv)
        envs["SB3 subproc"] = VecFrameStack(workers, 4)
    for env in envs.values():
        env.reset()

    rng = np.random.default_rng(0)
    times: dict[str, list[float]] = {name: [] for name in envs}
    for _ in range(args.rounds):
        actions = rng.integers(envs["SB3"].action_space.n, size=(args.steps, args.n_envs))
        for name in rng.permutation(list(envs)):
            times[name].append(seconds_per_step(envs[name], actions))
    for env in envs.values():
        env.close()

    baseline = np.array(times.pop("SB3"))
    line = f"{game:14} SB3 {np.median(baseline) * 1e6:4.0f} µs a step"
    for name, seconds in times.items():
        low, median, high = np.percentile(baseline / seconds, [25, 50, 75])
        line += f" | {name} {np.median(seconds) * 1e6:4.0f} µs, {median:.2f}x ({low:.2f} to {high:.2f})"
    return line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["SpaceInvaders", "Pong", "Breakout", "MsPacman"])
    parser.add_argument("--n-envs", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=100, help="steps of every env in a round")
    parser.add_argument("--subproc", action="store_true", help="also time SB3's SubprocVecEnv")
    args = parser.parse_args()
    for game in args.games:
        print(measure(game, args), flush=True)
