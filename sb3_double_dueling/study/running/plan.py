"""From options to jobs. Each kind of run is built once here, so that mistakes show before training."""

import importlib.util
import io
import re
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling.algorithms.variants import BASELINES, VARIANTS
from sb3_double_dueling.envs.episodes import global_random_state_kept
from sb3_double_dueling.envs.stepping import check_reset
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError, as_json, brief
from sb3_double_dueling.study.running.envs import human_scale, is_atari
from sb3_double_dueling.study.running.jobs import Job
from sb3_double_dueling.study.running.options import Options
from sb3_double_dueling.study.running.scoring import CURVE_EPISODES, STEP_CAP
from sb3_double_dueling.zoo.hyperparams import SHIPPED, resolve_conf_file

# The zoo's DQN ends its training with this epsilon, and is evaluated with it.
ATARI_EVAL_EPSILON = 0.01
# A worker's libraries, networks and envs.
WORKER_BYTES = 800 * 2**20
_ENV_KEYS = ("env_kwargs", *files.WRAPPERS)


@dataclass
class Plan:
    """
    :param study: What study.json should hold, earlier commands' runs included
    :param jobs: This command's jobs, by their folders inside the study
    :param run_bytes: About how much memory a run needs, by algorithm
    """

    study: dict[str, Any]
    jobs: dict[str, Job]
    run_bytes: dict[str, int]


@dataclass
class Experiments:
    """One checked job for each setting of the variants, and for each baseline.

    :param devices: Where the model was put, by setting and algorithm
    """

    settings: dict[str, Job]
    baselines: dict[str, Job]
    run_bytes: dict[str, int]
    devices: dict[tuple[str, str], str]


def build_experiments(spec: EnvSpec, options: Options) -> Experiments:
    try:
        conf_file = resolve_conf_file(options.conf_file)
    except ValueError as error:
        raise StudyError(str(error)) from None
    default_epsilon = ATARI_EVAL_EPSILON if is_atari(spec) else 0.0
    epsilon = default_epsilon if options.eval_epsilon is None else options.eval_epsilon
    template = Job(
        spec, options.gym_packages, "", "", 0, {}, options.eval_episodes, epsilon, options.test_seeds,
        options.n_evaluations, options.device, options.checkpoint_seconds,
    )  # fmt: skip
    given = {"n_timesteps": options.n_timesteps, "env_kwargs": dict(options.env_kwargs)}
    given = {key: value for key, value in given.items() if value}
    experiments = Experiments({}, {}, {}, {})

    def check(algo: str, setting: str, overrides: dict[str, Any], config: str | None) -> Job:
        job, n_bytes = _checked(replace(template, algo=algo, setting=setting, settings=overrides), config)
        experiments.devices[setting, algo] = job.device
        if algo in options.algos:
            experiments.run_bytes[algo] = max(experiments.run_bytes.get(algo, 0), n_bytes)
        return job

    # The settings are read even for baselines alone, since they say which env is played.
    variants = [algo for algo in options.algos if algo in VARIANTS] or ["vanilla_dqn"]
    for setting, point in options.sweep_points().items():
        for algo in variants:
            experiments.settings[setting] = check(algo, setting, {**options.hyperparams, **point, **given}, conf_file)

    for algo in filter(BASELINES.__contains__, options.algos):
        played = next(iter(experiments.settings.values())).settings
        experiments.baselines[algo] = check(algo, "", given | _same_task(played, spec), None)
    return experiments


def _same_task(settings: dict[str, Any], spec: EnvSpec) -> dict[str, Any]:
    """What to change in the zoo's settings, so that a baseline plays the task that the variants do."""
    env_kwargs, wrappers = settings.get("env_kwargs", {}), files.wrappers_to_share(settings, is_atari(spec))
    if is_atari(spec) and not wrappers and importlib.util.find_spec("cv2") is None:
        raise StudyError(
            "On Atari, dqn and qrdqn use SB3's wrapper, which needs OpenCV: pip install opencv-python-headless"
        )
    if is_atari(spec) and (not wrappers or (spec.kwargs | env_kwargs).get("frameskip") == 1):
        env_kwargs = env_kwargs | {"frameskip": 1}  # Else SB3's wrapper would skip on top of the env.
    return wrappers | ({"env_kwargs": env_kwargs} if env_kwargs else {})


