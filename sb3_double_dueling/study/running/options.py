"""What a user asked for, checked as far as is possible without building an env or a model."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sb3_double_dueling.common.counts import as_count, is_number
from sb3_double_dueling.study.folder import MEASURES, StudyError, label
from sb3_double_dueling.study.running.agents import Agent

MAX_RUNS = 10_000
MAX_EVAL_EPISODES = 100_000  # for one agent, over all the test seeds
MAX_EVALUATIONS = 10_000
MAX_TIMESTEPS = 10**12
MAX_JOBS = 1000
whole_number = partial(as_count, error=StudyError)


@dataclass
class Options:
    """The arguments of :func:`~sb3_double_dueling.study.compare` that say what to run."""

    n_envs: int
    algos: Any
    seeds: Any
    n_timesteps: int | None
    sweep: Mapping[str, Sequence[Any]]
    conf_file: str
    hyperparams: Mapping[str, Any]
    env_kwargs: Mapping[str, Any]
    gym_packages: Sequence[str]
    measure: str
    eval_episodes: int
    eval_epsilon: float | None
    test_seeds: Any
    n_evaluations: int
    device: str
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        algos = _distinct("algos", [self.algos] if isinstance(self.algos, str | type | Agent) else self.algos)
        self.algos = [algo if isinstance(algo, Agent) else Agent(algo) for algo in algos]
        if self.measure not in list(MEASURES):
            raise StudyError(f"measure must be one of {', '.join(MEASURES)}, not {self.measure!r}.")
        if not isinstance(self.seeds, Iterable):
            self.seeds = range(1, whole_number("seeds", self.seeds, highest=MAX_RUNS) + 1)
        self.seeds = _seeds("seeds", self.seeds)
        self.test_seeds = [] if self.test_seeds is None else _seeds("test_seeds", self.test_seeds)
        self.eval_episodes = whole_number("eval_episodes", self.eval_episodes, highest=MAX_EVAL_EPISODES)
        if (n_episodes := self.eval_episodes * len(self.test_seeds)) > MAX_EVAL_EPISODES:
            raise StudyError(
                f"eval_episodes on each of the test_seeds makes {n_episodes:,}; the limit is {MAX_EVAL_EPISODES:,}."
            )
        self.n_evaluations = whole_number("n_evaluations", self.n_evaluations, highest=MAX_EVALUATIONS)
        if self.n_timesteps is not None:
            self.n_timesteps = whole_number("n_timesteps", self.n_timesteps, highest=MAX_TIMESTEPS)
        if self.eval_epsilon is not None:
            self.eval_epsilon = _number("eval_epsilon", self.eval_epsilon, most=1)
        self.checkpoint_seconds = _number("checkpoint_seconds", self.checkpoint_seconds)

        self.sweep = {key: _distinct(f"sweep {key}", values) for key, values in self.sweep.items()}
        fixed = {"n_timesteps": self.n_timesteps, "env_kwargs": self.env_kwargs}
        givers = [self.sweep, self.hyperparams, [key for key, value in fixed.items() if value]]
        for first, second in itertools.combinations(givers, 2):
            for key in set(first) & set(second):
                raise StudyError(f"'{key}' is set twice among sweep, hyperparams and its own option.")
        for agent in self.algos:
            for key in agent.settings.keys() & self.sweep.keys():
                raise StudyError(f"'{key}' is set twice: by the sweep, and by the agent {agent}.")
        n_runs = self.n_envs * len(self.algos) * len(self.seeds) * math.prod(map(len, self.sweep.values()))
        if n_runs > MAX_RUNS:
            raise StudyError(f"That makes {n_runs:,} runs; one command takes up to {MAX_RUNS:,}.")

    def sweep_points(self) -> dict[str, dict[str, Any]]:
        """Each combination of the sweep's values, by name. No sweep is one point with an empty name."""
        points = [dict(zip(self.sweep, row, strict=True)) for row in itertools.product(*self.sweep.values())]
        return {", ".join(f"{key}={label(value)}" for key, value in point.items()): point for point in points}


def _number(name: str, value: Any, most: float = math.inf) -> float:
    if not (is_number(value) and 0 <= value <= most):
        allowed = "of 0 or more" if math.isinf(most) else f"from 0 to {most}"
        raise StudyError(f"{name} must be a number {allowed}, not {value!r}.")
    return float(value)


def _seeds(name: str, seeds: Any) -> list[int]:
    return [whole_number(name, seed, 0, 2**32 - 1) for seed in _distinct(name, seeds)]


def _distinct(name: str, values: Any) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    listed = list(itertools.islice(values, MAX_RUNS + 1)) if is_list else []
    if len(listed) > MAX_RUNS:
        raise StudyError(f"{name} takes up to {MAX_RUNS:,} values.")
    # NumPy's numbers become Python's, which the zoo can save.
    listed = [value.item() if hasattr(value, "item") else value for value in listed]
    if not listed:
        raise StudyError(f"{name} must be a list of one value or more, not {values!r}.")
    seen = set()
    for text in map(label, listed):
        if text in seen:
            raise StudyError(f"{name} lists {text} twice, which would count one experiment as two.")
        seen.add(text)
    return listed
