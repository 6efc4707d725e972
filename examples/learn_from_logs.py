"""Learn to land from the logs of a careless pilot, without playing a step."""

import sys

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from sb3_double_dueling import DoubleDQN

COLUMNS = ("observations", "actions", "next_observations", "rewards", "terminations", "truncations")


def record(steps):
    """Gymnasium's own autopilot, with three actions in ten taken at random."""
    env, chance, rows = gym.make("LunarLander-v3"), np.random.default_rng(0), []
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        action = chance.integers(4) if chance.random() < 0.3 else heuristic(env, observation)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, following, reward, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    log = record(steps)
    np.savez("log.npz", **log)
    print(f"The pilot scores {log['rewards'].sum() / (log['terminations'] | log['truncations']).sum():.0f}")

    # The env tells the model its spaces. The target network is copied every 1000 / train_freq = 250 updates.
    options = {"target_update_interval": 1000, "batch_size": 64, "policy_kwargs": {"net_arch": [256, 256]}}
    model = DoubleDQN("MlpPolicy", "LunarLander-v3", LinearSchedule(1e-3, 0, 1), seed=0, **options)
    model.add_transitions("log.npz").learn_offline(steps // 5)
    print(f"The agent scores {evaluate_policy(model, model.env)[0]:.0f}")
