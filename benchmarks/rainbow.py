"""The quantile head against sb3-contrib's ``QRDQN``, and ``RainbowDQN`` against Tianshou's, with the same settings.

    python benchmarks/rainbow.py [WORD ...]   # only the rows whose name has one of the words

The last row needs `pip install tianshou`.
"""

import sys
from dataclasses import replace
from functools import partial

import gymnasium as gym
import torch as th
from learn import WORKLOADS, make_peer
from sb3_contrib import QRDQN
from timing import EnvClock, interleave, speedup, thread_counts, torch_threads

from sb3_double_dueling import RainbowDQN, VanillaDQN

#: The numbers of quantiles are QRDQN's default, and the zoo's for each env.
QUANTILES = {"defaults": 200, "zoo-lunar": 170, "zoo-cartpole": 10, "400-300": 50, "space-invaders": 200}
DQN_DEFAULTS = {"learning_rate": 1e-4, "exploration_fraction": 0.1, "exploration_final_eps": 0.05, "max_grad_norm": 10}
RAINBOW = {"learning_rate": 1e-3, "batch_size": 64, "buffer_size": 50_000, "target_update_interval": 400}
WIDTHS, RETURNS, STEPS = [128, 128], (-400, 400), 800


def quantile_peers(name: str, clock: EnvClock) -> dict:
    workload = WORKLOADS[name]
    steps = {"zoo-lunar": 32, "zoo-cartpole": 768}.get(name, workload.steps_a_round // 4)
    workload = replace(workload, steps_a_round=steps, settings=DQN_DEFAULTS | workload.settings)
    peer = partial(make_peer, workload=workload, clock=clock)
    network = {"net_arch": workload.net_arch, "optimizer_class": th.optim.Adam}
    head = {"n_quantiles": QUANTILES[name]}
    peers = {"ours": peer(VanillaDQN, threads=th.get_num_threads(), policy_kwargs=network, head="quantile", **head)}
    return peers | {f"peer on {n}": peer(QRDQN, threads=n, policy_kwargs=network | head) for n in thread_counts()}


def tianshou_rainbow(clock: EnvClock, threads: int):
    from tianshou import data
    from tianshou.algorithm.modelfree import c51, rainbow
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net import common, discrete
    from tianshou.utils.torch_utils import policy_within_training_step

    env, noisy = clock.wrap(gym.make("LunarLander-v3")), {"linear_layer": discrete.NoisyLinear}
    outputs = {"action_shape": 4, "num_atoms": 51, "softmax": True, "dueling_param": (noisy, noisy)}
    network = common.Net(state_shape=8, hidden_sizes=WIDTHS, **outputs, **noisy)
    policy = c51.C51Policy(network, env.action_space, v_min=RETURNS[0], v_max=RETURNS[1])
    algorithm = rainbow.RainbowDQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=RAINBOW["learning_rate"]),
        n_step_return_horizon=3,
        target_update_freq=RAINBOW["target_update_interval"] // 4,
    )
    buffer = data.PrioritizedVectorReplayBuffer(RAINBOW["buffer_size"], 1, alpha=0.5, beta=0.4)
    collector = data.Collector(algorithm, DummyVectorEnv([lambda: env]), buffer)
    collector.collect(n_step=100, random=True, reset_before_collect=True)

    def run() -> None:
        with torch_threads(threads), policy_within_training_step(policy):
            for _ in range(STEPS // 4):
                collector.collect(n_step=4)
                algorithm.update(buffer, RAINBOW["batch_size"])

    return run


def rainbow_peers(clock: EnvClock) -> dict:
    workload = replace(WORKLOADS["defaults"], steps_a_round=STEPS, settings=RAINBOW)
    ours = make_peer(RainbowDQN, workload, clock, th.get_num_threads(), {"net_arch": WIDTHS}, value_range=RETURNS)
    return {"ours": ours} | {f"peer on {n}": tianshou_rainbow(clock, n) for n in thread_counts()}


ROWS = {f"{count} quantiles, {name}": partial(quantile_peers, name) for name, count in QUANTILES.items()}
ROWS["RainbowDQN, LunarLander"] = rainbow_peers

if __name__ == "__main__":
    for row, peers in ROWS.items():
        if any(word in row for word in sys.argv[1:] or [""]):
            times = interleave(peers(clock := EnvClock()), 5, clock)
            learner, wall = (speedup(times, "ours", "peer", kind) for kind in ("learner", "wall"))
            print(f"| {row} | {learner:.1f}x ({wall:.1f}x) |", flush=True)
