"""The algorithms that a study can compare, and how each is shown."""

from typing import NamedTuple


class Algo(NamedTuple):
    label: str
    colour: str  # from Okabe and Ito's colour-blind-safe palette
    marker: str


VARIANTS = {
    "vanilla_dqn": Algo("Vanilla DQN", "#0072B2", "o"),
    "ddqn": Algo("Double DQN", "#E69F00", "s"),
    "dueling_dqn": Algo("Dueling DQN", "#009E73", "^"),
    "dueling_ddqn": Algo("Dueling Double DQN", "#CC79A7", "D"),
}
# These run on the zoo's own settings, whatever the variants use.
BASELINES = {
    "dqn": Algo("SB3 DQN (zoo settings)", "#56B4E9", "v"),
    "qrdqn": Algo("QR-DQN (zoo settings)", "#D55E00", "P"),
}
ALGOS = VARIANTS | BASELINES
