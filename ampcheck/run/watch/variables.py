"""Finds the tensors that the user's code holds outside its model: an EMA, a queue, a counter.

No API lists them. So the search starts from the user's global and local variables and from the
model, and goes through containers and attributes. It never runs any of the user's code.
"""

import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF
from ampcheck.hooks.sites import is_users
from ampcheck.integrations.trained import TRAINED_AS

_MOST_ITEMS, _MOST_OBJECTS = 512, 20_000
"""Limits on the items searched per container and in total.

They stop a data set in a global variable from slowing down the run.
"""
_PLAIN = (str, bytes, int, float, bool, type(None))
_TABLES_OF_A_MODULE = re.compile(r"\._(?:parameters|buffers|modules)\['([^']*)'\]")


class Variable(NamedTuple):
    """The path to one tensor. It is followed again each time, as the tensor may be replaced."""

    name: str
    """The name as the user would write it, such as `ema.0.weight` or `STATS['count']`."""
    root: Any
    keys: tuple[Any, ...]

    def tensor(self) -> Tensor | None:
        """Returns the tensor at this path now, or None if there is none to observe."""
        value = self.root
        try:
            for key in self.keys:
                parts = _parts_of(value)
                value = dict.__getitem__(parts, key) if isinstance(parts, dict) else parts[key]
        except (LookupError, TypeError):
            return None
        return value if _can_be_observed(value) else None


class Search:
    """A breadth-first search for tensors, from roots that are frames, functions or the model."""

    def __init__(self, roots: Iterable[Any], skipped: Iterable[int] = ()) -> None:
        """`skipped` holds the ids of objects that the search must not enter."""
        self._waiting: deque[tuple[str, Any, tuple[Any, ...], Any]] = deque()
        """The queue of (name, root, keys from the root, value) still to visit."""
        self._waiting.extend(("", root, (), root) for root in roots)
        self._seen = set(skipped)
        self.files: set[str] = set()
        """The user's source files whose code it has come across."""

    def variables(self) -> Iterator[tuple[Variable, Tensor]]:
        """Yields each tensor that is found with its path, shortest paths first."""
        while self._waiting and len(self._seen) < _MOST_OBJECTS:
            name, root, keys, value = self._waiting.popleft()
            if _can_be_observed(value):
                name = _TABLES_OF_A_MODULE.sub(r".\1", name).removeprefix(".")
                yield Variable(name, root, keys), value
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                self._enter(name, root, keys, value)

    def _enter(self, name: str, root: Any, keys: tuple[Any, ...], value: Any) -> None:
        if (namespace := self._globals_of(value)) is not None:
            self._waiting.append(("", _Namespace(namespace), (), _Namespace(namespace)))
        parts = _parts_of(value)
        is_container = parts is value
        if type(value) is _Namespace:
            if id(parts) in self._seen:
                return
            self._seen.add(id(parts))
        items = dict.items(parts) if isinstance(parts, dict) else enumerate(parts)
        with suppress(RuntimeError):  # Another thread may change it during iteration.
            for position, (key, item) in enumerate(list(islice(items, _MOST_ITEMS))):
                is_empty = issubclass(type(item), dict) and not dict.__len__(item)
                if type(item) in _PLAIN or is_empty:
                    continue
                if is_container:
                    # Use positions for other keys, since an id or a tensor would differ between
                    # runs.
                    label = f"[{key!r}]" if type(key) is str else f"[{position}]"
                elif str(key).startswith("__"):
                    continue
                else:
                    label = f".{key}"
                self._waiting.append((name + label, root, (*keys, key), item))

    def _globals_of(self, value: Any) -> dict[str, Any] | None:
        """Returns the globals of a user's function, frame, module or class, and None for others."""
        kind = type(value)
        if kind is FunctionType:
            namespace = value.__globals__
        elif kind is FrameType:
            namespace = value.f_globals
        elif kind is ModuleType:
            namespace = vars(value)
        else:
            name = (value if kind is type else kind).__module__
            namespace = getattr(sys.modules.get(name), "__dict__", {})
        code = value.__code__ if kind is FunctionType else None
        file = code.co_filename if code else namespace.get("__file__")
        if not (isinstance(file, str) and is_users(file)):
            return None
        self.files.add(file)
        return namespace


class _Namespace(NamedTuple):
    """A dict of global variables. It is wrapped so that they are named `x` and not `['x']`."""

    variables: dict[str, Any]


def _parts_of(value: Any) -> Any:
    """Returns the dict or sequence that holds a value's items or attributes."""
    kind = type(value)
    if kind is _Namespace:
        return value.variables
    if issubclass(kind, dict) or kind in (list, tuple, deque):
        return value
    if kind is FrameType:
        return {} if value.f_locals is value.f_globals else dict(value.f_locals)
    if kind is MethodType:
        return {"self": value.__self__, "method": value.__func__}
    if kind is FunctionType:
        return _enclosed_by(value) if is_users(value.__code__.co_filename) else {}
    package = str(kind.__module__).partition(".")[0]
    # Skip torch's own objects, which hold the loss scale, data sets and memory that FSDP has freed.
    is_machinery = package in ("torch", "ampcheck") and not issubclass(kind, nn.Module)
    if is_machinery or package == "deepspeed" or issubclass(kind, type | ModuleType | Tensor):
        return {}
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return _slots_of(value)


def _slots_of(value: Any) -> dict[str, Any]:
    found = {}
    for kind in filter(lambda kind: "__slots__" in vars(kind), type(value).__mro__):
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # The slot has no value yet.
                    found[name] = slot.__get__(value)
    return found


def _enclosed_by(function: FunctionType) -> dict[str, Any]:
    found = dict(vars(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _can_be_observed(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or private.is_functorch_wrapper(value):
        return False
    if TRAINED_AS.get(value) is not None:
        return False  # It is only a rounded or gathered copy of a weight.
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
    is_float = value.dtype in (torch.float64, torch.float32, *HALF)
    return is_dense and is_float and value.numel() > 0 and value.untyped_storage().nbytes() > 0
