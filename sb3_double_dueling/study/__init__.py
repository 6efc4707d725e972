"""Comparing agents over several seeds: :func:`compare` trains and :func:`report` reads the results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_double_dueling.study.comparison import compare
    from sb3_double_dueling.study.reporting.output import Report, report
    from sb3_double_dueling.study.running.agents import Agent

__all__ = ["Agent", "Report", "compare", "report"]
# Workers need no plotting, and a report needs no torch.
_MODULES = {
    "Agent": "running.agents",
    "Report": "reporting.output",
    "compare": "comparison",
    "report": "reporting.output",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
