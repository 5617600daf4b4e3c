"""The Python state that a module can reach: what it is now, and how to put it back."""

import inspect
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

Setter = Callable[[Any], None]

# What a module holds in these is named as its attribute.
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_MOST_DEPTH = 8
_MOST_ARRAY_BYTES = 2**20
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class Place:
    value: Any
    content: Any
    """What stays equal for as long as the value does. A container's items have their own places."""
    put: Setter | None


class Snapshot:
    """Records a module's attributes, and the class, closure and global variables it can name."""

    def __init__(self, module: Any) -> None:
        self.places: dict[str, Place] = {}
        self.has_opaque = False
        """Whether there is an object, such as an iterator, whose changes cannot be seen."""
        self.generators = random.getstate(), pickle.dumps(np.random.get_state())
        self._undo: list[Callable[[], None]] = []
        self._seen: set[int] = set()
        self._look_into("", module, 0)
        for kind in dict.fromkeys(x for part in module.modules() for x in type(part).__mro__):
            if kind is not object and not kind.__module__.startswith("torch."):
                self._add_class(kind)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def changed_since(self, earlier: "Snapshot") -> list[str]:
        """The outermost places that differ. Tensors are compared by shape and type."""
        absent = Place(None, object(), None)
        changed = [
            name
            for name in earlier.places | self.places
            if earlier.places.get(name, absent).content != self.places.get(name, absent).content
        ]
        return _outermost(changed)

    def replaced_since(self, earlier: "Snapshot") -> list[str]:
        """The places in which one tensor has taken over from another."""
        return [
            name
            for name, x in self.places.items()
            if isinstance(x.value, torch.Tensor)
            and earlier.places.get(name, x).value is not x.value
        ]

    def _add(self, name: str, value: Any, put: Setter | None, depth: int) -> None:
        self.places[name] = Place(value, _content(value), put)
        self.has_opaque |= isinstance(value, _OPAQUE)
        if depth < _MOST_DEPTH and not isinstance(value, str | int | float | torch.Tensor | None):
            self._look_into(name, value, 0 if isinstance(value, torch.nn.Module) else depth + 1)

    def _look_into(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, dict | list | set | deque):
            self._keep(value)
        elif not isinstance(value, tuple):
            self._seen.add(id(value))
        if isinstance(value, dict | list | deque | tuple):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                put = None if isinstance(value, tuple) else partial(operator.setitem, value, key)
                self._add(f"{name}[{key!r}]", item, put, depth)
        elif _is_small_array(value) and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif _has_own_state(value):
            own = vars(value)
            for table in (own, *(own[x] for x in _REGISTRIES if x in own)):
                self._keep(table)
                for key, item in list(table.items()):
                    if key not in _REGISTRIES and not key.startswith("_flat_weight"):
                        put = partial(operator.setitem, table, key)
                        self._add(f"{name}.{key}".lstrip("."), item, put, depth)

    def _keep(self, container: Any) -> None:
        self._seen.add(id(container))
        self._undo.append(partial(_refill, container, _items(container)))

    def _add_class(self, kind: type) -> None:
        for key, value in list(vars(kind).items()):
            function = inspect.unwrap(value) if inspect.isroutine(value) else None
            if inspect.isfunction(function):
                self._add_variables(function)
            elif not key.startswith(("__", "_abc_")):
                self._add_variable(f"{kind.__name__}.{key}", value, partial(setattr, kind, key))

    def _add_variables(self, function: Any) -> None:
        code, file = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:
                continue
            put = partial(setattr, cell, "cell_contents")
            self._add_variable(f"{function.__name__}.{name}", value, put)
        for name in file.keys() & code.co_names:
            put = partial(operator.setitem, file, name)
            self._add_variable(f"{file.get('__name__')}.{name}", file[name], put)

    def _add_variable(self, name: str, value: Any, put: Setter) -> None:
        """Only plain data: any other object out there may belong to the rest of the program."""
        plain = (int, float, str, list, dict, set, deque, tuple, np.ndarray, torch.Tensor)
        if name not in self.places and (value is None or isinstance(value, plain)):
            self._undo.append(partial(put, value))
            self._add(name, value, put, _MOST_DEPTH - 2)


@contextmanager
def restoring(module: Any) -> Iterator[Snapshot]:
    before = Snapshot(module)
    try:
        yield before
    finally:
        before.restore()


def _outermost(names: list[str]) -> list[str]:
    found: list[str] = []
    for name in sorted(names):
        if not any(name.startswith((f"{x}[", f"{x}.")) for x in found):
            found.append(name)
    return found


def _is_small_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes <= _MOST_ARRAY_BYTES


def _has_own_state(value: Any) -> bool:
    """Not loggers, queues and the standard library's other objects, which threads share."""
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names


def _content(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return "tensor", None if value.is_nested else str(value.shape), value.dtype
    if isinstance(value, dict | set):
        return type(value), frozenset(map(repr, value))
    if isinstance(value, list | tuple | deque):
        return type(value), len(value)
    if isinstance(
        value, str | bytes | int | float | np.generic | torch.dtype | torch.device | None
    ):
        return repr(value)
    if _is_small_array(value):
        return value.shape, value.tobytes()
    return type(value) if _has_own_state(value) else getattr(value, "__code__", type(value))


def _items(container: Any) -> list[Any]:
    """In a row, for a dict its keys and values in turn."""
    if isinstance(container, dict):
        return [x for pair in container.items() for x in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
