"""Rainbow (Hessel et al. 2018)."""

from typing import Any

from sb3_double_dueling.algorithms.dueling import DuelingDoubleDQN


class RainbowDQN(DuelingDoubleDQN):
    """``DuelingDoubleDQN`` with the paper's other four parts as its defaults."""

    def __init__(
        self,
        *args: Any,
        head: str = "categorical",
        noisy: bool = True,
        n_steps: int = 3,
        prioritized_replay: bool = True,
        prioritized_replay_alpha: float = 0.5,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"prioritized_replay": prioritized_replay, "prioritized_replay_alpha": prioritized_replay_alpha}
        super().__init__(*args, head=head, noisy=noisy, n_steps=n_steps, **kwargs)
