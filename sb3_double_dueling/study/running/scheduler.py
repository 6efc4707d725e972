"""Handing jobs to workers, on this machine or on Ray, and showing their progress."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.running.events import Event


class AnyWorker(Protocol):
    def start(self, job: bytes, folder: Path) -> Event: ...
    def answer(self, go_on: bool) -> Event: ...
    def close(self) -> None: ...


class Task(NamedTuple):
    """
    :param job: The pickled job
    :param weight: Its share of the study's work, in any unit
    :param progress: How much of it an earlier command did
    :param uses_gpu: Whether it runs on any device but the CPU
    """

    name: str
    job: bytes
    folder: Path
    weight: float
    progress: float
    uses_gpu: bool


def run_tasks(
    tasks: list[Task], make_worker: Callable[[], AnyWorker], n_workers: int, n_gpu_workers: int, console: Console
) -> None:
    """
    Run every task, whatever becomes of the others. On Ctrl-C, write checkpoints before raising.

    :param n_gpu_workers: How many of the workers may use a GPU. Each keeps its memory there until it ends
    """
    waiting, lock, stopping = list(tasks), threading.Lock(), threading.Event()
    display = _Display(tasks, console)
    workers = [make_worker() for _ in range(n_workers)]
    # The workers that have something to save if told to stop.
    can_checkpoint: dict[AnyWorker, bool] = {}

    def take(worker: AnyWorker) -> Task | None:
        has_gpu = worker in workers[:n_gpu_workers]
        with lock:
            return next((waiting.pop(i) for i, task in enumerate(waiting) if has_gpu or not task.uses_gpu), None)

    def drive(worker: AnyWorker) -> None:
        while not stopping.is_set() and (task := take(worker)):
            display.update(task, Event(task.progress, "starting"))
            event = worker.start(task.job, task.folder)
            while not event.is_last:
                can_checkpoint[worker] = event.can_checkpoint
                display.update(task, event)
                event = worker.answer(not stopping.is_set())
            can_checkpoint[worker] = False
            if not stopping.is_set():
                if event.error:
                    with suppress(OSError):  # On a full disk the run stays unfinished, and the others go on.
                        files.record_failure(task.folder, event.error)
                display.finish(task)
        worker.close()  # On Ray, another worker may be waiting for this one's core.

    with display.bars, ThreadPoolExecutor(n_workers) as pool:
        futures = []
        try:
            futures += [pool.submit(drive, worker) for worker in workers]
            _wait(futures)
        except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into the latter.
            stopping.set()
            console.print("Stopping after a checkpoint. Ctrl-C again stops at once.")
            for worker in workers:
                if not can_checkpoint.get(worker):
                    worker.close()
            _wait(futures)
            raise
        finally:
            stopping.set()
            for worker in workers:
                worker.close()


def _wait(futures: list[Future[None]]) -> None:
    """Until all are done, or one raises. Windows notices Ctrl-C only between two waits."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()


class _Display:
    """A bar for the study and one for each running job, with a line for each that ends."""

    def __init__(self, tasks: list[Task], console: Console) -> None:
        name, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
        self.bars = Progress(
            *(name, BarColumn(), TaskProgressColumn(), note),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=console.quiet or not console.is_terminal,
        )
        self._lock = threading.Lock()
        self._started = 0.0
        self._left = {task.folder: task.weight * (1 - task.progress) for task in tasks}
        self._total = sum(self._left.values())
        self._overall = self.bars.add_task("Study", total=1, note="")
        self._running: dict[Path, TaskID] = {}

    def update(self, task: Task, event: Event) -> None:
        with self._lock:
            if not self._started and event.activity != "starting":  # Loading the libraries happens only once.
                self._started = time.monotonic()
            if task.folder not in self._running:
                self._running[task.folder] = self.bars.add_task(task.name, total=1, note="")
            self.bars.update(self._running[task.folder], completed=event.progress, note=event.activity)
            self._left[task.folder] = task.weight * (1 - event.progress)
            self.bars.update(self._overall, completed=self._done(), note=self._time_left())

    def finish(self, task: Task) -> None:
        self.update(task, Event(1, "done"))
        record = files.read_record(task.folder)
        outcome = "done" if record["status"] == "finished" else f"FAILED, see {task.folder / files.LOG}"
        with self._lock:
            self.bars.remove_task(self._running.pop(task.folder))
            line = f"[{self._done():4.0%}] {task.name}: {outcome}. {self._time_left()}"
            self.bars.console.print(line.rstrip(), soft_wrap=True)

    def _done(self) -> float:
        return 1 - sum(self._left.values()) / self._total

    def _time_left(self) -> str:
        done = self._done()
        if not 0.01 < done < 1:
            return ""
        return f"{files.duration((time.monotonic() - self._started) * (1 - done) / done)} left"