def _checked(job: Job, config: str | None) -> tuple[Job, int]:
    """Build the env and the model as the run will, and take a step. Gives the job its settings and device."""
    try:
        with (
            global_random_state_kept(),
            redirect_stdout(io.StringIO()),
            job.scratch_experiment(config=config, seeded=False) as (manager, model, settings),
        ):
            model.env.seed(0)
            observations = model.env.reset()
            if job.algo in VARIANTS:
                check_reset(observations, model.observation_space, model.get_vec_normalize_env(), 0)
            model.env.step(model.predict(observations, deterministic=True)[0])
            n_transitions = min(model.buffer_size, manager.n_timesteps)
            # The variants keep each frame of a stack once; SB3 keeps each observation twice.
            copies = 2 if job.algo in BASELINES else 1.1 / manager.frame_stack if manager.frame_stack else 2
            replay_bytes = n_transitions * (copies * _observation_bytes(model.observation_space) + 64)
    except Exception as error:  # A user's env, wrapper or value can raise anything.
        where = f"{job.algo} on {job.spec.id}" + (f" with {job.setting}" if job.setting else "")
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        raise StudyError(f"Cannot run {where}: {kind}{error}{_action_hint(job)}") from error
    return replace(job, settings=settings, device=str(model.device)), WORKER_BYTES + int(replay_bytes)


def _action_hint(job: Job) -> str:
    with suppress(Exception), job.spec.make(**job.settings.get("env_kwargs", {})) as env:
        if isinstance(env.action_space, spaces.Box):
            return "\nDQN needs discrete actions, and those of the unwrapped env are continuous."
    return ""


def _observation_bytes(space: Any) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_observation_bytes, space.values()))
    return int(np.prod(space.shape)) * space.dtype.itemsize


def make_plan(options: Options, experiments: Experiments, folder: Path) -> Plan:
    """Lay the runs out, after those that ``folder`` already holds. Nothing is written."""
    study = _describe(options, experiments)
    tasks = _tasks(study)
    for key in _ENV_KEYS if set(options.algos) & BASELINES.keys() else ():
        if any(task.get(key) != tasks[0].get(key) for task in tasks):
            raise StudyError(f"A baseline is run once, outside the sweep, so it cannot join a sweep of {key}.")
    if (folder / files.STUDY).exists():
        study = _merged(files.read_study(folder), study, folder)
    wanted = {*options.algos, *(run["algo"] for run in study["runs"])}
    if not wanted & VARIANTS.keys() and (options.sweep or options.hyperparams or options.conf_file != "default"):
        raise StudyError(
            "Baselines use the zoo's own settings, so sweep, hyperparams and conf_file would do nothing. "
            "vanilla_dqn is the DQN that takes them."
        )

    # A seed's place in this list is the zoo's experiment id.
    study["seeds"] = list(dict.fromkeys([*study["seeds"], *options.seeds]))
    jobs: dict[str, Job] = {}
    for setting, name in study["references"].items():
        jobs.setdefault(name, replace(experiments.settings[setting], is_reference=True, device="cpu"))
    runs = {run["folder"]: run for run in study["runs"]}
    # Seed by seed, so that an unfinished study is a balanced one.
    for seed in options.seeds:
        kinds = [
            replace(job, algo=algo)
            for job in experiments.settings.values()
            for algo in options.algos
            if algo in VARIANTS
        ]
        for job in [*kinds, *experiments.baselines.values()]:
            parent = study["folders"][job.setting] if job.algo in VARIANTS else ""
            name = Path(parent, job.algo, f"{job.env_name}_{study['seeds'].index(seed) + 1}").as_posix()
            jobs[name] = replace(job, seed=seed, device=experiments.devices[job.setting, job.algo])
            runs[name] = {"setting": job.setting, "algo": job.algo, "seed": seed, "folder": name}
    study["runs"] = list(runs.values())
    for name in jobs:
        files.check_run_is_ours(folder / name)
    return Plan(study, jobs, experiments.run_bytes)


