"""The zoo's command from start to end: `dueling_ddqn` beside the zoo's own `dqn`, each with its shipped settings.

The two run at the same time, each on one thread and through its own list of seeds. Each final agent is then scored.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import seaborn
from rl_zoo3.utils import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

EPISODES = 100
#: Added to the training seed, so that each agent has episodes of its own.
TEST_SEED = 1_000_000


def train(algo: str, env: str, seed: int, folder: Path) -> dict:
    folder /= f"{algo}-{env}-{seed}"
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo", algo, "--env", env, "--seed", str(seed), "-f", folder]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    agent = folder / algo / f"{env}_1" / f"{env}.zip"
    return {"env": env, "algo": algo, "seed": seed, "wall_seconds": round(seconds, 1), "agent": agent}


def score(run: dict) -> dict:
    agent = run.pop("agent")
    model, (settings, _) = ALGOS[run["algo"]].load(agent), get_saved_hyperparams(str(agent.with_suffix("")))
    seed = TEST_SEED + 10 * run["seed"]
    envs = create_test_env(
        run["env"], 10, seed=seed, should_render=False, hyperparams=settings, vec_env_cls=DummyVecEnv
    )
    mean, deviation = evaluate_policy(model, envs, EPISODES)
    return run | {"timesteps": model.num_timesteps, "score": round(mean, 2), "score_sd": round(deviation, 2)}


def plot(runs: pd.DataFrame, path: Path) -> None:
    names = {"dueling_ddqn": "dueling_ddqn, shipped settings", "dqn": "SB3's dqn, the zoo's settings"}
    runs = runs.assign(algo=runs.algo.map(names))
    grid = seaborn.relplot(
        runs, x="wall_seconds", y="score", hue="algo", style="algo", col="env", s=60, height=3, aspect=1.7,
        facet_kws={"sharex": False, "sharey": False, "xlim": (0, 1.05 * runs.wall_seconds.max())},
    )  # fmt: skip
    grid.set_axis_labels("Seconds for the whole command, on one core", f"Score over {EPISODES} episodes")
    grid.set_titles("{col_name}: a mark for each seed").legend.set_title("")
    grid.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+", help="such as CartPole-v1")
    parser.add_argument("--seeds", type=int, default=5, help="how many, counted from 11")
    parser.add_argument("--dqn-seeds", type=int, default=1)
    parser.add_argument("--csv", help="where to write a row for each run")
    parser.add_argument("--figure", help="where to draw them")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as logs, ThreadPoolExecutor(2) as pool:

        def train_all(algo: str, n_seeds: int) -> list[dict]:
            return [train(algo, env, seed, Path(logs)) for env in arguments.envs for seed in range(11, 11 + n_seeds)]

        ours, theirs = pool.map(train_all, ("dueling_ddqn", "dqn"), (arguments.seeds, arguments.dqn_seeds))
        runs = pd.DataFrame(map(score, ours + theirs))
    if arguments.csv:
        runs.to_csv(arguments.csv, index=False)
    if arguments.figure:
        plot(runs, arguments.figure)
    print(runs.groupby(["env", "algo"]).agg({"score": ["count", "mean", "min", "max"], "wall_seconds": "median"}))
