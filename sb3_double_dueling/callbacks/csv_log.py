"""The rows that a callback keeps for its own run, and their copy in the user's CSV file."""

import errno
import io
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO, Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_double_dueling.storage.files import atomic_write, require_writable, warn_if_unwritten

_CHUNK_BYTES = 16_384


class CsvLog:
    """Rows whose first column is the env step.

    Another run may write to the same path, so the rows are kept apart from it: the latest in memory, and the others
    in a temporary file. The model carries a summary of them, by which a continued run knows its own file.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        self._header = ",".join(columns).encode() + b"\n"
        self._path: Path | None = None
        self._clear()

    def _clear(self) -> None:
        self._summary: dict[str, Any] = {"count": 0, "first": "", "last": ""}
        self._spool: IO[bytes] | None = None
        self._recent = bytearray()
        self._n_spooled = self._n_copied = 0  # in bytes
        self._stamp: tuple[int, int] | None = None

    def start(self, path: str | os.PathLike[str] | None, model: BaseAlgorithm) -> None:
        """Keep the rows of this model's run up to its step, and drop the others."""
        self._path = None if path is None else Path(path).absolute()
        self._check_path()
        by_name, name = vars(model).setdefault("csv_summaries", {}), self._path.name if self._path else ""
        summaries = by_name.get(name)  # A list, since files in two folders can have one name.
        old = self._continue(summaries, model.num_timesteps)
        others = [each for each in summaries or [] if each is not old and (model.num_timesteps or not each["count"])]
        by_name[name] = [*others, self._summary]
        try:
            self._copy()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.flush()

    def _continue(self, summaries: list[dict[str, Any]] | None, step: int) -> dict[str, Any] | None:
        """Take the run's rows from this log or else from the file, and return the summary that they match."""
        if step and self._summary["count"]:
            for summary in summaries or []:
                if summary is self._summary and _step(summary["last"]) <= step:
                    return summary
            own = io.BytesIO(b"".join(self.chunks()))
            if found := _find(summaries or [], own, 0, step):
                self._keep(own, step)
                return found
        if not (step and self._path and self._path.exists()):
            self._clear()
            return None
        with self._path.open("rb") as file:
            found = _find(summaries or [], file, len(self._header), step)
            if summaries and not found:
                raise FileExistsError(f"{self._path} holds another run's rows. Choose another csv_path.")
            self._keep(file, step)
        return found

    def _check_path(self) -> None:
        if self._path is None or not self._path.exists():
            return
        if not self._path.is_file():
            raise ValueError(f"csv_path must name a regular file, and {self._path} is a folder, a device or a pipe.")
        require_writable(self._path)
        with self._path.open("rb") as file:
            if not self._header.startswith(file.read(len(self._header))):
                raise FileExistsError(f"{self._path} was not written by this callback. Choose another csv_path.")

    def _keep(self, lines: Iterable[bytes], step: int) -> None:
        self._clear()
        for row in takewhile(lambda row: _step(row) <= step, _whole_rows(lines)):
            self.append(row)

    def append(self, row: str) -> None:
        """:param row: A line, with its end"""
        summary = self._summary
        summary.update(count=summary["count"] + 1, first=summary["first"] or row, last=row)
        self._recent += row.encode()
        if len(self._recent) > _CHUNK_BYTES:
            with suppress(OSError):  # On a full disk, the rows stay in memory.
                self._spool_recent()

    def _spool_recent(self) -> None:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        self._spool.seek(self._n_spooled)
        n_written = self._spool.write(self._recent)
        self._n_spooled += n_written
        del self._recent[:n_written]

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """The rows' bytes, from an offset on."""
        if self._spool is not None:
            for offset in range(start, self._n_spooled, _CHUNK_BYTES):
                self._spool.seek(offset)
                yield self._spool.read(min(_CHUNK_BYTES, self._n_spooled - offset))
        yield bytes(self._recent[max(start - self._n_spooled, 0) :])

    def rows(self) -> list[str]:
        return b"".join(self.chunks()).decode().split()

    def flush(self) -> None:
        """Bring the file up to date, if there are new rows. A failure is a warning, and the next call tries again."""
        if self._n_copied < self._n_spooled + len(self._recent) or self._stamp is None:
            with warn_if_unwritten(self._path):
                self._copy()

    def _copy(self) -> None:
        if self._path is None:
            return
        if self._path.exists() and _stamp(self._path) == self._stamp:
            with self._path.open("ab") as file:
                file.writelines(self.chunks(self._n_copied))
        else:  # It is not as this log left it, so appending could mix two runs or follow half a row.
            with atomic_write(self._path) as file:
                file.write(self._header)
                file.writelines(self.chunks())
        self._n_copied, self._stamp = self._n_spooled + len(self._recent), _stamp(self._path)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has all the rows, and leaves the file alone until it is given to ``learn``."""
        return vars(self) | {"_recent": bytearray().join(self.chunks()), "_spool": None, "_n_spooled": 0, "_path": None}


def _whole_rows(lines: Iterable[bytes]) -> Iterator[str]:
    return (line.decode() for line in lines if line.endswith(b"\n"))  # A kill can leave half a row.


def _find(summaries: list[dict[str, Any]], file: IO[bytes], start: int, step: int) -> dict[str, Any] | None:
    """The summary that a file's rows agree with. The file is left at its first row."""
    for summary in summaries:
        file.seek(start)
        rows = _whole_rows(file)
        first = next(rows, None)
        if first is None or not summary["count"]:
            agrees = first is None or _step(first) >= step
        else:  # After a kill, the file may lack the latest rows.
            last = next(islice(chain([first], rows), summary["count"] - 1, None), summary["last"])
            agrees = (first, last) == (summary["first"], summary["last"])
        if agrees:
            file.seek(start)
            return summary
    file.seek(start)
    return None


def _step(row: str) -> int:
    return int(row.partition(",")[0])


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_size


def state_without_run(callback: BaseCallback) -> dict[str, Any]:
    """A callback's attributes for pickling, less those that ``learn`` lends it."""
    own = {name: value for name, value in vars(callback).items() if not hasattr(type(callback), name)}
    own.pop("model", None)
    return own | {"locals": {}, "globals": {}, "parent": None}
