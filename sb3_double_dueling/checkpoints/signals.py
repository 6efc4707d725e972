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
from traceback import walk_stack
from types import FrameType
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_double_dueling.checkpoints.envs import call_on_each_env

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Launchers pass on a Ctrl-C that the terminal has sent as well. That is not a second one.
_ECHO_SECONDS = 1.0
# How long an evaluation may keep a checkpoint waiting.
_GRACE_SECONDS = 2.0


class DeferredSignals:
    """Notes Ctrl-C or SIGTERM in ``pending``, from its creation until ``release``.

    :param callback: The callback that the running ``learn`` holds
    :param envs: Their worker processes get the same signals, and must outlive them
    """

    def __init__(self, callback: BaseCallback, envs: Iterable[VecEnv]) -> None:
        self.pending: int | None = None
        self._since = 0.0
        self._callback = weakref.ref(callback)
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
                previous = call_on_each_env(inner, _set_handlers, dict.fromkeys(_SIGNALS, signal.SIG_IGN))
                self._workers.append((inner, previous[0]))
                self._processes += inner.processes
        # At exit, multiprocessing would wait for ever on workers that ignore its SIGTERM.
        self._kill_workers: Callable[[], Any] = Finalize(None, _kill, (self._processes,), exitpriority=0)
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._is_learning(frame):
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

    def _is_learning(self, frame: FrameType | None) -> bool:
        callback = self._callback()
        return callback is not None and any(
            caller.f_code.co_name == "learn" and caller.f_locals.get("callback") is callback
            for caller, _ in walk_stack(frame)
        )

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
                    call_on_each_env(env, _set_handlers, handlers)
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


def _set_handlers(_env: gym.Env, handlers: dict[int, Any]) -> dict[int, Any]:
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    # The result goes through a pipe, and a forked worker's handler may be any object.
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    return {
        number: old if isinstance(old, int) else defaults[signal.Signals(number)] for number, old in previous.items()
    }


def _kill(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.kill()
