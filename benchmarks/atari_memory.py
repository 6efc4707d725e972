"""Resident memory with a full replay of 1M Space Invaders transitions, saved and loaded.

It writes 7 GB to a temporary folder inside the current one.
"""

import gc
import resource
import tempfile
import time
from pathlib import Path

import psutil

from sb3_double_dueling import DuelingDoubleDQN
from sb3_double_dueling.atari import make_native_atari_env


def show(stage: str) -> None:
    now, peak = psutil.Process().memory_info().rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{stage:40}{now / 1e6:8.1f} MB now{peak / 1e6:10.1f} MB at most", flush=True)


def measure(folder: Path) -> None:
    size, env = 1_000_000, make_native_atari_env("SpaceInvadersNoFrameskip-v4", n_envs=8, seed=0)
    options = {"buffer_size": size, "learning_starts": size, "n_steps": 3, "prioritized_replay": True}
    model = DuelingDoubleDQN("CnnPolicy", env, seed=0, **options)
    show("before learning")
    model.learn(size + 20_000)
    assert model.replay_buffer.full
    show(f"full, after {model._n_updates} updates")
    print(f"{model.replay_buffer.bytes_per_transition():.0f} bytes a transition")
    start = time.perf_counter()
    model.save_replay_buffer(folder / "replay")
    show(f"saved in {time.perf_counter() - start:.0f} s")
    del model
    gc.collect()
    model, start = DuelingDoubleDQN("CnnPolicy", env, seed=0, **options), time.perf_counter()
    model.load_replay_buffer(folder / "replay")
    show(f"loaded by a new model in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        measure(Path(scratch))
