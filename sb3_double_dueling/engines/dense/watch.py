"""Noticing that something which a trace took for granted has changed.

A trace holds no Python: an ``if self.flag``, or a factor that a callback anneals, is frozen in it. So the code of the
network is read for the names that it uses, and whatever those names lead to is checked before each pass.
"""

import dis
import inspect
from argparse import Namespace
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_double_dueling.engines.base import Unsupported, require
from sb3_double_dueling.engines.torch_engine import hook_tables

#: What these do depends only on what they are given.
_LIBRARIES = {"torch", "stable_baselines3", "sb3_double_dueling", "gymnasium", "numpy"}
_LIBRARIES |= {"builtins", "abc", "collections", "functools", "itertools", "math", "_operator", "_functools", "typing"}
#: Objects of these work from their attributes when they are called or indexed, as a schedule or a ``UserDict`` does.
_WITH_SETTINGS = ("stable_baselines3.common.utils", "collections")
_READING = ("__call__", "__getitem__", "__iter__", "__len__")
_STATEFUL_LAYERS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.RNNBase
_IMPURE = {"breakpoint", "delattr", "eval", "exec", "getattr", "globals", "input", "open", "print", "setattr", "vars"}
_CHANGES_STATE = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME"}
_UNCALLED = {"init", "new", "post_init", "init_subclass", "repr", "str", "setattr", "delattr", "getstate", "setstate"}
_UNCALLED |= {"annotate_func", "replace"}
_CONSTANTS = (
    type(None),
    int,
    float,
    str,
    bytes,
    range,
    slice,
    type(...),
    Enum,
    np.generic,
    np.dtype,
    th.dtype,
    th.device,
)


