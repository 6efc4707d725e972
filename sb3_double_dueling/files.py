"""Stored files: whole or absent, and of a known format."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BufferedWriter]:
    """Open a binary file that replaces ``path`` only once it is complete and on disk."""
    final = Path(path).resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    partial = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            if final.exists():
                shutil.copymode(final, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: str | os.PathLike[str], pattern: str = "*") -> None:
    """Remove what a killed ``atomic_write`` left of the files that match a glob pattern."""
    for file in Path(folder).glob(f".{pattern}.*.partial"):
        file.unlink(missing_ok=True)


class NewerFormat(ValueError):
    """A file that a later release wrote."""

    def __init__(self, found: str, newest_known: int) -> None:
        super().__init__(
            f"The file has {found}, and this sb3-double-dueling reads up to {newest_known}. "
            "A newer release wrote it: upgrade the package."
        )
