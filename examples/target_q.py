"""Plot the mean target Q of DQN against Double DQN. One seed shows a run; `compare` gives a verdict."""

import sys

import matplotlib.pyplot as plt

from sb3_double_dueling import DoubleDQN, TargetQCallback, VanillaDQN

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
for algorithm in (VanillaDQN, DoubleDQN):
    callback = TargetQCallback()
    algorithm("MlpPolicy", "LunarLander-v3", 1e-3, target_update_interval=100, seed=0).learn(steps, callback)
    plt.plot(callback.timesteps, callback.mean_target_q, label=algorithm.__name__)
plt.xlabel("env steps")
plt.ylabel("mean target Q")
plt.legend()
plt.savefig("target_q.png")
print("Wrote target_q.png")
