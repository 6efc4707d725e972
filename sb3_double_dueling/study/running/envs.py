"""Finding an env by its id, and what is published about it."""

import csv
import difflib
import importlib
from collections.abc import Sequence
from pathlib import Path

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling.study.folder import StudyError

gym.register_envs(ale_py)


def find_env(env_id: str, gym_packages: Sequence[str]) -> EnvSpec:
    """The env's registration, or an error that says which id to use."""
    for package in gym_packages:
        try:
            importlib.import_module(package)
        except Exception as error:  # A user's module can raise anything.
            hint = "Give a module's name, such as my_envs. " * ("/" in package or package.endswith(".py"))
            raise StudyError(f"--gym-packages: '{package}' cannot be imported. {hint}{error!r}") from error
    if env_id not in gym.registry and not _same_name(env_id):
        importlib.import_module("rl_zoo3.import_envs")  # Registers more envs, but loads torch.
    if env_id in gym.registry:
        return gym.registry[env_id]
    if others := _same_name(env_id):
        raise StudyError(f"There is no env '{env_id}'. Use '{others[-1]}'.")
    near = difflib.get_close_matches(env_id, gym.registry, n=1)
    hint = f" Did you mean '{near[0]}'?" if near else ""
    raise StudyError(f"There is no env '{env_id}'.{hint} For your own env, name its module in --gym-packages.")


def _same_name(env_id: str) -> list[str]:
    """The ids that differ only in version, case or Atari's namespace, oldest first."""
    name = env_id.lower().removeprefix("ale/").rsplit("-v", 1)[0]
    specs = [spec for spec in gym.registry.values() if spec.name.lower() == name and spec.namespace in (None, "ALE")]
    return [spec.id for spec in sorted(specs, key=lambda spec: spec.version or 0)]


def is_atari(spec: EnvSpec) -> bool:
    return "AtariEnv" in str(spec.entry_point)


def human_scale(spec: EnvSpec) -> dict[str, float] | None:
    """The published random and human scores, for the 57 Atari games that have them."""
    lines = Path(__file__).with_name("atari_scores.csv").read_text(encoding="utf-8").splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        if is_atari(spec) and row["game"] == spec.kwargs.get("game"):
            return {"random": float(row["random"]), "human": float(row["human"])}
    return None
