"""A job: all that a worker on any machine needs for one run, and the zoo's manager for it."""

import argparse
import copy
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS, get_wrapper_class
from stable_baselines3.common.monitor import Monitor

from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.common import shell
from sb3_double_dueling.study.running.agents import AgentSpec
from sb3_double_dueling.study.running.envs import file_name
from sb3_double_dueling.zoo import register

NO_SETTINGS = str(Path(__file__).with_name("empty.yml"))


@dataclass(frozen=True)
class Job:
    """
    :param spec: The env's registration, which a notebook or script may have made itself
    :param settings: The zoo's block of hyperparameters, in full
    :param is_reference: Whether to score the policies that do not learn, instead of training
    :param has_masks: Whether the env says which actions are legal
    :param n_bytes: About how much memory the run needs
    :param code: A digest of the user's code that the settings name, such as a network
    """

    spec: EnvSpec
    gym_packages: Sequence[str]
    agent: AgentSpec
    setting: str
    seed: int
    settings: dict[str, Any]
    eval_episodes: int
    eval_epsilon: float
    test_seeds: Sequence[int]
    n_evaluations: int
    device: str
    checkpoint_seconds: float
    command: str = shell.join(sys.orig_argv)
    is_reference: bool = False
    has_masks: bool = False
    n_bytes: int = 0
    code: str = ""

    @property
    def env_name(self) -> str:
        return file_name(self.spec)

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Put the env and the agent into the tables where the zoo looks for them, for a while."""
        for package in self.gym_packages:
            importlib.import_module(package)
        register()
        name, algorithm = self.agent.name, self.agent.algorithm
        entries: list[tuple[Any, str, Any]] = [(gym.registry, self.spec.id, self.spec), (ALGOS, name, algorithm)]
        if self.agent.is_variant:
            entries.append((VARIANTS, name, VARIANTS[self.agent.record["parent"]]._replace(class_path=algorithm)))
        before = [table.get(key) for table, key, _ in entries]
        try:
            for table, key, value in entries:
                table[key] = value
            yield
        finally:
            for (table, key, _), value in zip(entries, before, strict=True):
                table[key] = value
                if value is None:
                    del table[key]

    def make_env(self, settings: dict[str, Any]) -> gym.Env:
        """One env, as the zoo would make and wrap it under these settings."""
        env: gym.Env = Monitor(self.spec.make(**copy.deepcopy(settings.get("env_kwargs", {}))))
        return (get_wrapper_class(settings) or (lambda env: env))(env)

    def manager(
        self, folder: Path, config: str = NO_SETTINGS, seeded: bool = True, **options: Any
    ) -> ExperimentManager:
        """
        The zoo's manager for this run, writing into ``folder``. Use it within ``registered``.

        :param seeded: Whether its model seeds the process: every device's generator, and cuDNN's settings
        """
        settings = copy.deepcopy(self.settings)  # The zoo and SB3 edit what they are given.
        env_kwargs = settings.get("env_kwargs")
        args = argparse.Namespace(
            algo=self.agent.name,
            env=self.spec.id,
            seed=self.seed,
            env_kwargs=env_kwargs,
            gym_packages=list(self.gym_packages),
        )
        manager = ExperimentManager(
            args,
            self.agent.name,
            self.spec.id,
            str(folder),
            eval_freq=-1,
            hyperparams=settings,
            env_kwargs=env_kwargs,
            seed=self.seed if seeded else None,  # type: ignore[arg-type]
            log_interval=-1,
            verbose=0,
            device=self.device,
            config=config,
            **options,
        )
        manager.save_path, manager.params_path = str(folder), str(folder / manager.env_name)
        return manager

    @contextmanager
    def scratch_experiment(self, **options: Any) -> Iterator[tuple[ExperimentManager, Any, dict[str, Any]]]:
        """The manager, its model and its settings, for when nothing is trained or kept."""
        with self.registered(), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            manager = self.manager(Path(scratch), **options)
            model, settings = manager.setup_experiment()  # type: ignore[misc]
            with closing(model.env):  # type: ignore[type-var]
                yield manager, model, dict(settings)
