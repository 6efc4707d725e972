"""The user's own code behind an env or an agent, as text that comments and layout do not change.

It is read as a worker gets it: from the file for a module, and from memory for a script, a notebook or a lambda.
"""

import ast
import dataclasses
import dis
import hashlib
import io
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

_NOT_PLAYED = ("render", "close", "metadata")


class UserCode:
    """The user's classes and functions anywhere inside ``value``, and the definitions that they name."""

    def __init__(self, value: Any) -> None:
        found: list[Any] = []

        class Finder(cloudpickle.Pickler):
            def persistent_id(self, item: Any) -> str | None:
                if not isinstance(item, type | FunctionType):
                    return None
                found.append(item)
                return "code"

        Finder(io.BytesIO()).dump(value)
        self._seen: set[Any] = set()
        self._containers: dict[int, Any] = {}
        self._named: list[tuple[str, Any]] = []
        self._assigned: set[str] = set()
        self.texts = list(self._read(found))
        #: The data that code in memory names. Some may be counters, which change as it runs.
        self.variables: dict[str, list[str]] = {}
        for name, data in self._named:  # Reading one can find more.
            if texts := list(self._read(data)):
                self.variables.setdefault(name, []).extend(texts)

    def with_constants(self) -> list[str]:
        """The code, and those variables that running it is unlikely to change."""
        containers = {name for name, data in self._named if not (name.isupper() or np.isscalar(data))}
        changing = containers | self._assigned
        return self.texts + [text for name, texts in self.variables.items() if name not in changing for text in texts]

    def _read(self, item: Any) -> Iterator[str]:
        if isinstance(item, list | dict | SimpleNamespace) or dataclasses.is_dataclass(type(item)):
            if id(item) in self._containers:  # Data can refer back to itself.
                return
            self._containers[id(item)] = item
        if isinstance(item, int | float | str | bytes | np.generic | PurePath | range | None):
            yield repr(item)
        elif isinstance(item, tuple | list | dict):
            for member in item.items() if isinstance(item, dict) else item:
                yield from self._read(member)
        elif isinstance(item, set | frozenset):
            yield from sorted(" ".join(self._read(member)) for member in item)
        elif isinstance(item, CodeType):
            yield from self._read((item.co_code, item.co_names, item.co_consts))
        elif isinstance(item, type | FunctionType):
            yield from self._read_callable(item)
        elif isinstance(item, pd.DataFrame | pd.Series):
            yield from self._read([column.to_numpy() for _, column in pd.DataFrame(item).items()])
        elif isinstance(item, np.ndarray):
            yield from self._read(item.tolist() if item.dtype == object else hashlib.sha256(item.tobytes()).digest())
        elif id(item) in self._containers:
            yield from self._read(getattr(item, "__dict__", None))

    def _read_callable(self, item: type | FunctionType) -> Iterator[str]:
        if item in self._seen:
            return
        self._seen.add(item)
        module = sys.modules.get(item.__module__)
        if not (module is None or item.__module__ == "__main__" or ("<" in item.__qualname__ and is_users(module))):
            yield from self._read_definition(module, item.__qualname__.partition(".")[0])
            return
        if isinstance(item, type):
            yield from self._read(item.__bases__)
            named = {name: getattr(each, "fget", getattr(each, "__func__", each)) for name, each in vars(item).items()}
        else:
            yield from self._read((item.__code__, item.__defaults__, item.__kwdefaults__))
            uses = list(_instructions(item.__code__))
            self._assigned |= {use.argval for use in uses if use.opname in ("STORE_GLOBAL", "STORE_ATTR")}
            named = {use.argval: item.__globals__.get(use.argval, ()) for use in uses if use.opname == "LOAD_GLOBAL"}
            cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
            named |= {name: cell.cell_contents for name, cell in cells}
        for name, value in named.items():
            if callable(value) and name not in _NOT_PLAYED:
                yield from self._read(value)
            elif name not in _NOT_PLAYED and not name.startswith("__"):
                self._named.append((name, value))

    def _read_definition(self, module: ModuleType, name: str) -> Iterator[str]:
        if (module, name) in self._seen or name not in vars(module) or not is_users(module):
            return
        self._seen.add((module, name))
        if isinstance(imported := vars(module)[name], type | FunctionType):
            yield from self._read(imported)
        for statement in ast.parse(Path(module.__file__ or "").read_bytes()).body:
            if _defines(statement, name):
                yield ast.unparse(_Played().visit(statement))
                for node in ast.walk(statement):
                    match node:
                        case ast.Name(used):
                            yield from self._read_definition(module, used)
                        case ast.Attribute(ast.Name(base), used) if isinstance(vars(module).get(base), ModuleType):
                            yield from self._read_definition(vars(module)[base], used)


def is_users(module: ModuleType) -> bool:
    """An installed library is not: an upgrade edits much that changes no task."""
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )
    return path.suffix == ".py" and path.is_file() and not is_installed and "sb3_double_dueling" not in module.__name__


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        yield from _instructions(constant) if isinstance(constant, CodeType) else ()


def _defines(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.ClassDef(defined) | ast.FunctionDef(defined):
            return defined == name
        case ast.Assign([target, *_]) | ast.AnnAssign(target):
            return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(target))
    return False


class _Played(ast.NodeTransformer):
    """Leaves out docstrings, and the methods that no episode calls."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST | None:
        return None if node.name in _NOT_PLAYED and node.col_offset else self.generic_visit(node)
