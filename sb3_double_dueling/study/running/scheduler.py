"""Handing jobs to workers, on this machine or on Ray, and showing their progress."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from rich.console import Console
from rich.progress import Progress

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
    done = {task.folder: task.weight * task.progress for task in tasks}
    is_hidden = console.quiet or not console.is_terminal
    bars = Progress(console=console, transient=True, speed_estimate_period=3600, disable=is_hidden)
    bar = bars.add_task("Study", total=sum(task.weight - done[task.folder] for task in tasks))
    workers = [make_worker() for _ in range(n_workers)]
    # The workers that have something to save if told to stop.
    can_checkpoint: dict[AnyWorker, bool] = {}

    def take(worker: AnyWorker) -> Task | None:
        has_gpu = worker in workers[:n_gpu_workers]
        with lock:
            return next((waiting.pop(i) for i, task in enumerate(waiting) if has_gpu or not task.uses_gpu), None)

    def show(task: Task, progress: float) -> None:
        bars.advance(bar, task.weight * progress - done[task.folder])
        done[task.folder] = task.weight * progress

    def drive(worker: AnyWorker) -> None:
        while not stopping.is_set() and (task := take(worker)):
            event = worker.start(task.job, task.folder)
            while not event.is_last:
                can_checkpoint[worker] = event.can_checkpoint
                show(task, event.progress)
                event = worker.answer(not stopping.is_set())
            can_checkpoint[worker] = False
            if not stopping.is_set():
                if event.error:
                    with suppress(OSError):  # On a full disk the run stays unfinished, and the others go on.
                        files.record_failure(task.folder, event.error)
                show(task, 1)
                is_finished = files.read_record(task.folder)["status"] == "finished"
                outcome = "done" if is_finished else f"FAILED, see {task.folder / files.LOG}"
                console.print(f"[{bars.tasks[0].percentage:3.0f}%] {task.name}: {outcome}", soft_wrap=True)
        worker.close()  # On Ray, another worker may be waiting for this one's core.

    with bars, ThreadPoolExecutor(n_workers) as pool:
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
