"""Repeat the Space Invaders study of Bai et al. (2019): the four variants at one budget.

By default it uses the one-hour recipe, which learns much sooner than the study's own settings. It leaves out the
Munchausen target, which would shift the Q-values that the study compares.
Run it again to continue after a stop.
"""

import argparse

from sb3_double_dueling.study import compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--settings", choices=["hour", "grey", "rgb"], default="hour", help="the recipe, or the study's on such frames"
)
parser.add_argument("--algos", nargs="+", default=["vanilla_dqn", "ddqn", "dueling_dqn", "dueling_ddqn"])
parser.add_argument("--seeds", type=int, default=8, help="about 20 minutes each on 2 cores")
parser.add_argument("--n-timesteps", type=int, default=500_000)
parser.add_argument("--eval-episodes", type=int, default=100)
parser.add_argument("--n-evaluations", type=int, default=5)
arguments = vars(parser.parse_args())

settings, changes = arguments.pop("settings"), {}
if settings == "hour":
    changes["munchausen"] = False
else:
    changes["exploration_fraction"] = 1_000_000 / arguments["n_timesteps"]  # the study's pace, whatever the budget
    changes["env_wrapper"] = [{"sb3_double_dueling.atari.AtariWrapper": {"grayscale": settings == "grey"}}]
compare(
    "SpaceInvadersNoFrameskip-v4",
    conf_file="hour" if settings == "hour" else "bai",
    hyperparams=changes,
    out=f"studies/space_invaders_{settings}",
    **arguments,
)
