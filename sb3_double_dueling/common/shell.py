"""Commands that are printed for the user to paste."""

import shlex
import subprocess
import sys
from collections.abc import Iterable


def join(words: Iterable[str]) -> str:
    """One command line, quoted for this platform: Windows does not take single quotes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
