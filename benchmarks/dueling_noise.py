"""How much noise does each network take for a difference between actions?

    python benchmarks/dueling_noise.py [NETWORK ...] [--seeds 1 2 3]

The networks learn from random play of Space Invaders, whose actions have been replaced by other random ones. No action
is then better than another, so max Q less mean Q is all error. DQN's target takes in that error at every bootstrap.
"""

import argparse
import copy

import numpy as np
import torch as th

from sb3_double_dueling import DuelingDQN, SlimCNN, VanillaDQN
from sb3_double_dueling.atari import make_native_atari_env

ONE_LAYER = {"features_extractor_class": SlimCNN}
ONE_LAYER["features_extractor_kwargs"] = {"convolutions": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}
STREAMS = {"features_extractor_kwargs": {"features_dim": 256}}
#: The algorithm, its network and `pixel_norm`.
NETWORKS = {
    "single": (VanillaDQN, ONE_LAYER, False),
    "streams": (DuelingDQN, STREAMS, False),
    "shared": (DuelingDQN, ONE_LAYER, False),
    "single+pixel_norm": (VanillaDQN, ONE_LAYER, True),
    "streams+pixel_norm": (DuelingDQN, STREAMS, True),
    "shared+pixel_norm": (DuelingDQN, ONE_LAYER, True),
}
STEPS, UPDATES, HELD_OUT = 80_000, 10_000, 4000


def build(name: str, env, seed: int) -> VanillaDQN:
    algorithm, network, pixel_norm = NETWORKS[name]
    optimizer = {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"eps": 1.5e-4, "weight_decay": 0.1}}
    settings = {"learning_rate": 5e-4, "n_steps": 3, "batch_size": 64, "train_freq": 1, "gradient_steps": 2}
    settings |= {"buffer_size": STEPS, "learning_starts": STEPS, "target_update_interval": 2000, "seed": seed}
    return algorithm(
        "CnnPolicy", env, policy_kwargs=network | optimizer, layer_norm=True, pixel_norm=pixel_norm, **settings
    )


def measure(names: list[str], seed: int) -> None:
    env = make_native_atari_env("SpaceInvadersNoFrameskip-v4", 16, seed, wrapper_kwargs={"screen_size": 52})
    rng, replay = np.random.default_rng(seed), build("single", env, seed).learn(STEPS).replay_buffer
    replay.actions[:] = rng.integers(env.action_space.n, size=replay.actions.shape)
    unseen = np.concatenate([env.step(rng.integers(env.action_space.n, size=16))[0] for _ in range(HELD_OUT // 16)])
    for name in names:
        model = build(name, env, seed)
        model.replay_buffer, gaps = copy.copy(replay), []
        for done in range(0, UPDATES, 500):
            model.train(500, model.batch_size)
            if done >= UPDATES // 2:
                q_values = model.predict_q(unseen)
                gaps.append(np.mean(q_values.max(1) - q_values.mean(1)))
        print(f"seed {seed}  {name:20} max Q less mean Q {np.mean(gaps):.4f}  mean Q {q_values.mean():.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    for each in arguments.seeds:
        measure(arguments.networks, each)
