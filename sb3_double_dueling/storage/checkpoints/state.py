"""Writing a checkpoint, and bringing a run back from one."""

import io
import os
import pickle
import random
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common import callbacks, logger
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_double_dueling.storage.bytecode import is_of_another_python
from sb3_double_dueling.storage.checkpoints import logs
from sb3_double_dueling.storage.checkpoints.folder import CheckpointFolder, write_marked
from sb3_double_dueling.storage.files import NewerFormat, atomic_write
from sb3_double_dueling.storage.saved_files import (
    RecompilingUnpickler,
    Unpickler,
    describe_model,
    read_attributes,
    reading,
)

FORMAT_VERSION = 1
_HEADER = "sb3-double-dueling checkpoint, format {}\n"

# What SB3's callbacks count and remember.
_CALLBACK_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    BaseCallback: ("n_calls", "owes_evaluation"),
    callbacks.EveryNTimesteps: ("last_time_trigger",),
    callbacks.StopTrainingOnMaxEpisodes: ("n_episodes",),
    callbacks.StopTrainingOnNoModelImprovement: ("last_best_mean_reward", "no_improvement_evals"),
    callbacks.EvalCallback: (
        "best_mean_reward",
        "last_mean_reward",
        "evaluations_timesteps",
        "evaluations_results",
        "evaluations_length",
        "evaluations_successes",
    ),
}

# The state of each loaded model that has not learned yet: its callbacks and logger exist only then.
_awaiting_learn: weakref.WeakKeyDictionary[OffPolicyAlgorithm, dict[str, Any]] = weakref.WeakKeyDictionary()


def walk_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    """A callback and all those inside it."""
    yield callback
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    for child in callback.callbacks if isinstance(callback, callbacks.CallbackList) else children:
        if isinstance(child, BaseCallback):
            yield from walk_callbacks(child)


def _by_class_and_order(root: BaseCallback) -> Iterator[tuple[tuple[str, int], BaseCallback]]:
    seen: Counter[str] = Counter()
    for callback in walk_callbacks(root):
        name = type(callback).__name__
        seen[name] += 1
        yield (name, seen[name]), callback


def _callback_state(callback: Any) -> dict[str, Any]:
    if hasattr(callback, "flush"):
        callback.flush()
    names = [name for cls, names in _CALLBACK_ATTRIBUTES.items() if isinstance(callback, cls) for name in names]
    return {
        "attributes": {name: getattr(callback, name) for name in names if hasattr(callback, name)},
        "own": callback.state_dict() if hasattr(callback, "state_dict") else None,
        "files": logs.copy_evaluation_logs(callback),
    }


def checkpoint_steps(model: OffPolicyAlgorithm) -> dict[str, int]:
    """The last checkpoint that this model wrote or came from, by the id of the run. It is saved with the model."""
    return vars(model).setdefault("checkpoint_steps", {})


def write_checkpoint(folder: CheckpointFolder, run_id: str, model: OffPolicyAlgorithm, callback: BaseCallback) -> None:
    """Write the model's present step. The caller tidies the folder afterwards, whether this fails or not.

    :param callback: The callback that the running ``learn`` holds
    """
    assert model.env is not None
    step, normalize = model.num_timesteps, model.get_vec_normalize_env()
    state = {
        "step": step,
        "run": run_id,
        "algorithm": type(model),
        "normalized": normalize is not None,
        "callbacks": {key: _callback_state(member) for key, member in _by_class_and_order(callback)},
        "monitors": logs.copy_monitor_logs(model.env),
        "logger": logs.copy_logger_logs(model.logger),
        "action_stream": model.action_space.np_random.bit_generator.state,
        "global_streams": (random.getstate(), np.random.get_state(), th.get_rng_state()),
        "cuda_stream": th.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
    }
    files = folder.free_files(step)
    with atomic_write(files["state"]) as file:
        file.write(_HEADER.format(FORMAT_VERSION).encode())
        cloudpickle.dump(state, file)
    with atomic_write(files["replay"]) as file:
        model.save_replay_buffer(file)
    if normalize is not None:
        with atomic_write(files["vecnormalize"]) as file:
            pickle.dump(normalize, file)
    steps = checkpoint_steps(model)
    vars(model)["checkpoint_steps"] = steps | {run_id: step}
    try:
        model.save(content := io.BytesIO())
        write_marked(files["model"], content.getvalue(), run_id)
    finally:
        vars(model)["checkpoint_steps"] = steps
    steps[run_id] = step


def _read_state(path: Path, unpickler: type[Unpickler]) -> dict[str, Any]:
    with reading(path, "pkl", "a checkpoint") as file:
        header = re.fullmatch(_HEADER.format(r"(\d+)").encode(), file.readline(100))
        if header is None:
            raise pickle.UnpicklingError("it has no checkpoint header")
        if int(header[1]) > FORMAT_VERSION:
            raise NewerFormat(f"checkpoint format {int(header[1])}", FORMAT_VERSION)
        return unpickler(file).load()


