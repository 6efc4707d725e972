"""How this package compiles with Numba. Importing Numba is slow, so modules that use this load late."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

# Sums may be reordered, so that they vectorize; NaN and infinity keep their meaning.
# Nothing here allocates, so the code needs none of Numba's runtime.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

#: For functions that only compiled code calls. Leaving out their wrappers shortens the compilation.
kernel: Callable[[Callable[..., Any]], Any] = njit(**_OPTIONS | _NO_WRAPPERS)


class _Cache(FunctionCache):
    """Numba's cache, made to notice edits to the kernels that a function calls, and to load quickly."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        sources = [Path(__file__), *sorted(Path(function.__code__.co_filename).parent.glob("*.py"))]
        self._digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), self._digest

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own would first load the whole compiler, which takes as long as a short run.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. The result is cached beside the source, or in the user's cache."""
    compiled: Any = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # neither place is writable
        compiled._cache = _Cache(function)
    return compiled
