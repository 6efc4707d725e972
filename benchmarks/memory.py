"""Resident memory of long runs.

python benchmarks/memory.py atari   # a full replay of 1M Space Invaders transitions, saved and loaded
python benchmarks/memory.py flat    # 2M LunarLander steps after the replay is full, with the callbacks on
"""

import argparse
import gc
import resource
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import psutil
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

from sb3_double_dueling import (
    DuelingDoubleDQN,
    OverestimationCallback,
    ResumeCheckpointCallback,
    TargetQCallback,
)
from sb3_double_dueling.atari import make_native_atari_env


def show(stage: str) -> None:
    now, peak = psutil.Process().memory_info().rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{stage:40}{now / 1e6:8.1f} MB now{peak / 1e6:10.1f} MB at most", flush=True)


def atari(folder: Path) -> None:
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


def flat(folder: Path) -> None:
    options = {
        "buffer_size": 100_000,
        "n_steps": 3,
        "prioritized_replay": True,
        "target_update_interval": 500,
    }
    model = DuelingDoubleDQN("MlpPolicy", "LunarLander-v3", seed=0, train_freq=8, **options)
    callbacks = [
        TargetQCallback(window=1),
        OverestimationCallback(gym.make("LunarLander-v3"), eval_freq=100_000),
        ResumeCheckpointCallback(100_000, str(folder)),
        EveryNTimesteps(300_000, ConvertCallback(lambda *_: show(f"{model.num_timesteps:,} steps") is None)),
    ]
    model.learn(2_400_000, callbacks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=["atari", "flat"])
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        {"atari": atari, "flat": flat}[parser.parse_args().run](Path(scratch))
