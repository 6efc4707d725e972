"""Running tapes side by side, on helper threads that step aside when the cores are needed elsewhere.

A pass takes about as long as waking a thread, so a helper polls for work. It sleeps after a millisecond without
any, and rests when it finds itself sharing a core. The caller runs whatever no helper has begun, so it never waits
for a sleeping thread, and results do not depend on who ran what.
"""

import atexit
import ctypes
import os
import sys
import threading
import time

import numpy as np

from sb3_double_dueling.common.jit import entry_point, kernel
from sb3_double_dueling.engines.dense.kernels.simd import caller, compare_and_swap, integers, load_acquire
from sb3_double_dueling.engines.dense.tape import MAX_ARGUMENTS, Tape, address

MAX_THREADS = 8
_IDLE, _POSTED, _TAKEN = range(3)
#: A helper's mailbox is a cache line or two of its own: state, then the address and length of a tape.
_MAILBOX_BYTES = 128
#: Looking at a mailbox takes a cycle or two, and offering the core to other threads a thousand.
_POLLS_A_YIELD = 4096
_IDLE_POLLS = 1000 * _POLLS_A_YIELD
_TAPES_A_SHIFT = 3000
_LEAST_CPU_SHARE = 0.75
#: Windows counts a thread's CPU time in steps of this size, so a smaller shortfall means nothing.
_CLOCK_TICK_SECONDS = 1 / 64
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.005, 2.0

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
#: The call that yields, as a row of a tape. Cached code could not hold the function's address as a constant.
_YIELD_CALL = np.array([ctypes.cast(_yield, ctypes.c_void_p).value, *[0] * MAX_ARGUMENTS])
_YIELD, _CALL_BYTES = address(_YIELD_CALL), _YIELD_CALL.nbytes
_call = caller(MAX_ARGUMENTS)


@kernel
def _replay(calls: int, count: int) -> None:
    for index in range(count):
        _call(calls + index * _CALL_BYTES)


@kernel
def _lead(phases: np.ndarray, mailboxes: int, yield_core: int) -> None:
    for tapes in phases:
        for thread in range(1, len(tapes) if mailboxes else 0):
            mailbox = mailboxes + thread * _MAILBOX_BYTES
            if tapes[thread, 1]:
                integers(mailbox)[1], integers(mailbox)[2] = tapes[thread, 0], tapes[thread, 1]
                compare_and_swap(mailbox, _IDLE, _POSTED)
        for thread in range(len(tapes)):
            mailbox = mailboxes + thread * _MAILBOX_BYTES
            is_own = thread == 0 or mailboxes == 0
            if is_own or (load_acquire(mailbox) == _POSTED and compare_and_swap(mailbox, _POSTED, _IDLE)):
                _replay(tapes[thread, 0], tapes[thread, 1])
        for thread in range(1, len(tapes) if mailboxes else 0):
            polls = 0
            while load_acquire(mailboxes + thread * _MAILBOX_BYTES) != _IDLE:
                polls += 1
                _replay(yield_core, polls % _POLLS_A_YIELD == 0)


@kernel
def _help(mailbox: int, yield_core: int) -> int:
    """Work a shift. Return 0 if it ended for lack of work."""
    for _ in range(_TAPES_A_SHIFT):
        polls = 0
        while not (load_acquire(mailbox) == _POSTED and compare_and_swap(mailbox, _POSTED, _TAKEN)):
            polls += 1
            if polls > _IDLE_POLLS:
                return 0
            _replay(yield_core, polls % _POLLS_A_YIELD == 0)
        _replay(integers(mailbox)[1], integers(mailbox)[2])
        compare_and_swap(mailbox, _TAKEN, _IDLE)
    return 1


@entry_point
def _work(phases: np.ndarray, mailbox: int, yield_core: int) -> int:
    """One entry for both roles, so that a helper thread never has to compile."""
    if len(phases) == 0:
        return _help(mailbox, yield_core)
    _lead(phases, mailbox, yield_core)
    return 0


class Pace:
    """Tells a thread to rest, for longer each time, while it gets too little of its core."""

    def __init__(self) -> None:
        self._shortfall, self._rest = 0.0, _SHORTEST_REST_SECONDS

    def rest_after(self, seconds: float, cpu_seconds: float) -> float:
        self._shortfall = max(self._shortfall + _LEAST_CPU_SHARE * seconds - cpu_seconds, -_CLOCK_TICK_SECONDS)
        if self._shortfall > _CLOCK_TICK_SECONDS:
            self._shortfall, self._rest = 0, min(2 * self._rest, _LONGEST_REST_SECONDS)
            return self._rest
        if self._shortfall == -_CLOCK_TICK_SECONDS:
            self._rest = max(self._rest / 2, _SHORTEST_REST_SECONDS)
        return 0


class _Helper(threading.Thread):
    def __init__(self, mailbox: np.ndarray) -> None:
        super().__init__(name="dense-engine", daemon=True)
        self._mailbox = mailbox
        self.wanted, self.working = threading.Event(), threading.Lock()
        self.start()

    def run(self) -> None:
        no_phases, pace = np.empty((0, 0, 2), np.int64), Pace()
        while self.wanted.wait():
            began, cpu_began = time.perf_counter(), time.thread_time()
            with self.working:
                if not _work(no_phases, self._mailbox.ctypes.data, _YIELD):
                    self.wanted.clear()
            if rest := pace.rest_after(time.perf_counter() - began, time.thread_time() - cpu_began):
                time.sleep(rest)


class _Crew:
    """The process's helpers. They serve one job at a time; another thread's job meanwhile runs alone."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self._mailboxes = np.zeros(MAX_THREADS * _MAILBOX_BYTES // 8, np.int64)
        self.address = self._mailboxes.ctypes.data
        self._helpers: list[_Helper] = []

    def wake(self, count: int) -> None:
        while len(self._helpers) < count:
            self._helpers.append(_Helper(self._mailboxes[(len(self._helpers) + 1) * _MAILBOX_BYTES // 8 :]))
        for helper in self._helpers[:count]:
            if not helper.wanted.is_set():
                helper.wanted.set()

    def stop(self) -> None:
        """Keep the helpers out of compiled code for good, since an exiting Python frees the memory that it reads."""
        for helper in self._helpers:
            helper.working.acquire(timeout=1)


_crew = _Crew()
atexit.register(_crew.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_crew.reset)


class Job:
    """A tape that is ready to run, on at most this many threads."""

    def __init__(self, tape: Tape, threads: int) -> None:
        self._tape, self._tables = tape, tape.tables()  # they keep the arrays alive
        widest = max(map(len, self._tables), default=1)
        self._phases = np.zeros((max(len(self._tables), 1), widest, 2), np.int64)
        for phase, tables in zip(self._phases, self._tables, strict=False):
            phase[: len(tables)] = [(address(table), len(table)) for table in tables]
        self._n_helpers = widest - 1 if threads > 1 else 0

    def run(self) -> None:
        if not (self._n_helpers and _crew.lock.acquire(blocking=False)):
            _work(self._phases, 0, _YIELD)
            return
        try:
            _crew.wake(self._n_helpers)
            _work(self._phases, _crew.address, _YIELD)
        finally:
            _crew.lock.release()
