"""The CPU time that it takes to win 95% of connect four games against a random player, on one thread.

    python benchmarks/connect_four.py [--seeds N]

Ours is examples/connect_four.py, tested once, at its end. MaskablePPO has its defaults. It is tested after every second
rollout and stopped at the first pass, which favours it. Tests are not timed. Needs `pip install pettingzoo`.
"""

import argparse
import runpy
import statistics
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from timing import play_side_by_side, torch_threads

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "connect_four.py"))
GOAL, N_GAMES, MOST_STEPS = 0.95, 2000, 200_000


class BoardAlone(gym.ObservationWrapper):
    """The form in which sb3-contrib takes masks."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = env.observation_space["observation"]

    def observation(self, observation):
        self.mask = observation["action_mask"]
        return observation["observation"]

    def action_masks(self):
        return self.mask


def win_rate(model) -> float:
    def act(rows):
        boards, masks = (np.array([row[key] for row in rows]) for key in ("observation", "action_mask"))
        observations = boards if isinstance(model, MaskablePPO) else {"observation": boards, "action_mask": masks}
        return model.predict(observations, deterministic=True, action_masks=masks)[0]

    return (play_side_by_side(act, EXAMPLE["ConnectFour"], N_GAMES) > 0).mean()


def run_ours(seed: int) -> tuple[float, int, float]:
    start = time.process_time()
    model = EXAMPLE["train"](seed=seed)
    return time.process_time() - start, model.num_timesteps, win_rate(model)


def run_ppo(seed: int) -> tuple[float, int, float]:
    model, seconds, rate = MaskablePPO("MlpPolicy", BoardAlone(EXAMPLE["ConnectFour"]()), seed=seed), 0.0, 0.0
    while rate < GOAL and model.num_timesteps < MOST_STEPS:
        start = time.process_time()
        model.learn(2 * model.n_steps, reset_num_timesteps=False)
        seconds, rate = seconds + time.process_time() - start, win_rate(model)
    return seconds, model.num_timesteps, rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    ratios = []
    with torch_threads(1):
        EXAMPLE["train"](1100)  # to load the compiled code
        for seed in range(parser.parse_args().seeds):
            results = {"DuelingDoubleDQN": run_ours(seed), "MaskablePPO": run_ppo(seed)}
            for name, (seconds, steps, rate) in results.items():
                print(f"seed {seed}, {name}: {rate:.1%} after {steps:,} steps and {seconds:.1f} s", flush=True)
            ratios.append(results["DuelingDoubleDQN"][0] / results["MaskablePPO"][0])
    print(f"The median share of MaskablePPO's CPU time is {statistics.median(ratios):.2f}")
