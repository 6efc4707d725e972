"""Opening functions and classes that another version of Python pickled.

What a script defines is saved as bytecode, which would crash any other version. So its source is compiled again.
"""

import dis
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from types import CodeType
from typing import Any

from cloudpickle import cloudpickle

#: These have no source. A saved dataclass can be read without them.
_OF_DATACLASSES = re.compile("__(init|repr|eq|[lg][te]|hash|setattr|delattr|getstate|setstate|replace)__")


class MissingSource(ValueError):
    pass


def is_of_another_python(model: Any) -> bool:
    """:param model: a model's file"""
    with zipfile.ZipFile(model) as archive:
        system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    found = re.search(r"Python: (\d+\.\d+)", system)
    return found is not None and found[1] != "{}.{}".format(*sys.version_info)


class _SavedCode:
    """:param fields: the arguments of ``CodeType``"""

    def __init__(self, *fields: Any) -> None:
        constants, names, variables, _, self.name, *rest = fields[7:]
        self.qualified_name = rest.pop(0) if isinstance(rest[0], str) else None  # Python 3.10 did not record it
        self.line, self.arguments, self.closure = rest[0], variables[: fields[0]], fields[-2]
        self.words = _words(names, constants)

    def matches(self, code: CodeType) -> bool:
        return (
            (code.co_name, code.co_varnames[: code.co_argcount]) == (self.name, self.arguments)
            and (code.co_freevars, _words((), [code])) == (self.closure, self.words)
            and self.qualified_name in (None, code.co_qualname)
            and (self.name != "<lambda>" or code.co_firstlineno == self.line)
        )

    def find(self, path: Path) -> CodeType | None:
        with suppress(OSError, SyntaxError):
            found = [*filter(self.matches, _nested(compile(path.read_bytes(), path, "exec", dont_inherit=True)))]
            if len(found) > 1:
                found = [code for code in found if code.co_firstlineno == self.line]
            if len(found) == 1:
                return found[0]
        return None


def _words(names: tuple[str, ...], constants: Any) -> set[str]:
    """The names and numbers in some code. They show most edits, and every version of Python keeps the same ones."""
    words = {name for name in names if not name.startswith("__")}
    for constant in constants:
        match constant:
            case _SavedCode():
                words |= constant.words
            case CodeType():
                steps = dis.get_instructions(constant) if constant.co_name != "__annotate__" else ()
                loaded = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
                words |= _words(constant.co_names, loaded)
            case tuple() | frozenset():
                words |= _words((), constant)
            case slice():
                words |= _words((), (constant.start, constant.stop, constant.step))
            case _ if type(constant) in (int, float):
                words.add(repr(constant))
    return words


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@dataclass(eq=False)
class _Missing:
    """In place of a function whose source was not found."""

    code: _SavedCode
    script: str | None
    name: str = ""

    def __call__(self, *_: Any, **__: Any) -> str:
        if self.name == "__repr__":  # which SB3 calls when it saves
            return "<dataclass>"
        raise self.error()

    def error(self) -> MissingSource:
        reason = "it has no source file, as in a notebook or a named tuple."
        if self.script:
            reason = (
                f"{self.script} no longer has it as it was, on line {self.code.line}. "
                "Put that script, unchanged, into the current folder."
            )
        name = self.code.qualified_name or self.code.name
        return MissingSource(f"`{name}` was saved by another version of Python, and cannot be compiled again: {reason}")


def _make_function(code: _SavedCode, variables: dict[str, Any], *rest: Any) -> Any:
    script, module = variables.get("__file__"), variables.get("__name__", "")
    paths = [script, PureWindowsPath(script).name] if script else []  # a Windows path knows both kinds of slash
    if module != "__main__":  # a library's decorator, such as torch.no_grad, whose old environment may be gone
        paths.append(getattr(sys.modules.get(module), "__file__", None))
    for path in filter(None, paths):
        if compiled := code.find(Path(path)):
            return cloudpickle._make_function(compiled, variables, *rest)
    return _Missing(code, script)


def _function_setstate(function: Any, state: tuple[dict, dict]) -> None:
    if not isinstance(function, _Missing):
        cloudpickle._function_setstate(function, state)
        return
    function.name = state[1]["__name__"]
    if not _OF_DATACLASSES.fullmatch(function.name):
        raise function.error()


#: What an unpickler uses in place of cloudpickle's own functions.
RECOMPILING = {
    "_builtin_type": lambda name: _SavedCode if name == "CodeType" else cloudpickle._builtin_type(name),
    "_make_function": _make_function,
    "_function_setstate": _function_setstate,
}
