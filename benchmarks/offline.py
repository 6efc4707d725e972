"""Logged data: loading it, and learning from it against d3rlpy's DiscreteCQL with the same data and settings.

    python benchmarks/offline.py load | speed | score

d3rlpy pins an older Gymnasium, so install it without its dependencies:

    pip install --no-deps d3rlpy && pip install gym structlog dataclasses-json colorama scikit-learn h5py click
"""

import argparse
import contextlib
import io
import runpy
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from timing import interleave, play_side_by_side, speedup, thread_counts, torch_threads

from sb3_double_dueling import DoubleDQN

record = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "learn_from_logs.py"))["record"]
ENV, N_ROWS = "LunarLander-v3", 100_000
SHARED = {"learning_rate": 1e-3, "batch_size": 64, "gamma": 0.99, "target_update_interval": 100}


def ours(log, seed):
    """A function that makes updates, and one that acts."""
    options = {"train_freq": 1, "max_grad_norm": None, "policy_kwargs": {"net_arch": [256, 256]}}  # as in d3rlpy
    model = DoubleDQN("MlpPolicy", ENV, seed=seed, **SHARED, **options).add_transitions(log)
    return model.learn_offline, lambda rows: model.predict(np.array(rows), deterministic=True)[0]


def theirs(log, seed):
    import d3rlpy

    d3rlpy.seed(seed)
    columns = [log[name] for name in ("observations", "actions", "rewards", "terminations")]
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = d3rlpy.dataset.MDPDataset(*columns, timeouts=log["truncations"] & ~log["terminations"])
    model = d3rlpy.algos.DiscreteCQLConfig(**SHARED).create()

    def fit(count):
        with contextlib.redirect_stdout(io.StringIO()):
            model.fit(dataset, count, count, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)

    return fit, lambda rows: model.predict(np.array(rows))


def load():
    log = {name: np.concatenate([column] * 100) for name, column in record(10_000).items()}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "log.npz"), **log)
        for prioritized in (False, True):
            seconds = []
            for _ in range(5):
                model, start = DoubleDQN("MlpPolicy", ENV, prioritized_replay=prioritized), time.perf_counter()
                model.add_transitions(path)
                seconds.append(time.perf_counter() - start)
            count = model.replay_buffer.size()
            print(f"{count:,} transitions, prioritized_replay={prioritized}: {statistics.median(seconds):.2f} s")


def speed(n_updates=1000):
    def on_threads(count, fit):
        with torch_threads(count):
            fit(n_updates)

    log = record(N_ROWS)
    peers = {f"d3rlpy, {n} threads": partial(on_threads, n, theirs(log, 0)[0]) for n in thread_counts()}
    times = interleave(peers | {"ours": partial(ours(log, 0)[0], n_updates)}, 7)
    for name, seconds in times.items():
        print(f"{name}: {n_updates / statistics.median(seconds['wall']):,.0f} updates a second")
    print(f"{speedup(times, 'ours', 'd3rlpy', 'wall'):.1f} times the speed of d3rlpy at its best")


def score(n_updates=20_000):
    log = record(N_ROWS)
    print(f"the pilot: {log['rewards'].sum() / (log['terminations'] | log['truncations']).sum():.0f}")
    for name, make in (("ours", ours), ("d3rlpy", theirs)):
        scores = []
        for seed in range(5):
            with torch_threads(1):
                fit, act = make(log, seed)
                fit(n_updates)
                scores.append(play_side_by_side(act, partial(gym.make, ENV), 100).mean())
        print(f"{name}: {np.mean(scores):.0f}, from the seeds' {np.round(scores)}", flush=True)


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(description=__doc__), {"load": load, "speed": speed, "score": score}
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
