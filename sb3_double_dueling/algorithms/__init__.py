"""The four ``DQN`` subclasses, and the table that names them. A class loads torch, so it loads on first use."""

from typing import Any

import sb3_double_dueling


def __getattr__(name: str) -> Any:
    if not name.endswith("DQN"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(sb3_double_dueling, name)
