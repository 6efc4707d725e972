"""A board game: PettingZoo's connect four against a random player. Needs `pip install pettingzoo`."""

import sys

import gymnasium as gym
import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule

from sb3_double_dueling import DuelingDoubleDQN


class ConnectFour(gym.Env):
    """The opponent is part of the env, so a step is our move and its reply. A coin decides who starts."""

    def __init__(self):
        self.game = raw_env()
        # A Dict of the board and an `action_mask`, which the agent obeys without being asked.
        self.observation_space = self.game.observation_space("player_0")
        self.action_space = self.game.action_space("player_0")

    def reply(self):
        mask = self.game.observe(self.game.agent_selection)["action_mask"]
        self.game.step(self.np_random.choice(np.flatnonzero(mask)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game.reset()
        if self.np_random.random() < 0.5:
            self.reply()
        self.player = self.game.agent_selection
        return self.game.observe(self.player), {}

    def step(self, action):
        self.game.step(action)
        if not self.game.terminations[self.player]:
            self.reply()
        observation = self.game.observe(self.player)
        return observation, self.game.rewards[self.player], self.game.terminations[self.player], False, {}


def train(steps=60_000, seed=0):
    return DuelingDoubleDQN(
        "MultiInputPolicy",
        ConnectFour(),
        learning_rate=LinearSchedule(2e-3, 0, 1),
        gamma=0.8,  # a quick win leaves a random player fewer chances
        n_steps=5,
        batch_size=64,
        learning_starts=1000,
        train_freq=16,
        gradient_steps=2,
        target_update_interval=100,
        exploration_fraction=0.15,
        exploration_final_eps=0.02,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
    ).learn(steps)


if __name__ == "__main__":
    model = train(*map(int, sys.argv[1:]))
    scores, _ = evaluate_policy(model, Monitor(ConnectFour()), 200, return_episode_rewards=True)
    print(f"Won {np.mean(np.array(scores) > 0):.0%} of 200 games")
