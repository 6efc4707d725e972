"""Comparing the variants over several seeds: :func:`compare` trains and :func:`report` reads the results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_double_dueling.study.comparison import compare
    from sb3_double_dueling.study.reporting.output import Report, report

__all__ = ["Report", "compare", "report"]


def __getattr__(name: str) -> Any:
    # Workers need no plotting, and a report needs no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'comparison' if name == 'compare' else 'reporting.output'}"), name)
