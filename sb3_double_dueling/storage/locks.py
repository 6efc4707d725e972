"""Keeping a folder for one run."""

import errno
import warnings
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def take_lock(path: Path, refusal: str) -> BaseFileLock:
    """Lock a file, or raise ``BlockingIOError(refusal)`` if another run has."""
    lock = FileLock(path, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(refusal) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
            raise
        warnings.warn(f"{path.parent} is on a share without locks, so start only one run in it.", stacklevel=1)
    return lock
