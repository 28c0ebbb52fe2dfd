"""Sends a call that takes a path through this process's overlay."""

import ctypes
import gc
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper, wraps
from typing import Any, AnyStr

from ampcheck.drivers.sandbox.overlay import Overlay
from ampcheck.drivers.sandbox.resources import is_only_read, path_of

Rule = Callable[..., Any]
"""Called with the overlay, the original function, the path as text and the other arguments."""
_LISTING = (os.listdir, os.scandir)
_CHANGING_METADATA = [
    getattr(os, name, None)
    for name in ("chmod", "fchmod", "chown", "fchown", "utime", "setxattr", "removexattr")
]
_URL = re.compile(r"(?!file:)\w\w+://")


class _State(threading.local):
    overlay: Overlay | None = None
    is_inside = False
    """For each thread: the overlay's own operations must reach the real files."""


_state = _State()


def use_overlay(overlay: Overlay) -> None:
    """From now on, every `Redirected` function goes through this overlay."""
    _State.overlay = overlay


def current_overlay() -> Overlay:
    """Call its methods inside `real_files`."""
    assert _State.overlay is not None
    return _State.overlay


@contextmanager
def real_files() -> Iterator[None]:
    """Switches the redirection off in this thread, to work on the scratch folder itself."""
    was_inside, _state.is_inside = _state.is_inside, True
    try:
        yield
    finally:
        _state.is_inside = was_inside


def sees_real_files() -> bool:
    """Whether this thread is inside `real_files`, as it is while a rule runs."""
    return _state.is_inside


def working_folder(original: Callable[[], AnyStr]) -> Callable[[], AnyStr]:
    """Makes `os.getcwd` name a folder that the script has made as the script named it."""

    @wraps(original)
    def getcwd() -> AnyStr:
        folder = original()
        if _State.overlay is None or _state.is_inside:
            return folder
        path = _State.overlay.users_path(os.fsdecode(folder))
        return os.fsencode(path) if isinstance(folder, bytes) else path

    return getcwd


def stale_read() -> str | None:
    """The path of a file that native code read, although the script had changed it."""
    with real_files():
        return current_overlay().stale_read()


@contextmanager
def redirected_files() -> Iterator[None]:
    """Switches the redirection on again, for a rule that calls the script's own code."""
    _state.is_inside = False
    try:
        yield
    finally:
        _state.is_inside = True


class Redirected:
    """Stands in for a function or a native class that takes a path, and applies a rule to it.

    Like a built-in function, it must not bind as a method, so it is an object.
    """

    def __init__(self, original: Any, rule: Rule, position: int, keyword: str) -> None:
        """The path is the argument at `position`, or else the one that is named `keyword`."""
        self._original, self._rule = original, rule
        self._position, self._keyword = position, keyword
        update_wrapper(self, original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        overlay, position = _State.overlay, self._position
        if overlay is None or _state.is_inside:
            return self._original(*args, **kwargs)
        before, after = args[:position], args[position + 1 :]
        is_positional = len(args) > position
        given = args[position] if is_positional else kwargs.get(self._keyword)
        if given is None and self._original in _LISTING:
            given, is_positional, kwargs = os.curdir, True, {}
        if isinstance(given, int) and self._original in _CHANGING_METADATA and is_only_read(given):
            return None  # The descriptor is that of the user's own file.
        if not isinstance(given, str | bytes | os.PathLike) or _URL.match(os.fsdecode(given)):
            return self._original(*args, **kwargs)

        def original(path: str, *others: Any, **keywords: Any) -> Any:
            if is_positional:
                return self._original(*before, path, *others, **keywords)
            return self._original(*before, **{self._keyword: path}, **keywords)

        if not is_positional:
            del kwargs[self._keyword]
        with real_files():
            folder = kwargs.pop("dir_fd", None) or kwargs.pop("src_dir_fd", None)
            return self._rule(overlay, original, within(folder, given), *after, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __ror__(self, other: Any) -> Any:
        return other | self._original

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._original,)

    def __reduce__(self) -> Any:
        return self._original.__name__


def within(folder: int | None, path: Any) -> str:
    """Returns the path as text, starting from the open folder if one is given."""
    return os.path.join("" if folder is None else path_of(folder), os.fsdecode(path))


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """As `setattr`, but also for a method of a native class, for which that refuses."""
    try:
        setattr(owner, name, value)
    except TypeError:
        (attributes,) = gc.get_referents(vars(owner))
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
