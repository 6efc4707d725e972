"""Where the value and advantage streams look, as in Wang et al. (2016).

python examples/saliency.py logs/dueling_ddqn/SpaceInvadersNoFrameskip-v4_1/SpaceInvadersNoFrameskip-v4.zip
"""

import argparse

import matplotlib.pyplot as plt
import torch as th

from sb3_double_dueling import DuelingDoubleDQN
from sb3_double_dueling.atari import make_native_atari_env

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a dueling_ddqn agent")
parser.add_argument("--env", default="SpaceInvadersNoFrameskip-v4")
parser.add_argument("--step", type=int, default=100, help="the step of the game to show")
arguments = parser.parse_args()

model = DuelingDoubleDQN.load(arguments.model, device="cpu")
env = make_native_atari_env(arguments.env, seed=0, wrapper_kwargs={"screen_size": model.observation_space.shape[-1]})
observation = env.reset()
for _ in range(arguments.step):
    observation = env.step(model.predict(observation)[0])[0]
env.close()

model.policy.set_training_mode(False)
frames = th.tensor(observation, dtype=th.float32, requires_grad=True)
value, advantages = model.q_net.value_and_advantages(frames)
figure, axes = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
for axis, title, output in zip(axes, ("|∇V|", "|∇A| of the best action"), (value, advantages.max()), strict=True):
    saliency = th.autograd.grad(output, frames, retain_graph=True)[0][0].abs().sum(0)
    axis.imshow(observation[0, -1], cmap="gray")
    axis.imshow(saliency.numpy(), cmap="autumn", alpha=(saliency / saliency.max().clamp(min=1e-30)).numpy())
    axis.set_title(title)
    axis.axis("off")
figure.savefig("saliency.png")
print("Wrote saliency.png")
