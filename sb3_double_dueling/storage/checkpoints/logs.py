"""Taking a run's logs back to a checkpoint, so that the continued run has no gap and no step twice.

SB3 empties a monitor file or progress.csv when it opens one, which a script does before it can load a
checkpoint. So the checkpoint holds a copy of these small files.
"""

import io
import json
import os
import time
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import CSVOutputFormat, Logger, TensorBoardOutputFormat
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, unwrap_vec_wrapper

from sb3_double_dueling.storage.checkpoints.envs import call_on_each_env
from sb3_double_dueling.storage.files import atomic_write, remove_partial_files, warn_if_unwritten


def _read(file: IO[str]) -> bytes:
    file.flush()
    return Path(file.name).read_bytes()


def _rewrite(file: IO[str], content: bytes) -> None:
    with warn_if_unwritten(file.name):
        file.seek(0)
        file.truncate()
        file.buffer.write(content)  # type: ignore[attr-defined]
        file.seek(0, os.SEEK_END)


def _warn_of_another_run(path: object) -> None:
    warnings.warn(f"{path} is another run's, so it was not taken back to the checkpoint.", stacklevel=1)


def monitors(env: gym.Env | VecEnv) -> Iterator[tuple[str, Monitor | VecMonitor, IO[str]]]:
    layers: list[Any] = [unwrap_vec_wrapper(env, VecMonitor) if isinstance(env, VecEnv) else env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    for layer in layers:
        if isinstance(layer, Monitor | VecMonitor) and layer.results_writer is not None:
            file = layer.results_writer.file_handler
            yield Path(file.name).name, layer, file


def _copy_monitors(env: gym.Env | VecEnv) -> dict[str, tuple[bytes, float]]:
    return {name: (_read(file), time.time() - monitor.t_start) for name, monitor, file in monitors(env)}


def _rewind_monitors(env: gym.Env | VecEnv, copies: dict[str, tuple[bytes, float]]) -> None:
    for name, monitor, file in monitors(env):
        if name in copies:
            content, elapsed = copies[name]
            present = _read(file)
            has_episodes = present.count(b"\n") > 2
            if has_episodes and not (present.startswith(content) or content.startswith(present)):
                _warn_of_another_run(file.name)
                continue
            _rewrite(file, content)
            monitor.t_start = time.time() - elapsed  # load_results sorts episodes by this clock.


def copy_monitor_logs(venv: VecEnv) -> list[Any]:
    return [_copy_monitors(venv), *call_on_each_env(venv, _copy_monitors)]


def rewind_monitor_logs(venv: VecEnv, copies: list[Any]) -> None:
    _rewind_monitors(venv, copies[0])
    for index, copy in enumerate(copies[1 : 1 + venv.num_envs]):
        call_on_each_env(venv, _rewind_monitors, copy, index=index)


def _logger_files(logger: Logger) -> Iterator[tuple[str, Any]]:
    for output in logger.output_formats:
        if hasattr(output, "file") and getattr(output, "own_file", True):
            yield Path(output.file.name).name, output


def _tensorboard(logger: Logger) -> TensorBoardOutputFormat | None:
    return next((out for out in logger.output_formats if isinstance(out, TensorBoardOutputFormat)), None)


def copy_logger_logs(logger: Logger) -> dict[str, Any]:
    copy: dict[str, Any] = {"tensorboard": None}
    copy["files"] = {name: (_read(out.file), getattr(out, "keys", None)) for name, out in _logger_files(logger)}
    # Recorded, and waiting for the next row.
    numbers = {key: value for key, value in logger.name_to_value.items() if np.isscalar(value)}
    copy["pending"] = [(key, value, logger.name_to_excluded[key]) for key, value in numbers.items()]
    if output := _tensorboard(logger):
        with suppress(OSError):  # After one failed write, it raises for ever.
            output.writer.flush()
        # Event files are never emptied, so the length is enough. Other runs may write to the same folder.
        events = Path(output.writer._get_file_writer().event_writer._file_name).absolute()
        copy["tensorboard"] = str(events.parent), {events.name: events.stat().st_size} if events.exists() else {}
        copy["events_suffix"] = f".from_{uuid.uuid4().hex[:8]}"
    return copy


def rewind_logger_logs(logger: Logger, copy: dict[str, Any], step: int) -> None:
    for key, value, excluded in copy["pending"]:
        logger.record(key, value, excluded)
    for name, output in _logger_files(logger):
        if name in copy["files"]:
            content, keys = copy["files"][name]
            _rewrite(output.file, content)
            if isinstance(output, CSVOutputFormat):
                output.keys = keys
    if copy["tensorboard"] and (output := _tensorboard(logger)):
        output.writer.close()
        folder, suffix = Path(output.writer.log_dir), copy.get("events_suffix", f".from_{step}")
        for file in folder.glob(f"events.out.tfevents.*{suffix}"):  # An earlier try from this checkpoint.
            file.unlink()
        for name, size in copy["tensorboard"][1].items():
            if (folder / name).exists() and (folder / name).stat().st_size > size:
                os.truncate(folder / name, size)
        # purge_step tells a TensorBoard that has already read the later steps to forget them.
        output.writer = type(output.writer)(str(folder), purge_step=step + 1, filename_suffix=suffix)


def _evaluation_files(callback: BaseCallback) -> Iterator[Path]:
    if isinstance(callback, EvalCallback):
        if callback.log_path is not None:
            yield Path(f"{callback.log_path}.npz")
        if callback.best_model_save_path is not None:
            yield Path(callback.best_model_save_path, "best_model.zip")


def copy_evaluation_logs(callback: BaseCallback) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in _evaluation_files(callback) if file.exists()}


def rewind_evaluation_logs(callback: BaseCallback, copies: dict[str, bytes], folder: Path, run_id: str | None) -> None:
    """
    :param folder: The checkpoint's
    :param run_id: None for a checkpoint of version 0.1.0
    """
    for path in _evaluation_files(callback):
        copy = copies.get(path.name)
        if path.exists() and not _is_own(path, copy, folder, run_id):
            _warn_of_another_run(path)
            continue
        remove_partial_files(path.parent, path.name)
        if copy is not None:
            with warn_if_unwritten(path), atomic_write(path) as file:
                file.write(copy)
        elif path.suffix == ".npz":
            path.unlink(missing_ok=True)


def _is_own(path: Path, copy: bytes | None, folder: Path, run_id: str | None) -> bool:
    """Whether a best model or ``evaluations.npz`` is as the run left it, at the checkpoint or after it."""
    content = path.read_bytes()
    try:
        if path.suffix == ".zip":
            saved = json.loads(zipfile.ZipFile(io.BytesIO(content)).read("data"))
            return run_id is None or content == copy or run_id in saved.get("checkpoint_steps", ())
        if copy is None:
            return path.parent.resolve() == folder
        now, then = (np.load(io.BytesIO(version))["results"] for version in (content, copy))
        return np.array_equal(now[: len(then)], then, equal_nan=True)
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError):  # SB3 writes in place, so a kill can cut it short.
        return True
