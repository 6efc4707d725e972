"""An env on which theory says that DQN overestimates far more than Double DQN.

sb3-double-dueling compare --env examples.casino:Casino --conf-file plain -n 10000
"""

import gymnasium as gym

DOOR, INSIDE = 0, 1


class Casino(gym.Env):
    """
    At the door, an even action goes home with a reward of 1, and an odd one goes in.

    Inside, every action is the same slot machine: it pays -0.1 on average, with a standard deviation of 1. The evening
    ends after 50 pulls on average, so going in is worth -5. But the best of many noisy estimates looks like a win.
    """

    def __init__(self, n_actions=100):
        self.observation_space = gym.spaces.Discrete(2)
        self.action_space = gym.spaces.Discrete(n_actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = DOOR
        return DOOR, {}

    def step(self, action):
        if self.place == DOOR:
            self.place, goes_home = INSIDE, bool(action % 2 == 0)
            return INSIDE, float(goes_home), goes_home, False, {}
        return INSIDE, self.np_random.normal(-0.1, 1), self.np_random.random() < 0.02, False, {}
