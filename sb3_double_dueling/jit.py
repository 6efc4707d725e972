"""How this package compiles with Numba. Importing Numba is slow, so modules that use this load late."""

from collections.abc import Callable
from typing import Any

from numba import njit

# Sums may be reordered, so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

#: For functions that only compiled code calls. Leaving out their wrappers halves the compile time.
kernel: Callable[[Callable[..., Any]], Any] = njit(**_OPTIONS | _NO_WRAPPERS)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. The result is cached beside the source, or in the user's cache."""
    try:
        return njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # neither place is writable
        return njit(nogil=True, **_OPTIONS)(function)
