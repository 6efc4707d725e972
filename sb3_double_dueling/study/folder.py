"""The files of a study folder, beside those that the zoo writes. Running and reporting share only this."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from sb3_double_dueling.algorithms.variants import BASELINES, VARIANTS
from sb3_double_dueling.storage.files import atomic_write
from sb3_double_dueling.storage.locks import take_lock

FORMAT_VERSION = 2

STUDY = "study.json"
TASK = "task.json"
LOCK = ".lock"
# In each run's folder:
RECORD = "run.json"
LOG = "run.log"
FINAL_SCORES = "final_scores.csv"
EVALUATIONS = "evaluations.csv"
TRAINING = "training.csv"
TARGET_Q = "target_q.csv"

# What a verdict can be on: a column of runs.csv, and its name.
MEASURES = {
    "score": "final score",
    "auc": "area under the learning curve",
    "success_rate": "success rate",
    "cpu_seconds": "CPU time",
}

WRAPPERS = ("env_wrapper", "vec_env_wrapper")
# The settings that all of a study's agents must agree on.
TASK_KEYS = ("n_timesteps", "env_kwargs", *WRAPPERS)
# What a setting means where a block leaves it out, as those of version 0.1.0 do.
UNSET = {"use_masking": False, "scale_observations": False}
ADAPTERS = "sb3_double_dueling.study.running.adapters."
# The shipped wrappers that only prepare what an agent learns from. The zoo's baselines have their own.
_PREPROCESSING = {
    "sb3_double_dueling.zoo.observations.flatten_if_needed": (),
    "gymnasium.wrappers.RescaleObservation": ("min_obs", "max_obs"),
    "sb3_double_dueling.atari.AtariWrapper": ("grayscale", "screen_size", "clip_reward", "terminal_on_life_loss"),
    "sb3_double_dueling.atari.NativeAtari": (),
}
# A value that is longer than this as text is shown by its kind and digest.
MAX_SHOWN = 200


class StudyError(ValueError):
    """A study's arguments or folder cannot be used. Nothing was trained or changed."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise StudyError(f"{path} is damaged, or not a file of sb3-double-dueling: {error!r}") from None
    if version > FORMAT_VERSION:
        raise StudyError(f"{path} has format {version}; this reads up to {FORMAT_VERSION}. Upgrade the package.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({**content, "format_version": FORMAT_VERSION}, indent=1) + "\n")


def as_json(value: Any) -> Any:
    """Classes, functions and other objects become the text that the zoo saves for them."""
    if isinstance(value, dict):  # JSON has no keys such as (3, 4).
        value = {
            key if isinstance(key, str | int | float | None) else str(key): as_json(item) for key, item in value.items()
        }
    return json.loads(json.dumps(value, default=lambda item: yaml.dump(item).strip()))


def digest(value: Any) -> str:
    """Of a value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def brief(value: Any) -> Any:
    """A recorded setting for reading: data and objects become their kind and digest."""
    if isinstance(value, dict) and len(value) < 20:
        return {key: brief(item) for key, item in value.items()}
    # YAML's tags name the class, sometimes after a private function that builds it.
    tag = re.search(r"!!python/\S*[.:]([^_\s.][^\s.]*)(\s|$)", value) if isinstance(value, str) else None
    if len(str(value)) <= MAX_SHOWN and not (tag and "\n" in value):
        return unquote(tag[1]) if tag else value
    return f"<{unquote(tag[1]) if tag else type(value).__name__} {digest(value)}>"


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds < 120 else (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    )
    return "-" if math.isnan(seconds) else f"{value:,.{1 if value < 10 else 0}f} {unit}"


def label(value: Any) -> str:
    """A value as part of a name. It is the same in every process, so it has no addresses."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>| at 0x\w+", r"\1", " ".join(str(value).split()))


def as_list(wrappers: Any) -> list[Any]:
    return wrappers if isinstance(wrappers, list) else [wrappers] if wrappers else []


