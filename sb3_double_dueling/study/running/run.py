"""One job, in a worker: train or continue, then score the agent that was saved."""

import hashlib
import importlib
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.utils import set_random_seed

from sb3_double_dueling.callbacks.target_q import TargetQCallback
from sb3_double_dueling.storage.checkpoints.folder import CheckpointFolder, latest_checkpoint
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.running.events import Event, Stopped
from sb3_double_dueling.study.running.jobs import Job
from sb3_double_dueling.study.running.recorder import TRAINING_SHARE, Recorder, StepsSpent
from sb3_double_dueling.study.running.scoring import Scorer, success_rate, uses_masks
from sb3_double_dueling.study.running.user_code import is_users
from sb3_double_dueling.zoo import register
from sb3_double_dueling.zoo.resume import restore

LIBRARIES = (
    *("sb3-double-dueling", "stable-baselines3", "sb3-contrib", "rl-zoo3"),
    *("torch", "numpy", "numba", "gymnasium", "ale-py"),
)


def run_job(job: Job, folder: Path, notify: Callable[[Event], bool]) -> None:
    """:param notify: Reports an event, and returns whether to go on"""
    if job.is_reference:
        if not notify(Event(0)):
            raise Stopped
        with job.scratch_experiment() as (manager, model, _):
            scorer = Scorer(job, manager, model)
            played = scorer.references()
        files.update_record(
            folder,
            status="finished",
            scores={policy: [row["score"] for row in rows] for policy, rows in played.items()},
            success_rates={policy: success_rate(rows) for policy, rows in played.items()},
            step_cap=scorer.step_cap,
            n_other_capped=sum(row["capped"] for rows in played.values() for row in rows),
        )
        return
    if "training_seconds" not in files.read_record(folder):
        files.update_record(folder, enjoy_options=_enjoy_options(job))
        with job.registered():
            _train(job, folder, notify)
    CheckpointFolder(folder).clear()
    if not notify(Event(TRAINING_SHARE, saved=True)):
        raise Stopped
    _score(job, folder)


def _enjoy_options(job: Job) -> list[str] | None:
    """What the zoo's ``enjoy`` needs for this run, or None if a new process could not rebuild its env and agent."""
    register()
    importlib.import_module("rl_zoo3.import_envs")
    modules = [importlib.import_module(package) for package in job.gym_packages]
    is_out_of_reach = (
        job.spec.id not in gym.registry
        or job.agent.name not in ALGOS
        or re.search("__main__|%3C", str(files.as_json(job.settings)))  # a script's own code, or a lambda
        or any(is_users(module) and not any(Path().glob(module.__name__.partition(".")[0] + "*")) for module in modules)
    )
    if is_out_of_reach:
        return None
    with job.spec.make(**job.settings.get("env_kwargs", {})) as env:
        can_render = "human" in env.metadata.get("render_modes", ())
    return ["--no-render"] * (not can_render) + ["--gym-packages", *job.gym_packages] * bool(modules)


def _train(job: Job, folder: Path, notify: Callable[[Event], bool]) -> None:
    is_variant = job.agent.is_variant
    step = latest_checkpoint(folder) if is_variant else None
    if step is None:
        CheckpointFolder(folder).clear()  # The new attempt writes over the other files of the last.
    files.update_record(
        folder,
        status="training",
        env=job.spec.id,
        algo=job.agent.name,
        setting=job.setting,
        seed=job.seed,
        settings=files.as_json(job.settings),
        versions={"Python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        planned_timesteps=int(job.settings["n_timesteps"]),
        started_from=[*files.read_record(folder).get("started_from", []), step or 0],
    )
    set_random_seed(job.seed)
    manager: Any = job.manager(folder)
    model: Any = manager.setup_experiment()[0] if step is None else restore(manager)
    files.write_text(Path(manager.params_path, "command.txt"), job.command)  # not the worker's own
    engine = model.engine.name if is_variant else "sb3"
    files.update_record(folder, device=str(model.device), engine=engine, masked=uses_masks(model))
    if is_variant:
        manager.checkpoints.keep_last = 1
        _add_target_q(manager, folder)
    save_checkpoint = manager.checkpoints.save_checkpoint if is_variant else None
    recorder = Recorder(job, folder, Scorer(job, manager, model), notify, save_checkpoint)
    # Before the checkpoint callback, which restores the others when training starts.
    manager.callbacks.insert(len(manager.callbacks) - is_variant, recorder)
    with suppress(StepsSpent):
        manager.learn(model)

    times = recorder.finish()
    network = getattr(model.policy, "quantile_net", None) or getattr(model.policy, "q_net", model.policy)
    weights = network.parameters_to_vector()
    if not np.isfinite(weights).all():
        raise ValueError("Learning diverged: the weights are not finite")
    manager.save_trained_model(model)
    _write_csv(folder / files.TRAINING, recorder.training)
    files.update_record(
        folder,
        status="trained",
        progress=TRAINING_SHARE,
        timesteps=model.num_timesteps,
        n_updates=model._n_updates,
        n_parameters=len(weights),
        weights_sha256=hashlib.sha256(weights.tobytes()).hexdigest(),
        evaluations=recorder.evaluations,
        **times,
    )


def _add_target_q(manager: ExperimentManager, folder: Path) -> None:
    path = folder / files.TARGET_Q
    if not any(isinstance(cb, TargetQCallback) and Path(cb.csv_path or "") == path for cb in manager.callbacks):
        manager.callbacks.insert(0, TargetQCallback(csv_path=path))


def _score(job: Job, folder: Path) -> None:
    started, record = time.monotonic(), files.read_record(folder)
    agent = folder / f"{job.env_name}.zip"
    with job.scratch_experiment(trained_agent=str(agent)) as (manager, model, _):
        if not manager.continue_training:
            raise FileNotFoundError(f"{agent.name} is gone. Delete the run's folder to train it again")
        scorer = Scorer(job, manager, model)
        episodes = scorer.final_episodes()
        last = scorer.point(episodes)
    _write_csv(folder / files.FINAL_SCORES, episodes)
    _write_csv(folder / files.EVALUATIONS, [*record["evaluations"], last])
    logs = (files.FINAL_SCORES, files.EVALUATIONS, files.TRAINING, files.TARGET_Q)
    files.update_record(
        folder,
        status="finished",
        progress=1,
        evaluations=None,
        step_cap=scorer.step_cap,
        n_other_capped=sum(row.get("n_capped", 0) for row in record["evaluations"]),
        evaluation_seconds=record["evaluation_seconds"] + time.monotonic() - started,
        file_sizes={name: (folder / name).stat().st_size for name in logs if (folder / name).exists()},
    )


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    files.write_text(path, pd.DataFrame(rows).to_csv(index=False, lineterminator="\n"))
