"""The user's own code behind an env, as text that comments and layout do not change.

It is read as a worker gets it: from the file for a module, and from memory for a script, a notebook or a lambda.
"""

import ast
import io
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_NOT_PLAYED = ("render", "close")


def code_behind(value: Any) -> list[str]:
    """The user's classes and functions anywhere inside ``value``, and the definitions that they name."""
    found: list[Any] = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            if not isinstance(item, type | FunctionType):
                return None
            found.append(item)
            return "code"

    Finder(io.BytesIO()).dump(value)
    seen: set[Any] = set()
    return [text for item in found for text in _read(item, seen)]


def is_users(module: ModuleType) -> bool:
    """An installed library is not: an upgrade edits much that changes no task."""
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )
    return path.suffix == ".py" and path.is_file() and not is_installed and "sb3_double_dueling" not in module.__name__


def _read(item: Any, seen: set[Any]) -> Iterator[str]:
    if isinstance(item, int | float | str | bytes | None):
        yield repr(item)
    elif isinstance(item, tuple | list | dict):
        for member in item.items() if isinstance(item, dict) else item:
            yield from _read(member, seen)
    elif isinstance(item, CodeType):
        yield from _read((item.co_code, item.co_names, item.co_consts), seen)
    elif isinstance(item, type | FunctionType) and item not in seen:
        seen.add(item)
        module = sys.modules.get(item.__module__)
        if module is None or item.__module__ == "__main__" or ("<" in item.__qualname__ and is_users(module)):
            yield from _read(_parts(item), seen)
        else:
            yield from _read_definition(module, item.__qualname__.partition(".")[0], seen)


def _parts(item: type | FunctionType) -> list[Any]:
    if isinstance(item, type):
        parts: list[Any] = [item.__bases__]
        named = {name: getattr(value, "fget", getattr(value, "__func__", value)) for name, value in vars(item).items()}
    else:
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        parts = [item.__code__, item.__defaults__, item.__kwdefaults__, cells]
        named = {name: item.__globals__.get(name) for name in item.__code__.co_names}
    # A variable in small letters may be a counter, which changes as the env is played.
    return parts + [
        value for name, value in named.items() if name not in _NOT_PLAYED and (callable(value) or name.isupper())
    ]


def _read_definition(module: ModuleType, name: str, seen: set[Any]) -> Iterator[str]:
    if (module, name) in seen or name not in vars(module) or not is_users(module):
        return
    seen.add((module, name))
    if isinstance(imported := vars(module)[name], type | FunctionType):
        yield from _read(imported, seen)
    for statement in ast.parse(Path(module.__file__ or "").read_bytes()).body:
        if _defines(statement, name):
            yield ast.unparse(_Played().visit(statement))
            for node in ast.walk(statement):
                match node:
                    case ast.Name(used):
                        yield from _read_definition(module, used, seen)
                    case ast.Attribute(ast.Name(owner), used) if isinstance(vars(module).get(owner), ModuleType):
                        yield from _read_definition(vars(module)[owner], used, seen)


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