def _read_statistics(path: Path) -> dict[str, Any]:
    with reading(path, "pkl", "VecNormalize statistics") as file:
        saved = pickle.load(file)
        if not isinstance(saved, VecNormalize):
            raise pickle.UnpicklingError(f"it holds a {type(saved).__name__}")
    return {name: value for name, value in vars(saved).items() if name in ("obs_rms", "ret_rms")}


def load_checkpoint(
    save_path: str | os.PathLike[str], env: GymEnv, name_prefix: str = "rl_model", device: th.device | str = "auto"
) -> OffPolicyAlgorithm:
    """Load the latest checkpoint of a ``ResumeCheckpointCallback``, with its replay and random streams.

    Continue with ``learn(total - model.num_timesteps, callback, reset_num_timesteps=False)`` and the same
    callbacks. Loading runs pickle, so the files must come from a source that you trust.

    :param save_path: The folder that was given to the callback
    :param env: A new env, built and wrapped like the first. Its ``VecNormalize`` gets the saved statistics
    :param name_prefix: The prefix that was given to the callback
    :param device: The device to go on training on
    :return: The model, of the class that was saved
    """
    folder = CheckpointFolder(save_path, name_prefix)
    step = folder.latest()
    if step is None:
        raise FileNotFoundError(
            f"There is no checkpoint to continue in {save_path}: no {folder.file('model', 'N').name} "
            f"beside a {folder.file('state', 'N').name}. ResumeCheckpointCallback writes them."
        )
    with reading(folder.file("model", step), "zip", "an SB3 model") as file:
        unpickler = RecompilingUnpickler if is_of_another_python(file) else Unpickler
        # A variant's `load` recompiles by itself, but SB3's would run another Python's bytecode.
        objects = None if "format_version" in read_attributes(file) else describe_model(file, None)[1]
    state = _read_state(folder.file("state", step), unpickler)
    normalize = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    if state["normalized"] != (normalize is not None):
        had = "with" if state["normalized"] else "without"
        raise ValueError(f"The run in {save_path} was trained {had} VecNormalize. Wrap the env the same way.")
    if normalize is not None:
        vars(normalize).update(_read_statistics(folder.file("vecnormalize", step)))

    model = state["algorithm"].load(folder.file("model", step), env, device=device, custom_objects=objects)
    is_of_the_run = "run" not in state or state["run"] in checkpoint_steps(model)  # Version 0.1.0 named no run.
    if not (is_of_the_run and model.num_timesteps == state["step"] == step):
        raise ValueError(f"The files of step {step} in {save_path} come from different checkpoints.")
    model.load_replay_buffer(folder.file("replay", step))
    _restore_random_streams(model, state)
    if model.tensorboard_log and (events := state["logger"]["tensorboard"]) and os.path.isdir(events[0]):
        # SB3 would continue in the newest run's folder, which may be another run's.
        model.set_logger(logger.configure(events[0], ["stdout" if model.verbose else "", "tensorboard"]))
    checkpoint_steps(model)[folder.run_id(step)] = step
    _awaiting_learn[model] = state | {"folder": CheckpointFolder(folder.path.resolve(), name_prefix)}
    return model


def _restore_random_streams(model: OffPolicyAlgorithm, state: dict[str, Any]) -> None:
    assert model.env is not None
    # With its first seed, the env would play the run's first episodes again.
    entropy = None if model.seed is None else [model.seed, model.num_timesteps]
    model.env.seed(int(np.random.default_rng(entropy).integers(2**30)))
    model.action_space.np_random.bit_generator.state = state["action_stream"]
    python_state, numpy_state, torch_state = state["global_streams"]
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    th.set_rng_state(torch_state)
    if model.device.type == "cuda" and state["cuda_stream"] is not None:
        th.cuda.set_rng_state(state["cuda_stream"], model.device)


def restore_callbacks_and_logs(model: OffPolicyAlgorithm, callback: BaseCallback) -> None:
    """The rest of ``load_checkpoint``, for when ``learn`` starts. Does nothing for any other model."""
    state = _awaiting_learn.pop(model, None)
    if state is None or state["step"] != model.num_timesteps:
        return
    assert model.env is not None
    # Version 0.1.0 marked no model, and one that SB3's own callback wrote would look the same.
    if "run" not in state and ("CheckpointCallback", 1) not in state["callbacks"]:
        state["folder"].mark_models(state["step"])
    logs.rewind_monitor_logs(model.env, state["monitors"])
    logs.rewind_logger_logs(model.logger, state["logger"], state["step"])
    for key, member in _by_class_and_order(callback):
        if saved := state["callbacks"].get(key):
            vars(member).update(saved["attributes"])
            logs.rewind_evaluation_logs(member, saved["files"], state["folder"].path, state.get("run"))
            if saved["own"] is not None:
                member.load_state_dict(saved["own"])  # type: ignore[attr-defined]