def task_of(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a block of settings that decides what is played, rather than how it is learned."""
    listed = {
        key: [each for each in as_list(settings.get(key)) if not str(each).startswith(ADAPTERS)] for key in WRAPPERS
    }
    if all(_is_preprocessing(entry) for entries in listed.values() for entry in entries):
        listed = {key: [] for key in WRAPPERS}
    return {"env_kwargs": settings.get("env_kwargs", {}), **listed}


def _is_preprocessing(wrapper: Any) -> bool:
    name, arguments = next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, {})
    return name in _PREPROCESSING and set(arguments) <= set(_PREPROCESSING[name])


def wrappers_to_share(settings: dict[str, Any], is_atari: bool) -> dict[str, Any]:
    """The wrappers that a baseline needs in order to play the task of these settings."""
    task = task_of(settings)
    # The zoo would wrap a game that the variants play bare.
    is_needed = any(task[key] for key in WRAPPERS) or (is_atari and not settings.get("env_wrapper"))
    return {key: task[key] for key in WRAPPERS if task[key] or key == "env_wrapper"} if is_needed else {}


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def read_study(folder: Path) -> dict[str, Any]:
    if not (folder / STUDY).is_file():
        raise StudyError(f"{folder} is not a study: it has no {STUDY}. Give the --out folder of `compare`.")
    study = read_json(folder / STUDY)
    return _upgraded(study) if study["format_version"] == 1 else study


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one env, only agents with a name of ours, and a sweep's values only in its settings' names."""
    experiment = old["experiment"] | {"measure": "score"}
    name, _ = experiment.pop("env"), experiment.pop("env_kwargs")
    env = {key: old.pop(key) for key in ("settings", "baselines", "references", "is_atari", "human_scale")}
    env |= {"eval_epsilon": experiment.pop("eval_epsilon"), "has_masks": None}  # None marks such an env.
    env["settings"] = {setting: block | {"pixel_norm": False} for setting, block in env["settings"].items()}
    # The shipped settings have changed since, and the study goes on with those that it began with.
    block, given = next(iter(env["settings"].values())), (*old["overrides"], "env_kwargs")
    shipped = UNSET | {key: value for key, value in block.items() if key not in given}
    env["shipped"] = {old["conf_file"]: shipped} if old["is_shipped"] else {}
    keys = "|".join(re.escape(key) for block in env["settings"].values() for key in block) or r"\w+"
    return old | {
        "experiment": experiment,
        "envs": {name: env},
        "sweep": {
            setting: dict(part.split("=", 1) for part in re.split(rf", (?=(?:{keys})=)", setting) if part)
            for setting in env["settings"]
        },
        "agents": {run["algo"]: known_agent(run["algo"]) for run in old["runs"]},
        "runs": [{"env": name} | run for run in old["runs"]],
    }


def known_agent(name: str) -> dict[str, Any]:
    """
    How study.json describes an algorithm of our tables. A user's agent changes what differs.

    ``parent`` is the nearest of those algorithms, and ``is_labelled`` says that the label is to be shown as it is.
    """
    is_variant = name in VARIANTS
    shown = VARIANTS[name].label if is_variant else BASELINES[name][1]
    return {"label": shown, "is_labelled": False, "parent": name, "is_variant": is_variant, "settings": {}, "code": ""}


def settings_blocks(study: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """All that the study's agents run on, under headings, for reading."""
    agents, blocks = study["agents"], dict[str, Any]()
    for name, env in study["envs"].items():
        shared = env["settings"] if any(agent["is_variant"] for agent in agents.values()) else {}
        blocks |= {f"{name}, {setting or 'the variants'}": block for setting, block in shared.items()}
        blocks |= {f"{name}, {agents[algo]['label']}": block for algo, block in env["baselines"].items()}
    blocks |= {f"Only for {agent['label']}": agent["settings"] for agent in agents.values() if agent["settings"]}
    return {heading: {key: brief(value) for key, value in block.items()} for heading, block in blocks.items()}


def read_record(run_folder: Path) -> dict[str, Any]:
    """A run's record. Its status goes from pending through training and trained to finished, or failed."""
    path = run_folder / RECORD
    return read_json(path) if path.exists() else {"status": "pending"}


def update_record(run_folder: Path, **changes: Any) -> None:
    write_json(run_folder / RECORD, read_record(run_folder) | changes)


def record_failure(run_folder: Path, error: str) -> None:
    """Keep every error, so that a run that succeeds on a later try still shows that it failed."""
    update_record(run_folder, status="failed", errors=[*read_record(run_folder).get("errors", []), error])


def check_usable(folder: Path) -> None:
    """Refuse a folder that holds anything but a study, since the report replaces files of its names."""
    if (folder / STUDY).exists():
        read_study(folder)
    elif folder.is_file() or any(folder.glob("[!.]*")):
        raise StudyError(f"{folder} exists and is not a study. Give --out a new or empty folder.")


def check_run_is_ours(run_folder: Path) -> None:
    """Refuse a run's folder that something else has filled, such as the zoo. Our runs write their record first."""
    if not (run_folder / RECORD).exists() and any(path.name != LOG for path in run_folder.glob("[!.]*")):
        raise StudyError(f"{run_folder} holds files that this study did not write. Move it, or use another --out.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system releases it if the process is killed."""
    refusal = f"Another process is running the study in {folder}. Wait, or use another --out."
    try:
        lock = take_lock(folder / LOCK, refusal)
    except BlockingIOError:
        raise StudyError(refusal) from None
    except OSError as error:
        raise StudyError(f"Cannot write to {folder}: {error}") from None
    try:
        yield
    finally:
        lock.release()
