"""Writing and reading model and replay files: SB3's formats, written safely and checked on the way in."""

import base64
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import json_to_data, open_path

from sb3_double_dueling.storage import bytecode
from sb3_double_dueling.storage.files import NewerFormat, atomic_write

MODEL_FORMAT_VERSION = 1
_UNPICKLED = ("policy_class", "replay_buffer_class", "replay_buffer_kwargs", "n_steps")
#: SB3 makes these anew from the other attributes.
_REMADE = ("lr_schedule", "exploration_schedule")
#: Where to look for what release 0.1.0 had in these modules. Model files name only modules that have not moved.
_MOVED = {
    "sb3_double_dueling.algorithms": "sb3_double_dueling",
    "sb3_double_dueling.guards": "sb3_double_dueling",
    "sb3_double_dueling.engines.base": "sb3_double_dueling.learner",
}
File = str | Path | io.BufferedIOBase


class Unpickler(pickle.Unpickler):
    """Finds the classes that a release's files name, wherever they are now."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


class RecompilingUnpickler(Unpickler):
    """For what another version of Python wrote."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name in bytecode.RECOMPILING:
            return bytecode.RECOMPILING[name]
        return super().find_class(module, name)


@contextmanager
def writing(path: File, suffix: str) -> Iterator[io.BufferedIOBase]:
    """Name the file as SB3 does, but replace an old one only with a complete new one."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    path = Path(path)
    if not path.suffix or (path.is_dir() and path.suffix != f".{suffix}"):
        path = Path(f"{path}.{suffix}")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder.")
    with atomic_write(path) as file:
        yield file


@contextmanager
def reading(path: File, suffix: str, content: str) -> Iterator[io.BufferedIOBase]:
    """Find the file as SB3 does, and say so if it turns out to be damaged or something else."""
    if isinstance(path, str | os.PathLike) and os.path.isdir(path) and os.path.isfile(f"{Path(path)}.{suffix}"):
        path = f"{Path(path)}.{suffix}"
    file = open_path(path, "r", suffix=suffix)
    try:
        yield file
    except (zipfile.BadZipFile, pickle.UnpicklingError, json.JSONDecodeError, EOFError) as error:
        name = getattr(file, "name", "The file")
        raise ValueError(f"{name} is cut short, damaged or not {content}: {error}") from error
    finally:
        if file is not path:
            file.close()


def read_attributes(file: File) -> dict[str, Any]:
    """A model's saved attributes, with none of them unpickled."""
    with zipfile.ZipFile(file) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise zipfile.BadZipFile("it has no policy in it")
        saved = json.loads(archive.read("data"))
    if saved.get("format_version", 0) > MODEL_FORMAT_VERSION:
        raise NewerFormat(f"model format {saved['format_version']}", MODEL_FORMAT_VERSION)
    return saved


def describe_model(file: io.BufferedIOBase, custom_objects: dict[str, Any] | None) -> tuple[dict, dict]:
    """The saved attributes, and the ``custom_objects`` to load them with.

    Of the pickled attributes, only the few that loading must look at are unpickled.
    """
    saved, objects = read_attributes(file), dict(custom_objects or {})
    if bytecode.is_of_another_python(file):
        objects |= {
            name: _recompiled(saved, name) for name in saved.keys() - objects if b"CodeType" in _pickled(saved[name])
        }
    wanted = {name: saved[name] for name in _UNPICKLED if name in saved}
    return saved | json_to_data(json.dumps(wanted), objects), objects


def _pickled(entry: Any) -> bytes:
    return base64.b64decode(entry.get(":serialized:", "")) if isinstance(entry, dict) else b""


def _recompiled(saved: dict[str, Any], name: str) -> Any:
    if name in _REMADE and name not in saved.get("_assigned_schedules", ()):
        return None
    try:
        return RecompilingUnpickler(io.BytesIO(_pickled(saved[name]))).load()
    except bytecode.MissingSource as error:
        raise ValueError(f"{error} `load` also takes a replacement: custom_objects={{{name!r}: ...}}") from None


def read_replay(path: File) -> ReplayBuffer:
    with reading(path, "pkl", "a replay buffer") as file:
        if file.read(1) != pickle.PROTO:
            raise pickle.UnpicklingError("it is not a pickle")
        file.seek(-1, os.SEEK_CUR)
        buffer = Unpickler(file).load()
        if not isinstance(buffer, ReplayBuffer):
            raise pickle.UnpicklingError(f"it holds a {type(buffer).__name__}")
    return buffer