class Watch:
    """Facts that are checked together. They are joined into one expression, which takes a third of a loop's time."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._facts: dict[str, None] = {}
        self._check: Callable[[], bool] | None = None

    def add(self, fact: str, *objects: Any) -> None:
        """:param fact: Python code that is true now, with ``{}`` for each object"""
        names = [f"_{id(each)}" for each in objects]
        self._objects.update(zip(names, objects, strict=True))
        self._facts[fact.format(*names)], self._check = None, None

    def entry(self, table: Any, key: Any) -> Any:
        self.add("{}[{}] is {}", table, key, value := table[key])
        return value

    def length(self, table: Any) -> None:
        self.add(f"len({{}}) == {len(table)}" if table else "not {}", table)

    def entries(self, table: dict | list) -> list[Any]:
        self.length(table)
        if isinstance(table, dict) and len(table) > 1:
            self.add("[*{}] == {}", table, [*table])
        return [self.entry(table, key) for key in (table if isinstance(table, dict) else range(len(table)))]

    def memory(self, tensor: th.Tensor) -> None:
        self.add("{}() == {}", tensor.data_ptr, tensor.data_ptr())

    def holds(self) -> bool:
        if self._check is None:
            self._check = eval(f"lambda: {' and '.join(self._facts)}", self._objects)
        try:
            return self._check()
        except (LookupError, AttributeError, ValueError):
            return False


@lru_cache(1024)
def _read(code: CodeType) -> tuple[set[str], set[str], bool]:
    """The names in a function and in those inside it, the global ones among them, and whether it changes state."""
    steps = list(dis.get_instructions(code))
    names, outer = set(code.co_names), {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    changes = any(
        step.opname in _CHANGES_STATE or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in steps
    )
    for inner in (_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names, outer, changes = names | inner[0], outer | inner[1], changes or inner[2]
    return names, outer, changes


def _is_library(module_name: Any) -> bool:
    return str(module_name).split(".")[0] in _LIBRARIES and not module_name.startswith("numpy.random")


class NetworkWatch(Watch):
    """:raises Unsupported: if the network's code changes state, or reads something that cannot be watched"""

    def __init__(self, network: nn.Module, follows_mode: bool) -> None:
        super().__init__()
        self.tensors: set[th.Tensor] = set()
        self._names, self._visited = {"forward", "outputs"}, {}  # type: ignore[var-annotated]
        #: Tables of attributes, and whether their entries need checking.
        self._namespaces: list[tuple[Any, bool]] = []
        require(not any(tables := hook_tables(network)), "a hook on a module")
        for table in tables:
            self.length(table)
        self._visit(network)
        followed: set[tuple[int, str]] = set()
        while todo := [
            (table, name, is_checked)
            for table, is_checked in self._namespaces
            for name in self._names.intersection(table)
            if (id(table), name) not in followed and (follows_mode or name != "training")
        ]:
            for table, name, is_checked in todo:
                followed.add((id(table), name))
                self._visit(self.entry(table, name) if is_checked else table[name])

    def _visit(self, thing: Any) -> None:
        if isinstance(thing, _CONSTANTS) or id(thing) in self._visited:
            return
        self._visited[id(thing)] = thing
        parts = [*self._parts(thing)]
        if isinstance(thing, dict | list | tuple | set) and hasattr(thing, "__dict__"):
            parts += self._attributes(thing)
        for part in parts:
            self._visit(part)

    def _parts(self, thing: Any) -> Any:
        """Watch one object, and return what it leads to whatever names are used."""
        match thing:
            case th.Tensor():
                return self._tensor(thing)
            case np.ndarray() if thing.dtype != object:
                self.add("{0}.tobytes() == {1} and {0}.shape == {2}", thing, thing.tobytes(), thing.shape)
            case set():
                self.add("{} == {}", thing, thing.copy())
            case list() | dict():
                return self.entries(thing)
            case tuple() | frozenset():
                return thing
            case _ if type(thing) in (SimpleNamespace, Namespace):
                self.entries(vars(thing))  # `==` reads them all, but only those that are named need to be followed
                self._namespaces.append((vars(thing), False))
            case FunctionType():
                return self._function(thing)
            case MethodType():
                return thing.__func__, thing.__self__
            case partial():
                return thing.func, thing.args, thing.keywords
            case property():
                return [thing.fget]
            case staticmethod() | classmethod():
                return [thing.__func__]
            case ModuleType():
                if thing.__name__.startswith("numpy") or not _is_library(thing.__name__):
                    self._namespaces.append((vars(thing), not _is_library(thing.__name__)))
            case type():
                return self._class(thing)
            case _:
                return self._object(thing)
        return ()

    def _tensor(self, tensor: th.Tensor) -> tuple:
        require(tensor.device.type == "cpu", f"the device {tensor.device}")
        is_plain = type(tensor) in (th.Tensor, nn.Parameter) and tensor.layout == th.strided and tensor.is_contiguous()
        require(
            is_plain and (tensor.dtype == th.float32 or not tensor.is_floating_point()),
            "weights that are not plain float32",
        )
        self.tensors.add(tensor)
        self.memory(tensor)
        self.add("{}() and {}.shape == {}", tensor.is_contiguous, tensor, tensor.shape)
        # Floats are read where they lie. Anything else is copied.
        return () if tensor.is_floating_point() else (tensor.numpy(),)

    def _function(self, function: FunctionType) -> list[Any]:
        names, outer, changes_state = _read(function.__code__)
        self._names |= names
        if _is_library(function.__globals__.get("__name__")):  # it may be a decorator around the user's
            return [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        require(not changes_state, f"an import, or an assignment that outlasts the call, in {function.__qualname__}")
        require(outer.isdisjoint(_IMPURE), f"{min(outer & _IMPURE, default='')}() in {function.__qualname__}")
        parts = [function.__defaults__, function.__kwdefaults__]
        self._namespaces.append((vars(function), True))
        self.add("{}.__code__ is {}", function, function.__code__)  # a notebook's autoreload replaces it
        for cell in function.__closure__ or ():
            self.add("{}.cell_contents is {}", cell, cell.cell_contents)
            parts.append(cell.cell_contents)
        return parts + [self.entry(function.__globals__, name) for name in outer.intersection(function.__globals__)]

    def _class(self, cls: type) -> Any:
        if cls not in (object, nn.Module) and cls.__module__ != "builtins":
            self._namespaces.append((table := vars(cls), is_users := not _is_library(cls.__module__)))
            if is_users:
                self.length(table)
                special = {name for name, value in table.items() if name[:2] == "__" and callable(value)}
                return [*cls.__bases__, *(table[name] for name in special if name[2:-2] not in _UNCALLED)]
            if cls.__module__ in _WITH_SETTINGS:
                return [*cls.__bases__, *map(table.get, _READING)]
        return cls.__bases__

    def _object(self, thing: Any) -> list[Any]:
        owner = getattr(thing, "__self__", None)
        if callable(thing) and not isinstance(thing, nn.Module) and isinstance(owner, ModuleType | type | None):
            module = getattr(thing, "__module__", None) or getattr(thing, "__objclass__", type(thing)).__module__
            if _is_library(module) and type(thing).__module__ not in _WITH_SETTINGS:
                return []
        if not isinstance(getattr(thing, "__dict__", None), dict) or inspect.isroutine(thing):
            raise Unsupported(f"the use of {getattr(thing, '__qualname__', type(thing).__qualname__)}")
        return self._attributes(thing)

    def _attributes(self, thing: Any) -> list[Any]:
        self.add("type({}) is {}", thing, type(thing))
        self.length(vars(thing))  # it grows when a method is replaced
        self._namespaces.append((vars(thing), True))
        if not isinstance(thing, nn.Module):
            return [type(thing)]
        require(not isinstance(thing, _STATEFUL_LAYERS), f"the layer {type(thing).__name__}")
        require(not hasattr(thing, "_orig_mod") and thing._compiled_call_impl is None, "a module under torch.compile")
        return [type(thing), thing._modules, thing._parameters, thing._buffers]