def _tasks(study: dict[str, Any]) -> list[dict[str, Any]]:
    """For each setting, what a baseline would have to share with it."""
    return [
        {"env_kwargs": block.get("env_kwargs", {}), **files.wrappers_to_share(block, study["is_atari"])}
        for block in study["settings"].values()
    ]


def _describe(options: Options, experiments: Experiments) -> dict[str, Any]:
    first = next(iter(experiments.settings.values()))
    settings = as_json({name: job.settings for name, job in experiments.settings.items()})
    folders = {name: re.sub(r"[^\w.=+-]+", "_", name)[:80] for name in settings}
    if len({name.lower() for name in folders.values()}) < len(folders):
        folders = {name: f"{number}_{folder}" for number, (name, folder) in enumerate(folders.items(), 1)}
    changes_env = any(key in options.sweep for key in _ENV_KEYS)
    conf_file = Path(resolve_conf_file(options.conf_file))
    return {
        "experiment": {
            "env": first.spec.id,
            "env_kwargs": {} if "env_kwargs" in options.sweep else as_json(first.settings.get("env_kwargs", {})),
            "eval_episodes": first.eval_episodes,
            "eval_epsilon": first.eval_epsilon,
            "test_seeds": sorted(first.test_seeds),
            "n_evaluations": first.n_evaluations,
        },
        "n_timesteps": options.n_timesteps,
        "settings": settings,
        "baselines": as_json({algo: job.settings for algo, job in experiments.baselines.items()}),
        "conf_file": conf_file.stem if conf_file.parent == SHIPPED else conf_file.name,
        "is_shipped": conf_file.parent == SHIPPED,
        "overrides": as_json(dict(options.hyperparams)),
        "gym_packages": list(options.gym_packages),
        "is_atari": is_atari(first.spec),
        "human_scale": human_scale(first.spec),
        "curve_episodes": min(CURVE_EPISODES, first.eval_episodes),
        "step_cap": STEP_CAP,
        "folders": folders,
        "references": {name: Path(folders[name] if changes_env else "", "random").as_posix() for name in settings},
        "seeds": [],
        "runs": [],
    }


def _merged(old: dict[str, Any], new: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The study in the folder, extended by the new one, which must be the same experiment."""
    has_variants = any(run["algo"] in VARIANTS for run in old["runs"])
    pairs = [(old["experiment"], new["experiment"])]
    if not has_variants:
        pairs.append(tuple({"n_timesteps": study["n_timesteps"]} for study in (old, new)))  # type: ignore[arg-type]
        # The first variants may bring any settings, but must play the baselines' task.
        pairs += [(_tasks(old)[0], task) for task in _tasks(new)]
    elif old["settings"].keys() != new["settings"].keys():
        pairs.append(tuple({"sweep": "; ".join(study["settings"]) or None} for study in (old, new)))  # type: ignore[arg-type]
    else:
        pairs += [(block, new["settings"][name]) for name, block in old["settings"].items()]
    pairs += [(block, new["baselines"].get(algo, block)) for algo, block in old["baselines"].items()]
    differences = dict.fromkeys(
        f"  {key}: {brief(there.get(key, 'not set'))} there, {brief(here.get(key, 'not set'))} here"
        for there, here in pairs
        for key in there | here
        if there.get(key, ...) != here.get(key, ...)
    )
    if differences:
        headline = f"{folder} holds a study with other settings. Use another --out, or match them:"
        raise StudyError("\n".join([headline, *differences]))
    kept = {"seeds": old["seeds"], "runs": old["runs"], "baselines": new["baselines"] | old["baselines"]}
    return (old if has_variants else new) | kept
