"""Stored files: whole or absent, and of a known format."""

import errno
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path


def require_writable(path: Path) -> None:
    """Refuse a read-only file, which a rename would replace all the same."""
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BufferedWriter]:
    """Open a binary file that replaces ``path`` only once it is complete and on disk.

    A device or a pipe is written through.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:
            yield file
        return
    final = Path(path).resolve()
    require_writable(final)
    final.parent.mkdir(parents=True, exist_ok=True)
    partial = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # There is no old file, or this is a share that keeps no modes.
                shutil.copymode(final, partial)
            yield file
            file.flush()
            _sync(file)
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def _sync(file: BufferedWriter) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shares have no such call.
            raise


def remove_partial_files(folder: str | os.PathLike[str], pattern: str = "*") -> None:
    """Remove what a killed ``atomic_write`` left of the files that match a glob pattern."""
    for file in Path(folder).glob(f".{pattern}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):  # On Windows, another program may have it open.
            file.unlink()


@contextmanager
def warn_if_unwritten(name: object) -> Iterator[None]:
    """Turn a full disk, or another failure to write a log, into a warning: ending the run would lose more."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"Could not write {name}: {error.strerror or error}. Training goes on.", stacklevel=1)


class NewerFormat(ValueError):
    """A file that a later release wrote."""

    def __init__(self, found: str, newest_known: int) -> None:
        super().__init__(
            f"The file has {found}, and this sb3-double-dueling reads up to {newest_known}. "
            "A newer release wrote it: upgrade the package."
        )
