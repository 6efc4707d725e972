"""The algorithms by name, for the zoo, ``compare`` and the command line. Importing this loads no torch."""

import pkgutil
from typing import Any, NamedTuple


class Variant(NamedTuple):
    class_path: str | type  # A study enters a user's subclass as it is.
    label: str
    colour: str  # from Okabe and Ito's colour-blind-safe palette
    marker: str
    double: bool = False
    dueling: bool = False

    @property
    def algorithm(self) -> Any:
        return pkgutil.resolve_name(self.class_path) if isinstance(self.class_path, str) else self.class_path


VARIANTS = {
    "vanilla_dqn": Variant("sb3_double_dueling:VanillaDQN", "Vanilla DQN", "#0072B2", "o"),
    "ddqn": Variant("sb3_double_dueling:DoubleDQN", "Double DQN", "#E69F00", "s", double=True),
    "dueling_dqn": Variant("sb3_double_dueling:DuelingDQN", "Dueling DQN", "#009E73", "^", dueling=True),
    "dueling_ddqn": Variant(
        "sb3_double_dueling:DuelingDoubleDQN", "Dueling Double DQN", "#CC79A7", "D", double=True, dueling=True
    ),
    "rainbow": Variant("sb3_double_dueling:RainbowDQN", "Rainbow", "#882255", "*", double=True, dueling=True),
}
# The variants that differ in nothing but Double and Dueling. A study trains these by default.
FACTORIAL = ("vanilla_dqn", "ddqn", "dueling_dqn", "dueling_ddqn")
# The other algorithms that a study knows by name: each one's class and label. They run on the zoo's own settings.
BASELINES = {
    "dqn": ("stable_baselines3:DQN", "SB3 DQN"),
    "qrdqn": ("sb3_contrib:QRDQN", "QR-DQN"),
    "ppo": ("stable_baselines3:PPO", "PPO"),
    "maskable_ppo": ("sb3_contrib:MaskablePPO", "Maskable PPO"),
    "ppo_lstm": ("sb3_contrib:RecurrentPPO", "Recurrent PPO"),
    "a2c": ("stable_baselines3:A2C", "A2C"),
    "trpo": ("sb3_contrib:TRPO", "TRPO"),
    "ars": ("sb3_contrib:ARS", "ARS"),
    "sac": ("stable_baselines3:SAC", "SAC"),
    "td3": ("stable_baselines3:TD3", "TD3"),
    "ddpg": ("stable_baselines3:DDPG", "DDPG"),
    "tqc": ("sb3_contrib:TQC", "TQC"),
    "crossq": ("sb3_contrib:CrossQ", "CrossQ"),
}
