"""Putting off Ctrl-C and SIGTERM until a checkpoint has been written."""

import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_double_dueling.storage.checkpoints.envs import call_in_workers
from sb3_double_dueling.storage.checkpoints.lock import LearningLock

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Launchers pass on a Ctrl-C that the terminal has sent as well. That is not a second one.
_ECHO_SECONDS = 1.0
# How long an evaluation may keep a checkpoint waiting.
_GRACE_SECONDS = 2.0


class DeferredSignals:
    """Notes Ctrl-C or SIGTERM in ``pending``, from its creation until ``release``.

    :param lock: That of the running ``learn``
    :param envs: Their worker processes get the same signals, and must outlive them
    """

    def __init__(self, lock: LearningLock, envs: Iterable[VecEnv]) -> None:
        self.pending: int | None = None
        self._since = 0.0
        self._lock = weakref.ref(lock)
        self._previous: dict[int, Any] = {}
        self._workers: list[tuple[SubprocVecEnv, Any]] = []
        self._processes: list[BaseProcess] = []
        if threading.current_thread() is not threading.main_thread():
            return  # Only the main thread gets signals.
        for number in _SIGNALS:
            if isinstance(stale := signal.getsignal(number), DeferredSignals):
                stale.release()
        for env in envs:
            if isinstance(inner := env.unwrapped, SubprocVecEnv):
                previous = call_in_workers(inner, _set_handlers, dict.fromkeys(_SIGNALS, signal.SIG_IGN))
                self._workers.append((inner, previous[0]))
                self._processes += inner.processes
        # At exit, multiprocessing would wait for ever on workers that ignore its SIGTERM.
        self._kill_workers: Callable[[], Any] = Finalize(None, _kill, (self._processes,), exitpriority=0)
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if (lock := self._lock()) is None or not lock.is_learning():
            # SB3 does not tell a callback that learn() has raised.
            self._restore_own_handlers()
            signal.raise_signal(number)
        elif self.pending is None:
            self.pending, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            self._restore_own_handlers()
            self._workers.clear()
            self._kill_workers()
            signal.raise_signal(number)

    def is_overdue(self) -> bool:
        return self.pending is not None and time.monotonic() - self._since > _GRACE_SECONDS

    def _restore_own_handlers(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            if signal.getsignal(number) is self:
                signal.signal(number, handler)

    def release(self) -> None:
        """Put every handler back, here and in the workers."""
        self._restore_own_handlers()
        while self._workers:
            env, handlers = self._workers.pop()
            if not (env.closed or env.waiting):
                with suppress(EOFError, OSError):  # The workers have died.
                    call_in_workers(env, _set_handlers, handlers)
                    self._processes[:] = [process for process in self._processes if process not in env.processes]

    def deliver(self) -> None:
        """Release, and let the pending signal do what it would have done."""
        processes = list(self._processes)
        self.release()
        number, self.pending = self.pending, None
        if number is not None:
            with suppress(OSError):  # The reader of a pipe may have had the same signal.
                sys.stdout.flush()
            if signal.getsignal(number) == signal.SIG_DFL:
                _kill(processes)  # This process is about to end, and forked workers would not notice.
            signal.raise_signal(number)


def _set_handlers(handlers: dict[int, Any]) -> dict[int, Any]:
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    # The result goes through a pipe, and a forked worker's handler may be any object.
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    return {
        number: old if isinstance(old, int) else defaults[signal.Signals(number)] for number, old in previous.items()
    }


def _kill(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.kill()
