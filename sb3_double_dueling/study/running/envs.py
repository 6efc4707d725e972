"""Finding an env by its id, class or function, and what is published about it."""

import csv
import difflib
import importlib
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling.study.folder import StudyError

gym.register_envs(ale_py)


def find_envs(given: Any, gym_packages: Sequence[str], env_kwargs: Mapping[str, Any]) -> list[EnvSpec]:
    """:param given: An env as ``compare`` takes it, a list of them, or a dict of them by name"""
    for package in gym_packages:
        _import("--gym-packages", package)
    listed = given if isinstance(given, list | tuple) else [given]
    named = given.items() if isinstance(given, Mapping) else [(None, env) for env in listed]
    specs = [_find(env, name, env_kwargs) for name, env in named]
    names = [file_name(spec).lower() for spec in specs]
    if not specs or len(set(names)) < len(names):
        raise StudyError(
            f"A study needs one env or more, each with its own name, and got {[spec.id for spec in specs]}. "
            "From Python, name them in a dict: {'Small': make_small, 'Large': make_large}."
        )
    return specs


def file_name(spec: EnvSpec) -> str:
    """The env's id as the zoo writes it in file names."""
    return spec.id.replace("/", "-")


def _import(option: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name) if ":" in name else importlib.import_module(name)
    except Exception as error:  # A user's module can raise anything.
        hint = "Give a module's name, such as my_envs, and not a file's. " * bool(re.search(r"[/\\]|\.py\b", name))
        raise StudyError(f"{option}: '{name}' cannot be imported. {hint}{error!r}") from error


def _find(env: Any, name: str | None, env_kwargs: Mapping[str, Any]) -> EnvSpec:
    if isinstance(env, str):
        module, _, rest = env.rpartition(":")
        if module:
            _import("--env", module)
        # Gymnasium's own "module:id" imports a module that registers the id.
        if not module or rest in gym.registry or not rest.replace(".", "_").isidentifier():
            spec = _registered(rest)
            if name in (None, spec.id):
                return spec
            raise StudyError(f"The registered env {spec.id} keeps its id, so it cannot be named '{name}'.")
        env = _import("--env", env)
    if not callable(env):
        raise StudyError(
            f"env must be an id, a class, or a function that makes an env, not {env}. Each run makes its own."
        )
    # As registered arguments, a partial's keywords are compared in full when the study continues.
    maker, kwargs = (env.func, env.keywords) if isinstance(env, partial) and not env.args else (env, {})
    if name is None and not (name := getattr(maker, "__name__", "") * (maker is not gym.make)).isidentifier():
        try:
            # The time limit is for gym.make, which does not pass it on.
            with env(**{key: value for key, value in env_kwargs.items() if key != "max_episode_steps"}) as sample:
                name = type(sample.unwrapped).__name__
        except Exception as error:
            raise StudyError(f"env: {env} does not make a Gymnasium env: {error!r}") from error
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,79}", name)):
        raise StudyError(
            f"An env's name is also that of its files, so it takes letters, digits, '.', '_' and '-', not {name!r}."
        )
    if name in gym.registry:
        raise StudyError(f"'{name}' is the id of a registered env. Give that id, or another name in a dict.")
    return EnvSpec(name, maker, kwargs=dict(kwargs))


def _registered(env_id: str) -> EnvSpec:
    """The env's registration, or an error that says which id to use."""
    if env_id not in gym.registry and not _same_name(env_id):
        importlib.import_module("rl_zoo3.import_envs")  # Registers more envs, but loads torch.
    if env_id in gym.registry:
        return gym.registry[env_id]
    if others := _same_name(env_id):
        raise StudyError(f"There is no env '{env_id}'. Use '{others[-1]}'.")
    near = difflib.get_close_matches(env_id, gym.registry, n=1)
    hint = f" Did you mean '{near[0]}'?" if near else ""
    raise StudyError(
        f"There is no env '{env_id}'.{hint} For your own env, give module:Class, or name its module in --gym-packages."
    )


def modules_of(makers: Iterable[Any]) -> list[str]:
    """The modules of these classes, functions and entry points, which a worker or the zoo may have to import."""
    names = [
        maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "") for maker in makers
    ]
    ours = ("__main__", "gymnasium", "ale_py", "sb3_double_dueling", "stable_baselines3", "sb3_contrib")
    return [name for name in names if name in sys.modules and name.partition(".")[0] not in ours]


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
