"""Takes nested values apart and rebuilds them, without running any of their classes' own code.

`copy.deepcopy`, `items()` and `__getitem__` may all do anything in a user's class, so this reads
and writes only the built-in container inside an object, and the object's attributes.
"""

import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

CONSTANTS = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
    | {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_CONTAINERS = (OrderedDict, defaultdict, dict, list, tuple, deque, set, SimpleNamespace)
_MOST_PARTS = 2000
"""An object with more parts is no batch, cache or configuration, but a trainer or a data set."""


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor among a call's inputs, so that a tape does not keep it alive."""

    number: int


class Parts(NamedTuple):
    """What a value consists of."""

    items: list[tuple[Any, Any]]
    """A mapping's keys and values, or a sequence's positions and values."""
    fields: dict[str, Any]


def _container_of(kind: type) -> Any:
    """Returns the built-in class that holds the data of this class, or None if it is native."""
    if kind in CONSTANTS or issubclass(kind, Tensor | Slot | enum.Enum) or hasattr(kind, "__del__"):
        return None  # The end of a copy must not close what belongs to its original.
    base: Any = next((each for each in _CONTAINERS if issubclass(kind, each)), object)
    try:
        base.__new__(kind)
    except TypeError:  # The tuples that torch.max and its like return are native.
        return tuple if base is tuple else None
    return None if kind is object else base


container_of: Callable[[type], Any] = cache(_container_of)


def parts_of(value: Any) -> Parts:
    """The value's class must have a `container_of`."""
    base, items = container_of(type(value)), []
    if issubclass(base, dict):
        items = list(base.items(value))
    elif base not in (object, SimpleNamespace):
        items = list(enumerate(base.__iter__(value)))
    state: Any = None if type(value) in _CONTAINERS[:-1] else object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return Parts(items, {**(attributes or {}), **(slots or {})})


def built(kind: type, parts: Parts, empty: Any = None) -> Any:
    """Returns a value of this class with these parts. `empty` comes from `empty_like`."""
    base, values = container_of(kind), [value for _, value in parts.items]
    new: Any
    if base is tuple:
        try:
            new = tuple.__new__(kind, values)
        except TypeError:
            new = kind(values)
    else:
        new = base.__new__(kind) if empty is None else empty
    if issubclass(base, dict):
        for key, value in parts.items:
            base.__setitem__(new, key, value)
    elif base in (list, deque, set):
        (set.update if base is set else base.extend)(new, values)
    for name, value in parts.fields.items():
        if isinstance(getattr(kind, name, None), MemberDescriptorType):  # It is a slot.
            object.__setattr__(new, name, value)
        else:
            object.__getattribute__(new, "__dict__")[name] = value
    return new


def empty_like(value: Any) -> Any:
    base = container_of(type(value))
    new = base.__new__(type(value))
    if base is deque:
        deque.__init__(new, (), value.maxlen)
    elif base is defaultdict:
        defaultdict.__init__(new, value.default_factory)
    return new


def tensors_by_path(value: Any, enters_objects: bool = True) -> dict[str, Tensor]:
    """Returns the tensors in a nested value, each by a path such as "/0/logits"."""
    if type(value) is Tensor:
        return {"": value}
    seen: set[int] = set()

    def walk(part: Any, path: str) -> Iterator[tuple[str, Tensor]]:
        kind = type(part)
        if issubclass(kind, Tensor):
            yield path, part
        elif id(part) not in seen and len(seen) < _MOST_PARTS and _is_data(kind, enters_objects):
            seen.add(id(part))
            items, fields = parts_of(part)
            for key, each in (*items, *fields.items()):
                yield from walk(each, f"{path}/{key if type(key) in CONSTANTS else '?'}")

    return dict(walk(value, ""))


def _is_data(kind: type, enters_objects: bool) -> bool:
    base = container_of(kind)
    return base is not None and (base is not object or (enters_objects and not _is_module(kind)))


def _is_module(kind: type) -> bool:
    return issubclass(kind, nn.Module)


class _TooLarge(Exception):
    pass


class Copier:
    """Copies nested values, and replaces each tensor or slot by what `change` makes of it.

        Copier(Tensor.clone).copy({"image": image, "cache": cache})

    A value that occurs twice is copied once. Modules and native objects go to `other`, which
    leaves them as they are.
    """

    def __init__(self, change: Callable[[Any], Any], enters_objects: bool = True) -> None:
        self._change, self._enters_objects = change, enters_objects
        self._copies: dict[int, tuple[Any, Any]] = {}
        """By the id of each original, that original and its copy."""
        self._parts_left: int | None = None

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in CONSTANTS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if issubclass(kind, Tensor | Slot):
            return self.remember(value, self._change(value))
        if not self.enters(kind):
            return self.remember(value, self.other(value))
        if self._parts_left is None and container_of(kind) is object and not _is_module(kind):
            return self._within_limit(value)
        return self._rebuilt(value)

    def enters(self, kind: type) -> bool:
        return _is_data(kind, self._enters_objects)

    def other(self, value: Any) -> Any:
        return value

    def remember(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy
        return copy

    def original_of(self, value: Any) -> Any:
        """Returns what the value is a copy of, or the value itself if this did not make it."""
        return next((old for old, new in self._copies.values() if new is value), value)

    def _within_limit(self, value: Any) -> Any:
        self._parts_left, known = _MOST_PARTS, len(self._copies)
        try:
            with suppress(_TooLarge, RecursionError):
                return self._rebuilt(value)
        finally:
            self._parts_left = None
        while len(self._copies) > known:
            self._copies.popitem()
        return self.remember(value, self.other(value))

    def _rebuilt(self, value: Any) -> Any:
        items, fields = parts_of(value)
        if self._parts_left is not None:
            self._parts_left -= 1 + len(items) + len(fields)
            if self._parts_left < 0:
                raise _TooLarge
        # It is remembered while still empty, since its parts may lead back to it.
        empty = None if isinstance(value, tuple) else self.remember(value, empty_like(value))
        parts = Parts(
            [(self._key(key), self.copy(each)) for key, each in items],
            {name: self.copy(each) for name, each in fields.items()},
        )
        return self.remember(value, built(type(value), parts, empty))

    def _key(self, key: Any) -> Any:
        """Any other key is kept, since hashing its copy could run its class's code too soon."""
        return self.copy(key) if isinstance(key, Tensor | nn.Module) else key
