"""The algorithms by name, for the zoo, ``compare`` and the command line. Importing this loads no torch."""

import pkgutil
from collections import ChainMap
from typing import Any, NamedTuple


class Variant(NamedTuple):
    class_path: str
    label: str
    colour: str  # from Okabe and Ito's colour-blind-safe palette
    marker: str
    double: bool = False
    dueling: bool = False

    @property
    def algorithm(self) -> Any:
        return pkgutil.resolve_name(self.class_path)


VARIANTS = {
    "vanilla_dqn": Variant("sb3_double_dueling:VanillaDQN", "Vanilla DQN", "#0072B2", "o"),
    "ddqn": Variant("sb3_double_dueling:DoubleDQN", "Double DQN", "#E69F00", "s", double=True),
    "dueling_dqn": Variant("sb3_double_dueling:DuelingDQN", "Dueling DQN", "#009E73", "^", dueling=True),
    "dueling_ddqn": Variant(
        "sb3_double_dueling:DuelingDoubleDQN", "Dueling Double DQN", "#CC79A7", "D", double=True, dueling=True
    ),
}
# The variants that differ in nothing but Double and Dueling. A study trains these by default.
FACTORIAL = ("vanilla_dqn", "ddqn", "dueling_dqn", "dueling_ddqn")
# In a study, these run on the zoo's own settings, whatever the variants use.
BASELINES = {
    "dqn": Variant("stable_baselines3:DQN", "SB3 DQN (zoo settings)", "#56B4E9", "v"),
    "qrdqn": Variant("sb3_contrib:QRDQN", "QR-DQN (zoo settings)", "#D55E00", "P"),
}
ALGOS = ChainMap(BASELINES, VARIANTS)  # lists the variants first
