"""Continuing a run of the zoo in its own folder."""

import argparse
import importlib
import os
from pathlib import Path
from typing import Any

import torch as th
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed

from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.storage.checkpoints import latest_checkpoint
from sb3_double_dueling.storage.files import NewerFormat
from sb3_double_dueling.storage.saved_files import read_attributes
from sb3_double_dueling.zoo import register
from sb3_double_dueling.zoo.manager import RUN_FILE, RUN_FILE_VERSION, VariantManager


def restore(manager: ExperimentManager) -> BaseAlgorithm:
    """Set up as ``setup_experiment`` does, but from the checkpoint in ``manager.save_path``.

    :return: The model; ``manager.learn(model)`` takes it to the planned step
    """
    if not isinstance(manager, VariantManager):
        raise ValueError(f"Only runs of {', '.join(VARIANTS)} can be continued, not of {manager.algo}.")
    manager.resuming = manager.continue_training = True
    return _set_up(manager)


def resume(run_dir: str | os.PathLike[str]) -> None:
    """Continue a run to its planned step, with the options and settings that it was started with.

    Ctrl-C writes a checkpoint and raises ``KeyboardInterrupt``.
    The run's files can run code, so they must come from a source that you trust.

    :param run_dir: The run's folder, such as ``logs/ddqn/LunarLander-v3_1``
    """
    manager = _rebuild_manager(Path(run_dir))
    assert manager.recorded_settings is not None
    final_model = Path(manager.save_path, f"{manager.env_name}.zip")
    planned = manager.recorded_settings["n_timesteps"]
    # The zoo saves this model after Ctrl-C too.
    if final_model.exists() and read_attributes(final_model)["num_timesteps"] >= planned:
        print(f"The run in {run_dir} has finished its {planned} steps.")
        return
    if (step := latest_checkpoint(run_dir)) is not None:
        print(f"Continuing from step {step} of {planned}")
        model = restore(manager)
    elif manager.save_freq > 0:
        if manager.trained_agent and not manager.continue_training:
            raise FileNotFoundError(f"The run started from {manager.trained_agent}, which is gone.")
        print("The run ended before its first checkpoint, so it starts again from step 0")
        set_random_seed(manager.seed)
        model = _set_up(manager)
    else:
        raise FileNotFoundError(f"{run_dir} holds no checkpoint: the run was started without --save-freq.")
    manager.learn(model)
    manager.save_trained_model(model)
    if manager.interrupted:
        raise KeyboardInterrupt


def _set_up(manager: VariantManager) -> BaseAlgorithm:
    result = manager.setup_experiment()
    assert result is not None
    return result[0]


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.unsafe_load(path.read_bytes())  # As the zoo reads them: they hold Python objects.
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it holds no settings.")
    return content


def _rebuild_manager(run_dir: Path) -> VariantManager:
    run_file = next(run_dir.glob(f"*/{RUN_FILE}"), None)
    if run_file is None:
        raise FileNotFoundError(
            f"{run_dir} is not the folder of a run of {', '.join(VARIANTS)}: it has no <env>/{RUN_FILE}. "
            "Give a folder such as logs/ddqn/LunarLander-v3_1."
        )
    run = _read(run_file)
    if not isinstance(run.get("format_version"), int) or "arguments" not in run:
        raise ValueError(f"{run_file} is damaged: it lacks its format_version or arguments.")
    if run["format_version"] > RUN_FILE_VERSION:
        raise NewerFormat(f"{RUN_FILE} format {run['format_version']}", RUN_FILE_VERSION)
    args = _read(run_file.with_name("args.yml"))
    for package in args.get("gym_packages", []):
        importlib.import_module(package)
    if args.get("num_threads", -1) > 0:
        th.set_num_threads(args["num_threads"])

    register()
    manager = ExperimentManager(argparse.Namespace(**args), log_folder=str(run_dir), **run["arguments"])
    assert isinstance(manager, VariantManager)
    manager.save_path, manager.params_path = str(run_dir), str(run_file.parent)
    manager.config = str(run_file.with_name("config.yml"))
    manager.recorded_settings = _read(Path(manager.config))
    return manager
