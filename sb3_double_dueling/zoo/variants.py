"""The four variants, by their names in the zoo."""

from sb3_double_dueling.algorithms import DoubleDQN, DuelingDoubleDQN, DuelingDQN, VanillaDQN

VARIANTS: dict[str, type[VanillaDQN]] = {
    "vanilla_dqn": VanillaDQN,
    "ddqn": DoubleDQN,
    "dueling_dqn": DuelingDQN,
    "dueling_ddqn": DuelingDoubleDQN,
}
