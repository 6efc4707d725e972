"""Opening functions and classes that another version of Python pickled.

What a script defines is saved as bytecode, which would crash any other version. So its source is compiled again.
"""

import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from types import CodeType
from typing import Any, NamedTuple

from cloudpickle import cloudpickle


def is_of_another_python(model: Any) -> bool:
    """:param model: a model's file, or its path"""
    with zipfile.ZipFile(model) as archive:
        system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    found = re.search(r"Python: (\d+\.\d+)", system)
    return found is not None and found[1] != "{}.{}".format(*sys.version_info)


class MissingSource(ValueError):
    pass


class _SavedCode(NamedTuple):
    name: str
    #: Python 3.10 did not record it.
    qualified_name: str | None
    line: int
    arguments: tuple[str, ...]
    closure: tuple[str, ...]

    @classmethod
    def of(cls, *fields: Any) -> "_SavedCode":
        """:param fields: the arguments of ``CodeType``"""
        variables, _, name, *rest = fields[9:]
        qualified_name = rest.pop(0) if isinstance(rest[0], str) else None
        return cls(name, qualified_name, rest[0], variables[: fields[0]], fields[-2])

    def matches(self, code: CodeType) -> bool:
        return (
            (code.co_name, code.co_varnames[: code.co_argcount]) == (self.name, self.arguments)
            and code.co_freevars == self.closure
            and self.qualified_name in (None, code.co_qualname)
            # Only its line tells one lambda from another.
            and (code.co_firstlineno == self.line or (self.qualified_name is not None and self.name != "<lambda>"))
        )

    def compiled(self, script: str | None) -> CodeType:
        """:param script: where it was defined, or None for a notebook or a prompt"""
        # A Windows path knows both kinds of slash.
        for path in filter(Path.is_file, [Path(script), Path(PureWindowsPath(script).name)] if script else []):
            module = compile(path.read_bytes(), path, "exec", dont_inherit=True)
            if len(found := [*filter(self.matches, _nested(module))]) == 1:
                return found[0]
        place = f"line {self.line} of {script}, or of a file of that name in the current folder" if script else "a file"
        raise MissingSource(
            f"`{self.qualified_name or self.name}` was saved by another version of Python, so it must be compiled "
            f"again. But its source is not in {place}."
        )


def _make_function(code: _SavedCode, variables: dict[str, Any], *rest: Any) -> Any:
    return cloudpickle._make_function(code.compiled(variables.get("__file__")), variables, *rest)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


#: What an unpickler uses in place of cloudpickle's own functions.
RECOMPILING = {
    "_builtin_type": lambda name: _SavedCode.of if name == "CodeType" else cloudpickle._builtin_type(name),
    "_make_function": _make_function,
}
