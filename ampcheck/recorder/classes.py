"""Protects what the user's classes hold, which a copy of a model shares with the original."""

import enum
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ampcheck.hooks.sites import is_users
from ampcheck.recorder.fingerprint import names_in
from ampcheck.recorder.values import CONSTANTS

_UNCHANGING = (type, ModuleType, enum.Enum, Tensor)
"""A tensor counts, because the guard stops an op that would write to it."""


class ClassAttributes:
    """The attributes of the user's classes that a play may reach.

    An assignment such as `Net.calls += 1` is undone by `restore`. A change inside a value, such as
    `self.history.append(x)`, cannot be undone, and `changeable` says where one could happen.
    """

    def __init__(self) -> None:
        self._before: dict[type, dict[str, Any]] = {}
        self._names: set[str] = set()
        """Every name that the classes' code uses."""
        self._seen: set[int] = set()

    def add(self, thing: Any) -> bool:
        """Notes a class or a function, and those that it names. Returns whether it is new."""
        if not issubclass(type(thing), type | FunctionType) or id(thing) in self._seen:
            return False
        self._seen.add(id(thing))
        if isinstance(thing, FunctionType):
            self._add_function(thing)
        elif not issubclass(thing, enum.Enum):
            for base in thing.__bases__:
                self.add(base)
            if _is_users_class(thing):
                self._before[thing] = dict(vars(thing))
                for name, member in self._before[thing].items():
                    if name != "__init__":
                        self.add(_function_of(member))
        return True

    def _add_function(self, function: FunctionType) -> None:
        self.add(vars(function).get("__wrapped__"))
        if is_users(function.__code__.co_filename):
            names = names_in(function.__code__)
            self._names.update(names)
            for name in names:
                self.add(function.__globals__.get(name))

    def changeable(self) -> str | None:
        """Returns an attribute that the code uses and could change in place, as "Net.history"."""
        for kind, attributes in self._before.items():
            for name, value in attributes.items():
                if name in self._names and not name.startswith("__") and not _is_fixed(value):
                    return f"{kind.__name__}.{name}"
        return None

    def restore(self) -> None:
        for kind, before in self._before.items():
            for name in vars(kind).keys() - before.keys():
                type.__delattr__(kind, name)
            for name, value in before.items():
                if name not in vars(kind) or vars(kind)[name] is not value:
                    type.__setattr__(kind, name, value)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return kind.__module__ == "__main__" or (isinstance(file, str) and is_users(file))


def _function_of(member: Any) -> Any:
    if type(member) is property:
        return member.fget
    return member.__func__ if type(member) in (classmethod, staticmethod) else member


def _is_fixed(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(_is_fixed, value))
    is_code = hasattr(kind, "__get__") or inspect.isbuiltin(value)
    return kind in CONSTANTS or issubclass(kind, _UNCHANGING) or is_code
