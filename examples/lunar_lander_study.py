"""Repeat Saasha Nair's LunarLander study: DQN against Double DQN at three target intervals.

The 30 runs take 6 to 12 minutes of one core each. Run it again to continue after a stop.
"""

import argparse

from sb3_double_dueling.study import compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[12321, 1, 2, 3, 4], help="the first is the study's own")
parser.add_argument("--intervals", type=int, nargs="+", default=[10, 100, 1000])
parser.add_argument("--n-timesteps", type=int, default=600_000)
parser.add_argument("--eval-episodes", type=int, default=100, help="on each of the study's five test seeds")
parser.add_argument("--out", default="studies/lunar_lander_study")
arguments = vars(parser.parse_args())

compare(
    "LunarLander-v3",
    conf_file="nair",
    algos=["vanilla_dqn", "ddqn"],
    sweep={"target_update_interval": arguments.pop("intervals")},
    test_seeds=[456, 12, 985234, 123, 3202],
    **arguments,
)
