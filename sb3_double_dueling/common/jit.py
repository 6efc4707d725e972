"""How this package compiles with Numba. Importing Numba is slow, so modules that use this load late."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from sb3_double_dueling.common.interrupts import uninterrupted

with uninterrupted():
    from numba import __version__, config, njit, types
    from numba.core.caching import FunctionCache, IndexDataCacheFile

IS_DISABLED: bool = config.DISABLE_JIT  # type: ignore[attr-defined]

# Sums may be reordered, so that they vectorize; NaN and infinity keep their meaning.
# Nothing here allocates, so the code needs none of Numba's runtime.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

#: For functions that only compiled code calls. Leaving out their wrappers shortens the compilation.
kernel: Callable[[Callable[..., Any]], Any] = uninterrupted()(njit(**_OPTIONS | _NO_WRAPPERS))
_loaded: list[Any] = []


def _digest(folder: Path) -> str:
    """Of the modules in a folder, and of the kernels that any of them may call."""
    shared = Path(__file__).parents[1] / "engines/dense/kernels"
    sources = [Path(__file__), *sorted({*folder.glob("*.py"), *shared.glob("*.py")})]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + __version__.encode()).hexdigest()[:16]


class _Cache(FunctionCache):
    """Numba's cache, made to notice edits to the kernels that a function calls, and to load quickly."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        digest = _digest(Path(function.__code__.co_filename).parent)
        # In the files' names, since Numba writes an index before the code: after a failed write it would load old code.
        assert isinstance(self._cache_file, IndexDataCacheFile)
        self._cache_file = IndexDataCacheFile(self.cache_path, f"{self._impl.filename_base}-{digest}", digest)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return sig, codegen.magic_tuple()  # Numba's own changes in every process if a closure holds a kernel

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own would first load the whole compiler, which takes as long as a short run.
        try:
            return self._load_overload(sig, target_context)
        except (OSError, EOFError, UnpicklingError):  # such as a file emptied by a power cut
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):  # a full disk only costs the next process its compilation
            super().save_overload(sig, data)


def entry_point(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls. The result is cached beside the source, or in the user's cache."""
    with uninterrupted():
        compiled: Any = njit(nogil=True, **_OPTIONS | options)(function)
    if not IS_DISABLED:
        compiled._compile_for_args = uninterrupted()(compiled._compile_for_args)
        with suppress(RuntimeError):  # neither place is writable
            compiled._cache = _Cache(function)
    return compiled


@cache
def address_of(function: Any) -> int:
    """A kernel whose arguments are all int64, as a C function. Only those that are asked for are compiled."""
    compiled, signature = entry_point(function.py_func, no_cpython_wrapper=True), (types.int64,)
    signature *= function.py_func.__code__.co_argcount
    with uninterrupted():
        compiled.compile(signature)
    result = compiled.overloads[signature]
    _loaded.append(result)
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
