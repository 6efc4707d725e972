"""Laying a study's runs out in its folder, after those that it already holds. Nothing is written here."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError, as_json, brief
from sb3_double_dueling.study.running.envs import human_scale, is_atari
from sb3_double_dueling.study.running.experiments import Experiment
from sb3_double_dueling.study.running.jobs import Job
from sb3_double_dueling.study.running.options import Options
from sb3_double_dueling.study.running.scoring import CURVE_EPISODES, STEP_CAP
from sb3_double_dueling.zoo.hyperparams import SHIPPED


@dataclass
class Plan:
    """
    :param study: What study.json should hold, earlier commands' runs included
    :param jobs: This command's jobs, by their folders inside the study
    """

    study: dict[str, Any]
    jobs: dict[str, Job]


def make_plan(options: Options, experiments: list[Experiment], folder: Path) -> Plan:
    study = _describe(options, experiments)
    if (folder / files.STUDY).exists():
        study = _merged(files.read_study(folder), study, folder)
        _check_code(study, experiments, folder)
    is_variant = [agent["is_variant"] for agent in study["agents"].values()]
    for_variants = options.hyperparams.keys() - {*files.TASK_KEYS, "use_masking"}
    if not any(is_variant) and (options.sweep or for_variants or options.conf_file != "default"):
        raise StudyError(
            "Baselines use the zoo's own settings, so this sweep, hyperparams or conf_file would do nothing. "
            "vanilla_dqn is the DQN that takes them. To change a baseline's, use Agent(...) or --agent."
        )
    for env in () if all(is_variant) else study["envs"].values():
        first, *others = _tasks(env)
        for key in files.TASK_KEYS:
            may_differ = key == "n_timesteps" and env["has_masks"] is None  # in a study of version 0.1.0
            if not may_differ and any(task.get(key) != first.get(key) for task in others):
                raise StudyError(f"A baseline is run once, outside the sweep, so it cannot join a sweep of {key}.")

    changes_env = any(key in options.sweep for key in ("env_kwargs", *files.WRAPPERS))
    jobs: dict[str, Job] = {}
    for experiment in experiments:
        for setting, job in experiment.references.items():
            name = "random" if job.spec.id == next(iter(study["envs"])) else f"random_{job.env_name}"
            name = Path(study["folders"][setting] * changes_env, name).as_posix()
            jobs.setdefault(study["envs"][job.spec.id]["references"].setdefault(setting, name), job)
    # A seed's place in this list is the zoo's experiment id.
    study["seeds"] = list(dict.fromkeys([*study["seeds"], *options.seeds]))
    runs = {run["folder"]: run for run in study["runs"]}
    # Seed by seed, so that an unfinished study is a balanced one.
    for seed, job in product(options.seeds, [job for experiment in experiments for job in experiment.jobs]):
        algo, parent = job.agent.name, study["folders"][job.setting] if job.agent.is_variant else ""
        name = Path(parent, algo, f"{job.env_name}_{study['seeds'].index(seed) + 1}").as_posix()
        jobs[name] = replace(job, seed=seed)
        runs[name] = {"env": job.spec.id, "setting": job.setting, "algo": algo, "seed": seed, "folder": name}
        runs[name]["code"] = job.code
    study["runs"] = list(runs.values())
    for name in jobs:
        files.check_run_is_ours(folder / name)
    return Plan(study, jobs)


def _check_code(study: dict[str, Any], experiments: list[Experiment], folder: Path) -> None:
    """Refuse a network, or other code in the settings, that has been edited since a run learned with it."""

    def owner(algo: str) -> str:
        agent = study["agents"][algo]
        return "the variants" if agent["is_variant"] and not agent["settings"] else agent["label"]

    codes = {(job.spec.id, job.setting, owner(job.agent.name)): job.code for each in experiments for job in each.jobs}
    for run in study["runs"]:
        code = codes.get((run["env"], run["setting"], owner(run["algo"])))
        if code and run.get("code", code) != code and files.read_record(folder / run["folder"]).get("progress"):
            raise StudyError(
                f"Your code in the settings of {owner(run['algo'])}, such as a network's class, has changed since "
                f"the runs in {folder} used it. Use another --out."
            )


def _tasks(env: dict[str, Any]) -> list[dict[str, Any]]:
    """For each setting, what a baseline has to share with it."""
    return [
        {"n_timesteps": block["n_timesteps"], "env_kwargs": block.get("env_kwargs", {})}
        | files.wrappers_to_share(block, env["is_atari"])
        for block in env["settings"].values()
    ]


def _describe(options: Options, experiments: list[Experiment]) -> dict[str, Any]:
    points = options.sweep_points()
    folders = {name: re.sub(r"[^\w.=+-]+", "_", name)[:80] for name in points}
    if len({name.lower() for name in folders.values()}) < len(folders):
        folders = {name: f"{number}_{folder}" for number, (name, folder) in enumerate(folders.items(), 1)}
    envs = {}
    for experiment in experiments:
        first = experiment.jobs[0]
        envs[first.spec.id] = {
            "settings": as_json(experiment.settings),
            "baselines": {job.agent.name: as_json(job.settings) for job in experiment.jobs if not job.agent.is_variant},
            "references": {},
            "eval_epsilon": first.eval_epsilon,
            "is_atari": is_atari(first.spec),
            "human_scale": human_scale(first.spec),
            "has_masks": any(job.has_masks for job in experiment.references.values()),
        }
    conf_file = Path(experiments[0].conf_file)
    scoring = {key: getattr(options, key) for key in ("measure", "eval_episodes", "n_evaluations")}
    return {
        "experiment": scoring | {"test_seeds": sorted(options.test_seeds)},
        "envs": envs,
        "agents": {job.agent.name: job.agent.record for job in experiments[0].jobs},
        "sweep": {name: {key: files.label(value) for key, value in point.items()} for name, point in points.items()},
        "conf_file": conf_file.stem if conf_file.parent == SHIPPED else conf_file.name,
        "is_shipped": conf_file.parent == SHIPPED,
        "overrides": as_json(dict(options.hyperparams)),
        "curve_episodes": min(CURVE_EPISODES, options.eval_episodes),
        "step_cap": STEP_CAP,
        "folders": folders,
        "seeds": [],
        "runs": [],
    }


def _merged(old: dict[str, Any], new: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The study in the folder, extended by the new one, which must be the same experiment."""
    had_variants, has_variants = (any(a["is_variant"] for a in study["agents"].values()) for study in (old, new))
    pairs = [(old["experiment"], new["experiment"])]
    if had_variants and old["sweep"].keys() != new["sweep"].keys():
        pairs.append(({"sweep": "; ".join(old["sweep"]) or None}, {"sweep": "; ".join(new["sweep"]) or None}))
    # A new env may join, if the command also names one of the others, whose settings are then compared.
    if not (shared := [name for name in old["envs"] if name in new["envs"]]):
        pairs.append(({"env": ", ".join(old["envs"])}, {"env": ", ".join(new["envs"])}))
    envs = old["envs"] | new["envs"]
    for name in shared:
        there, here = old["envs"][name], new["envs"][name]
        pairs.append(({"eval_epsilon": there["eval_epsilon"]}, {"eval_epsilon": here["eval_epsilon"]}))
        if had_variants and has_variants:
            pairs += [(block, here["settings"].get(setting, block)) for setting, block in there["settings"].items()]
        else:  # The first variants may bring any settings, but must play the baselines' task.
            pairs += [(_tasks(there)[0], task) for task in _tasks(here)]
        pairs += [(block, here["baselines"].get(algo, block)) for algo, block in there["baselines"].items()]
        envs[name] = there | {"baselines": here["baselines"] | there["baselines"]}
        envs[name] |= {} if had_variants else {"settings": here["settings"], "references": {}}
    # An agent whose every run failed before a checkpoint may be mended.
    for run in old["runs"]:
        if run["algo"] in new["agents"] and files.read_record(folder / run["folder"]).get("progress"):
            pairs.append(tuple(_identity(run["algo"], study) for study in (old, new)))  # type: ignore[arg-type]
    differences = dict.fromkeys(
        f"  {key}: {brief(there.get(key, 'not set'))} there, {brief(here.get(key, 'not set'))} here"
        for there, here in pairs
        for key in there | here
        if (files.UNSET | there).get(key, ...) != (files.UNSET | here).get(key, ...)
    )
    if differences:
        headline = f"{folder} holds a study with other settings. Use another --out, or match them:"
        raise StudyError("\n".join([headline, *differences]))
    kept = {"seeds": old["seeds"], "runs": old["runs"], "envs": envs, "agents": old["agents"] | new["agents"]}
    for label, count in Counter(agent["label"] for agent in kept["agents"].values()).items():
        if count > 1:
            raise StudyError(f"{folder} already has another agent with the label '{label}'. Give this one its own.")
    return (old if had_variants else new) | kept


def _identity(algo: str, study: dict[str, Any]) -> dict[str, Any]:
    return {f"the {key} of {algo}": study["agents"][algo][key] for key in ("parent", "settings", "code")}
