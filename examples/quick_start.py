"""Train, save, load and score an agent."""

import sys

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_double_dueling import DuelingDoubleDQN

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
model = DuelingDoubleDQN(
    "MlpPolicy", "CartPole-v1", learning_rate=5e-4, n_steps=5, target_update_interval=250, layer_norm=True, seed=0
)
model.learn(steps).save("cartpole")

mean, deviation = evaluate_policy(DuelingDoubleDQN.load("cartpole"), make_vec_env("CartPole-v1", seed=1))
print(f"Score: {mean:.0f} ± {deviation:.0f}")
