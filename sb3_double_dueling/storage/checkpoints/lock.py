"""Holding a folder of checkpoints for as long as one call of ``learn`` runs."""

import inspect
import sys
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path
from traceback import walk_stack

from sb3_double_dueling.storage.locks import take_lock

_locks: weakref.WeakSet["LearningLock"] = weakref.WeakSet()


class LearningLock(ExitStack):
    """Locks a file for the ``learn`` that is running. ``close`` unlocks it, and undoes whatever else was pushed.

    Stock SB3 does not tell a callback that ``learn`` has raised. So the next lock closes any that was left that way.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path: Path = path.resolve()
        self._thread: int = threading.get_ident()
        for other in list(_locks):
            if other._thread == self._thread or other._path == self._path:
                other.close_if_ended()
        lock = take_lock(path, f"Another run is writing checkpoints to {path.parent}. Give each its own.")
        frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
        self._learn = next((frame for frame in frames if frame.f_code.co_name == "learn"), None)
        _locks.add(self)
        self.callback(lock.release)
        self.callback(_locks.discard, self)

    def is_learning(self) -> bool:
        top = sys._current_frames().get(self._thread)
        return top is not None and any(frame is self._learn for frame, _ in walk_stack(top))

    def close_if_ended(self) -> None:
        if not self.is_learning():
            self.close()
