"""Another target in a few lines: take the lower of the two networks' values for the chosen action."""

import sys

import torch as th

from sb3_double_dueling import DoubleDQN


class ClippedDoubleDQN(DoubleDQN):
    def compute_target(self, batch, networks):
        online, target = networks.online_and_target_q(batch.next_observations)
        return networks.td_target(batch, selector=online, evaluator=th.minimum(online, target))


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
ClippedDoubleDQN("MlpPolicy", "CartPole-v1", target_update_interval=250, verbose=1).learn(steps, log_interval=100)
