"""Registers MinAtar's games, which importing it does not. Run `pip install minatar`, and then, in a clone:

python -m rl_zoo3.train --algo dueling_ddqn --env MinAtar/Breakout-v1 --gym-packages examples.minatar_envs
"""

from minatar.gym import register_envs

register_envs()
