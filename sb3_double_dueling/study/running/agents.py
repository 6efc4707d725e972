"""The agents of a study: what a user gives, and the class and settings behind it. Importing this loads no torch."""

import difflib
import pkgutil
import re
from dataclasses import dataclass
from importlib.resources import files as package_files
from typing import Any

import yaml

from sb3_double_dueling.algorithms.variants import BASELINES, VARIANTS
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError

_FOLDERS = ("random", "figures")


class Agent:
    """
    An entry of ``compare``'s ``algos`` that has a label or settings of its own.

    :param algorithm: A name such as ``"ddqn"`` or ``"ppo"``, a class, or ``"module:Class"``
    :param label: Its name in tables and figures
    :param settings: Changes to what it would otherwise run on, as in a hyperparameter file
    """

    def __init__(self, algorithm: str | type, label: str | None = None, **settings: Any) -> None:
        names = [*VARIANTS, *BASELINES]
        if isinstance(algorithm, str) and ":" not in algorithm and algorithm not in names:
            hint = "".join(
                f" Did you mean '{near}'?" for near in difflib.get_close_matches(algorithm.lower(), names, 1)
            )
            raise StudyError(
                f"algos: there is no '{algorithm}'.{hint} Give module:Class, or one of {', '.join(names)}."
            )
        if not isinstance(algorithm, str | type):
            raise StudyError(
                f"algos takes names, classes and Agent(...), not {algorithm!r}. Each run makes its own model."
            )
        if label is not None and not (isinstance(label, str) and label.strip() and label.isprintable()):
            raise StudyError(f"An agent's label must be one line of text, not {label!r}.")
        for key in settings.keys() & files.TASK_KEYS:
            raise StudyError(f"All agents play the same task for the same steps, so none has its own '{key}'.")
        self.algorithm, self.label, self.settings = algorithm, label, settings

    def __repr__(self) -> str:
        parts = [getattr(self.algorithm, "__name__", self.algorithm), *filter(None, [self.label])]
        return ", ".join([*map(str, parts), *(f"{key}={files.label(value)}" for key, value in self.settings.items())])


@dataclass(frozen=True)
class AgentSpec:
    """
    :param name: Its folder, and its name to the zoo
    :param record: What study.json says of it
    """

    name: str
    algorithm: Any
    settings: dict[str, Any]
    record: dict[str, Any]

    @property
    def is_variant(self) -> bool:
        return self.record["is_variant"]


def resolve_agents(agents: list[Agent]) -> dict[str, AgentSpec]:
    paths = {name: variant.class_path for name, variant in VARIANTS.items()}
    paths |= {name: path for name, (path, _) in BASELINES.items()}
    known = {_load(path): name for name, path in paths.items()}
    specs: dict[str, AgentSpec] = {}
    for agent in agents:
        spec = _resolve(agent, _load(paths.get(agent.algorithm, agent.algorithm)), known)  # type: ignore[arg-type]
        label, twin = spec.record["label"], specs.get(spec.name)
        if any(label == other.record["label"] for other in specs.values()):
            raise StudyError(f"algos lists {label} twice. Each agent needs a label of its own.")
        if twin:
            fault = "labels that differ in a letter or a digit" if spec.settings or twin.settings else "other settings"
            raise StudyError(f"algos: '{twin.record['label']}' and '{label}' need {fault}, to be two agents.")
        specs[spec.name] = spec
    return specs


def _load(algorithm: Any) -> type:
    from stable_baselines3.common.base_class import BaseAlgorithm

    try:
        found = pkgutil.resolve_name(algorithm) if isinstance(algorithm, str) else algorithm
    except Exception as error:  # A user's module can raise anything.
        raise StudyError(f"algos: '{algorithm}' cannot be imported: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, BaseAlgorithm)):
        raise StudyError(f"algos: {algorithm} is not an algorithm: it must subclass one of SB3's, or one of ours.")
    return found


def _resolve(agent: Agent, algorithm: type, known: dict[type, str]) -> AgentSpec:
    from sb3_double_dueling.study.running.user_code import UserCode

    parent = next((known[base] for base in algorithm.__mro__ if base in known), None)
    record = files.known_agent(parent or "ppo")
    record.update(parent=parent, settings=files.as_json(agent.settings))
    if algorithm not in known:
        code = files.digest([algorithm.__name__, UserCode(algorithm).with_constants()])
        record |= {"label": algorithm.__name__, "code": code}
    if agent.label or agent.settings:
        changes = [f"{key}={files.label(files.brief(value))}" for key, value in record["settings"].items()]
        record |= {"label": agent.label or ", ".join([record["label"], *changes]), "is_labelled": True}
    if algorithm in known and not agent.settings:
        return AgentSpec(known[algorithm], algorithm, {}, record)
    name = re.sub(r"\W+", "_", record["label"].lower()).strip("_")
    if not name or len(name) > 60 or name in (*known.values(), *_FOLDERS):
        name = f"{name[:60]}_{files.digest(record['label'])[:6]}"
    return AgentSpec(name, algorithm, agent.settings, record)


def zoo_settings(agent: AgentSpec, env_id: str, is_atari: bool) -> dict[str, Any]:
    """What the zoo has tuned for a baseline on this env, which is mostly nothing. Maskable PPO gets PPO's."""
    path = package_files("rl_zoo3") / "hyperparams" / f"{agent.record['parent']}.yml".removeprefix("maskable_")
    blocks = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    block = blocks.get(env_id) or blocks.get("atari" if is_atari else None) or {}
    return {key: value for key, value in block.items() if key != "env_kwargs"}
