"""``learn`` against the plain DQN of SB3 and of SBX, with the same settings.

    python benchmarks/learn.py [WORKLOAD ...] [--rounds N] [--sbx]

Each round continues every peer's own run. Learner time is wall time less the time inside the env.
"""

import argparse
import statistics
from dataclasses import dataclass, field
from functools import partial

import ale_py
import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from timing import EnvClock, fastest, interleave, speedup, thread_counts, torch_threads

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN
from sb3_double_dueling.engines.torch_engine import has_bf16
from sb3_double_dueling.learning_rule import td_target

gym.register_envs(ale_py)


@dataclass
class Workload:
    env_id: str
    steps_a_round: int
    settings: dict = field(default_factory=dict)
    net_arch: list[int] | None = None
    #: SBX's network is two layers of one width.
    sbx_width: int | None = None


ZOO_LUNAR = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
}
ZOO_CARTPOLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
EVERY_STEP = {"learning_rate": 1e-3, "batch_size": 64, "train_freq": 1, "target_update_interval": 100}
# The zoo's, but for `learning_starts`: the rounds time what follows its 100,000 steps without updates.
ZOO_ATARI = {"buffer_size": 100_000, "target_update_interval": 1000, "exploration_final_eps": 0.01}
WORKLOADS = {
    "defaults": Workload("LunarLander-v3", 3000, {"target_update_interval": 10_000}, [64, 64], 64),
    "zoo-lunar": Workload("LunarLander-v3", 600, ZOO_LUNAR, [256, 256], 256),
    "zoo-cartpole": Workload("CartPole-v1", 1536, ZOO_CARTPOLE, [256, 256], 256),
    "400-300": Workload("LunarLander-v3", 600, EVERY_STEP, [400, 300], 350),
    "space-invaders": Workload("SpaceInvadersNoFrameskip-v4", 200, ZOO_ATARI),
    "pong": Workload("PongNoFrameskip-v4", 200, ZOO_ATARI),
    "ms-pacman": Workload("MsPacmanNoFrameskip-v4", 200, ZOO_ATARI),
    "enduro": Workload("EnduroNoFrameskip-v4", 200, ZOO_ATARI),
}


class ClippedDoubleDQN(DoubleDQN):
    """The target of examples/custom_target.py."""

    def compute_target(self, batch, networks):
        online, target = networks.online_and_target_q(batch.next_observations)
        return td_target(batch.rewards, batch.discounts, selector=online, evaluator=th.minimum(online, target))


def make_peer(algorithm, workload: Workload, clock: EnvClock, threads: int, policy_kwargs: dict, **extra):
    if workload.net_arch is None:
        games = make_vec_env(
            partial(gym.make, workload.env_id), wrapper_class=lambda env: clock.wrap(AtariWrapper(env))
        )
        policy, env = "CnnPolicy", VecFrameStack(games, 4)
    else:
        policy, env = "MlpPolicy", clock.wrap(gym.make(workload.env_id))
    model = algorithm(policy, env, seed=0, policy_kwargs=policy_kwargs, **workload.settings, **extra)

    def run() -> None:
        with torch_threads(threads):
            model.learn(workload.steps_a_round, reset_num_timesteps=False)

    return run


def measure(name: str, rounds: int, with_sbx: bool, extras: bool) -> None:
    workload, clock, threads = WORKLOADS[name], EnvClock(), th.get_num_threads()
    peer = partial(make_peer, workload=workload, clock=clock, policy_kwargs={"net_arch": workload.net_arch})
    ours = {
        "DoubleDQN": peer(DoubleDQN, threads=threads),
        "DuelingDoubleDQN": peer(DuelingDoubleDQN, threads=threads),
    }
    if extras:
        ours["DoubleDQN, one thread"] = peer(DoubleDQN, threads=1)
        ours["a target of one's own"] = peer(ClippedDoubleDQN, threads=threads)
        ours["DoubleDQN, prioritized"] = peer(DoubleDQN, threads=threads, prioritized_replay=True)
        ours |= {f"DoubleDQN, torch engine on {n}": peer(DoubleDQN, threads=n, engine="torch") for n in thread_counts()}
        if workload.net_arch is None and has_bf16(th.device("cpu")):
            ours["DoubleDQN, bf16"] = peer(DoubleDQN, threads=threads, precision="bf16")
    others = {f"SB3 on {n}": peer(DQN, threads=n) for n in thread_counts()}
    if with_sbx and workload.sbx_width:
        import sbx

        others["SBX"] = peer(sbx.DQN, threads=threads, policy_kwargs={"net_arch": [workload.sbx_width] * 2})

    times = interleave(ours | others, rounds, clock)
    rivals = ["SB3", "SBX"] if "SBX" in times else ["SB3"]
    print(f"\n{name}: µs a step and speed-ups, as learner time (wall time)")
    for row in [*ours, *(fastest(times, rival, "learner") for rival in rivals)]:
        learner, wall = (1e6 * statistics.median(times[row][kind]) / workload.steps_a_round for kind in KINDS)
        ratios = [
            f"{r} {speedup(times, row, r, KINDS[0]):.2f}x ({speedup(times, row, r, KINDS[1]):.2f}x)" for r in rivals
        ]
        print(f"  {row:32}{learner:7.0f} ({wall:5.0f})   " + "   ".join(ratios if row in ours else []))


KINDS = ("learner", "wall")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--sbx", action="store_true", help="add SBX, from the `benchmark` extra")
    parser.add_argument("--extras", action="store_true", help="add one thread, priorities, the torch engine, bf16")
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        measure(workload_name, arguments.rounds, arguments.sbx, arguments.extras)
