"""A process that runs jobs one after another, and the handle that drives it.

The two talk in turns: each event waits for its answer, so the run's files are still while they are copied.
Unlike multiprocessing, this does not import the user's script again, so that needs no ``__main__`` guard.
"""

import gc
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.running.events import Event, Stopped

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_READY = b"sb3-double-dueling: ready\n"


class Worker:
    """A worker process on this machine. One that has died is replaced for the next job."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, job: bytes, folder: Path) -> Event:
        """Begin a pickled job, and wait for its first event."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            # One thread: the runs fill the cores, and results do not depend on how many there are.
            variables = dict.fromkeys(_THREAD_VARIABLES, "1")
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | variables,
                # Ctrl-C is for the scheduler, which stops each job in turn. The second is Windows' way.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            for line in self._process.stdout or ():  # skips what Python printed while it started
                if line.endswith(_READY):
                    break
        return self._ask((job, folder.absolute()))

    def answer(self, go_on: bool) -> Event:
        """Answer the last event, and wait for the next."""
        return self._ask(go_on)

    def _ask(self, message: Any) -> Event:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        try:
            _send(process.stdin, message)
            return pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            code = process.wait()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = ", as when memory runs out (try fewer --jobs)" if code == -9 else ""
            return Event(1, is_last=True, error=f"Its process {how}{hint}.")

    def close(self) -> None:
        """End the process at once. Another thread may be waiting for an event."""
        if (process := self._process) is not None:
            process.kill()
            with suppress(OSError):
                process.__exit__(None, None, None)


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


class _Log(io.FileIO):
    """On a full disk, losing a line is better than losing the run."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def serve() -> None:
    """The worker's side."""
    # The pipes move out of reach of whatever an env prints or reads.
    requests, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # New streams, since those of a Windows console fail once a file has taken their descriptor.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Log(number, "w", closefd=False), "utf-8", "backslashreplace", line_buffering=True)
        for number in (1, 2)
    )
    events.write(_READY)
    events.flush()
    # The zoo would take an interrupted run for a finished one. The scheduler says when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                messages.put(pickle.load(requests))
        finally:
            os._exit(1)  # The scheduler is gone, and its lock on the folder with it.

    def notify(event: Event) -> bool:
        _send(events, event)
        return messages.get()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job, folder = messages.get()
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / files.LOG, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            from sb3_double_dueling.study.running.run import run_job

            run_job(pickle.loads(job), folder, notify)
        except Stopped:
            pass
        except Exception as error:
            traceback.print_exc()
            files.record_failure(folder, f"{type(error).__name__}: {error}")
        gc.collect()  # The next run needs this one's replay memory.
        _send(events, Event(1, is_last=True, saved=True))
