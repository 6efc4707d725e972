"""Workers on a Ray cluster. A run's files travel through Ray, so the nodes need no shared disk."""

import importlib
import logging
import shutil
import socket
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import urlsplit

import ray

from sb3_double_dueling.storage.files import atomic_write, remove_partial_files
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError
from sb3_double_dueling.study.running.events import Event
from sb3_double_dueling.study.running.worker import Worker

CHUNK_BYTES = 16 * 2**20
# How often a job moves to another node before it counts as failed.
MAX_MOVES = 3

# For each file, its size and what else changes when it is written.
_Listing = dict[str, tuple[int, int, int]]


@contextmanager
def ray_workers(
    address: str, gym_packages: Sequence[str], run_bytes: int
) -> Iterator[tuple[Callable[[], "RayWorker"], int]]:
    """Connect, unless this process already has. Gives a maker of workers, and the number of cores."""
    was_connected = ray.is_initialized()
    if not was_connected:
        try:
            # Ray would retry a wrong address for many minutes.
            if (parts := urlsplit(address if "://" in address else f"//{address}")).port:
                socket.create_connection((parts.hostname, parts.port), timeout=10).close()
            ray.init(address, runtime_env=_runtime_env(gym_packages), log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise StudyError(f"Cannot connect to a Ray cluster at '{address}': {error}") from error
    try:
        # Asking for more than any node has would wait for ever.
        memory = min(run_bytes, max(int(node["Resources"].get("memory", 0)) for node in ray.nodes()))
        actor = ray.remote(_Node).options(num_cpus=1, memory=memory, max_concurrency=2)
        yield partial(RayWorker, actor), max(int(ray.cluster_resources().get("CPU", 0)), 1)
    finally:
        if not was_connected:
            ray.shutdown()


def _runtime_env(gym_packages: Sequence[str]) -> dict[str, Any]:
    """Send the nodes those of the user's packages that are not installed."""
    paths = set()
    for package in gym_packages:
        module = importlib.import_module(package.partition(".")[0])
        path = Path(next(iter(getattr(module, "__path__", [module.__file__]))))
        if not any(path.is_relative_to(sysconfig.get_path(name)) for name in ("purelib", "platlib")):
            paths.add(str(path))
    return {"py_modules": sorted(paths)} if paths else {}


def _listing(folder: Path) -> _Listing:
    """What marks a checkpoint or a run as whole comes last."""
    paths = [path for path in folder.rglob("[!.]*") if path.is_file()]
    paths.sort(key=lambda path: (path.name == files.RECORD, path.suffix == ".zip"))
    stats = {path.relative_to(folder).as_posix(): path.stat() for path in paths}
    return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in stats.items()}


class _Node:
    """The actor: an ordinary worker, and a scratch folder on its node."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._folder = Path(mkdtemp(prefix="sb3-double-dueling-"))

    def start(self, job: bytes) -> Event:
        return self._worker.start(job, self._folder)

    def answer(self, go_on: bool) -> Event:
        return self._worker.answer(go_on)

    def listing(self) -> _Listing:
        return _listing(self._folder)

    def read(self, name: str, offset: int) -> bytes:
        with open(self._folder / name, "rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def append(self, name: str, chunk: bytes) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self._folder / name, "ab") as file:
            file.write(chunk)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        self._worker.close()
        self.clear()


class RayWorker:
    """Like ``Worker``. When its node dies, the job goes on elsewhere from the last checkpoint fetched."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._node: Any = None
        self._is_closed = self._is_placed = False

    def start(self, job: bytes, folder: Path) -> Event:
        self._job, self._folder, self._n_moves = job, folder, 0
        return self._next(self._begin)

    def answer(self, go_on: bool) -> Event:
        return self._next(lambda: ray.get(self._node.answer.remote(go_on)))

    def _begin(self) -> Event:
        self._node = self._node or self._actor.remote()
        ray.get(self._node.clear.remote())
        self._is_placed = True
        files.update_record(self._folder)  # Marks the folder as ours, since a fetch brings the record last.
        for folder in self._folder.glob("**/"):
            remove_partial_files(folder)
        for name in _listing(self._folder):
            with open(self._folder / name, "rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    ray.get(self._node.append.remote(name, chunk))
        self._on_node = ray.get(self._node.listing.remote())
        return ray.get(self._node.start.remote(self._job))

    def _next(self, step: Callable[[], Event]) -> Event:
        try:
            event = step()
            if event.saved or event.is_last:
                self._fetch()
            return event
        except ray.exceptions.RayError as error:
            self._release()
            self._n_moves += 1
            if self._is_closed or self._n_moves > MAX_MOVES:
                return Event(1, is_last=True, error=f"Ray lost its worker {self._n_moves} times. Last: {error}")
            return self._next(self._begin)

    def _fetch(self) -> None:
        """Repeat here what the run has written and deleted on its node. Any other file is the user's."""
        listing = ray.get(self._node.listing.remote())
        if self._is_closed or not listing:  # `close` empties the node's folder, and the copy here must not follow
            return
        for name, stamp in listing.items():
            if stamp != self._on_node.get(name):
                with atomic_write(self._folder / name) as file:
                    for offset in range(0, stamp[0], CHUNK_BYTES):
                        file.write(ray.get(self._node.read.remote(name, offset)))
        for name in self._on_node.keys() - listing.keys():
            (self._folder / name).unlink(missing_ok=True)
        self._on_node = listing

    def _release(self) -> None:
        if self._node is not None:
            with suppress(ray.exceptions.RayError):
                if self._is_placed:
                    ray.get(self._node.close.remote(), timeout=10)
            ray.kill(self._node)
        if not self._is_closed:
            self._node, self._is_placed = None, False

    def close(self) -> None:
        self._is_closed = True
        self._release()
