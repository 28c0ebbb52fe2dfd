"""Sends this process's file operations through an overlay, for the rest of its life."""

import builtins
import errno
import glob
import inspect
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import torch

from ampcheck.drivers.sandbox.overlay import Overlay
from ampcheck.hooks import private

Rule = Callable[..., Any]
"""Called with the overlay, the original function, the path as text and the other arguments."""

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATH_NAMES = ("file", "path", "filename", "src", "name", "database", "f")


class _State(threading.local):
    overlay: Overlay | None = None
    is_inside = False
    """For each thread: the overlay's own operations must reach the real files."""


_state = _State()


def redirect_writes(root: Path, writable: Iterable[Path], is_shared: bool = False) -> None:
    """Changes go below `root`, except in the `writable` folders. A later call starts afresh."""
    is_first = _State.overlay is None
    _State.overlay = None
    if is_first:
        _install()
    _State.overlay = Overlay(root, writable, is_shared)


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


def stale_read() -> str | None:
    """The path of a file that native code read, although the script had changed it."""
    with real_files():
        return current_overlay().stale_read()


class _Redirected:
    """A redirected function. Like a built-in, it must not bind as a method, so it is an object."""

    def __init__(self, original: Any, rule: Rule, position: int = 0) -> None:
        update_wrapper(self, original, updated=())
        self._original, self._rule, self._position = original, rule, position

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        overlay, at = _State.overlay, self._position
        if overlay is None or _state.is_inside:
            return self._original(*args, **kwargs)
        if len(args) == at and (name := next((n for n in _PATH_NAMES if n in kwargs), None)):
            args = (*args, kwargs.pop(name))
        elif not args and self._rule in (_list, _scan):
            args = (".",)
        if self._rule is _change and len(args) > at and _is_only_read(args[at]):
            return None  # The descriptor is that of the user's own file.
        is_path = len(args) > at and isinstance(args[at], str | bytes | os.PathLike)
        if not is_path or any(k.endswith("dir_fd") and v is not None for k, v in kwargs.items()):
            return self._original(*args, **kwargs)
        original, path = partial(self._original, *args[:at]), os.fsdecode(args[at])
        _state.is_inside = True
        try:
            return self._rule(overlay, original, path, *args[at + 1 :], **kwargs)
        finally:
            _state.is_inside = False

    def __reduce__(self) -> Any:
        return self._original.__name__


def _is_only_read(descriptor: object) -> bool:
    if not isinstance(descriptor, int) or sys.platform == "win32":
        return False
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def _read(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_reading(path, kwargs.get("follow_symlinks", True)), *args, **kwargs)


def _load(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """For a function that reads a file's contents, and not only its name or its size."""
    overlay.on_open(seen := overlay.for_reading(path))
    return original(seen, *args, **kwargs)


def _read_link(overlay: Overlay, original: Any, path: str, **kwargs: Any) -> Any:
    return original(overlay.for_reading(path, follow=False), **kwargs)


def _write(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_writing(path, keep=False), *args, **kwargs)


def _change(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_writing(path, keep=True), *args, **kwargs)


def _create(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_creating(path), *args, **kwargs)


def _open(overlay: Overlay, original: Any, path: str, mode: str = "r", *a: Any, **kw: Any) -> Any:
    if kw.get("opener"):
        _state.is_inside = False  # The opener's own call is the one to redirect.
        return original(path, mode, *a, **kw)
    rules = {"x": _create, "w": _write, "a": _change, "+": _change}
    rule = next((rule for letter, rule in rules.items() if letter in mode), _load)
    return rule(overlay, original, path, mode, *a, **kw)


def _open_raw(overlay: Overlay, original: Any, path: str, flags: int, *a: Any, **kw: Any) -> Any:
    rule = _read if not flags & _WRITING else _write if flags & os.O_TRUNC else _change
    return (_create if flags & os.O_EXCL and flags & os.O_CREAT else rule)(
        overlay, original, path, flags, *a, **kw
    )


def _list(overlay: Overlay, original: Any, path: str) -> list[str]:
    names = dict.fromkeys(name for layer in overlay.layers(path) for name in original(layer))
    return [name for name in names if overlay.shows(path, name)]


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __next__(self) -> Any:
        return next(self._entries)

    def __iter__(self) -> "_Entries":
        return self

    __enter__ = __iter__

    def __exit__(self, *exception: object) -> None: ...
    def close(self) -> None: ...


class _Entry:
    """An `os.DirEntry` that asks the overlay, and has the path at which the script sees it."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return os.lstat(self.path).st_ino


def _scan(overlay: Overlay, original: Any, path: str) -> Any:
    if overlay.is_empty:
        return original(path)
    found: dict[str, Any] = {}
    for layer in overlay.layers(path):
        for entry in original(layer):
            is_as_it_was = layer == path and not entry.is_symlink()
            found[entry.name] = entry if is_as_it_was else _Entry(path, entry.name)
    return _Entries(iter([entry for name, entry in found.items() if overlay.shows(path, name)]))


def _remove(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> None:
    if overlay.protected(path, follow=False) is None:
        original(path, *args, **kwargs)
        return
    ignores_errors = args[0] if args else kwargs.get("ignore_errors")  # As shutil.rmtree has it.
    try:
        overlay.remove(path)
    except OSError:
        if not ignores_errors:
            raise


def _remove_empty(overlay: Overlay, original: Any, path: str, **kwargs: Any) -> None:
    if _list(overlay, os.listdir, path):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    _remove(overlay, original, path)


def _move(overlay: Overlay, original: Any, path: str, dst: Any, **kwargs: Any) -> None:
    overlay.move(path, os.fsdecode(dst))


def _link(overlay: Overlay, original: Any, path: str, dst: Any, **kwargs: Any) -> None:
    """Makes a copy, since a write through a hard link would reach the user's file."""
    shutil.copy2(overlay.for_reading(path), overlay.for_creating(os.fsdecode(dst)))


def _connect(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """A SQLite database may have its latest rows in a second file, which must go with it."""
    uri = urlsplit(path) if path.startswith("file:") else None
    file, query = (unquote(uri.path), uri.query) if uri else (path, "")
    if file in ("", ":memory:") or "mode=memory" in query:
        return original(path, *args, **kwargs)
    seen = overlay.for_reading(file)
    if "mode=ro" in query and not os.path.exists(f"{seen}-wal"):
        copy = seen  # It may be a large data set, and nothing will be written.
    else:
        copy = overlay.for_writing(file, keep=True)
    for suffix in ("-wal", "-journal") if copy != seen else ():
        if os.path.exists(seen + suffix) and not os.path.exists(copy + suffix):
            shutil.copy2(seen + suffix, copy + suffix)
    return original(f"file:{quote(copy)}?{query}" if uri else copy, *args, **kwargs)


def _entry_points() -> Iterator[tuple[Any, str, Rule, int]]:
    """Yields each function's owner and name, its rule, and the position of its path."""
    rules: dict[str, Rule] = {
        "stat access listxattr getxattr chdir": _read,
        "lstat readlink": _read_link,
        "chmod fchmod chown fchown utime truncate setxattr": _change,
        "mkdir mkfifo": _create,
        "open": _open_raw,
        "listdir": _list,
        "scandir": _scan,
        "remove unlink": _remove,
        "rmdir": _remove_empty,
        "rename replace": _move,
        "link": _link,
    }
    for names, rule in rules.items():
        yield from ((os, name, rule, 0) for name in names.split() if hasattr(os, name))
    if sys.platform == "win32":  # From Python 3.12 these do not go through os.stat there.
        yield from ((os.path, name, _read, 0) for name in ("exists", "isdir", "isfile"))
        yield from ((os.path, name, _read_link, 0) for name in ("lexists", "islink"))
    yield os, "symlink", _create, 1
    yield builtins, "open", _open, 0
    yield shutil, "rmtree", _remove, 0
    # These open their files outside Python.
    yield *private.OPEN_ZIP_WRITER, _write, 0
    if hasattr(torch.jit, "load"):  # torch 2.16 has no TorchScript.
        yield torch.jit, "load", _load, 0
    yield torch.UntypedStorage, "from_file", _load, 0
    with suppress(ImportError):
        yield import_module("sqlite3"), "connect", _connect, 0
    with suppress(ImportError):
        yield import_module("safetensors"), "serialize_file", _write, 1
        yield import_module("safetensors"), "safe_open", _load, 0
    with suppress(ImportError):  # Each of pyarrow's readers calls it.
        yield import_module("pyarrow.util"), "_stringify_path", _read, 0


def _install() -> None:
    replacements = {}
    for owner, name, rule, position in _entry_points():
        original = getattr(owner, name)
        replacements[id(original)] = _Redirected(original, rule, position)
        setattr(owner, name, replacements[id(original)])
    _redirect_tokenizers()
    _redirect_numpy()
    for owner in torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.jit.ScriptFunction:
        if hasattr(owner, "save"):
            _redirect_saving(owner)
    if sys.platform == "win32":  # Without it, shutil.copy2 opens its files in Python.
        vars(import_module("_winapi")).pop("CopyFile2", None)
    # Python 3.13 binds os.scandir and os.lstat in the class behind Path.glob.
    for kind in filter(inspect.isclass, vars(glob).values()):
        for key, value in list(vars(kind).items()):
            if isinstance(value, staticmethod) and id(value.__func__) in replacements:
                setattr(kind, key, replacements[id(value.__func__)])
    # `from os import remove` has bound the original in many a module.
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {}) if name not in ("posix", "nt", "_io") else {}
        for key, value in list(names.items()):
            if id(value) in replacements:
                names[key] = replacements[id(value)]


def _redirect_saving(kind: Any) -> None:
    save = _Redirected(kind.save, _write, 1)
    kind.save = lambda *args, **kwargs: save(*args, **kwargs)


def _redirect_numpy() -> None:
    """`loadtxt` and `savetxt` take Python's `open` from a table that was filled at import."""
    with suppress(ImportError):
        openers = vars(import_module("numpy.lib._datasource"))["_file_openers"]
        vars(openers)["_file_openers"][None] = builtins.open


def _redirect_tokenizers() -> None:
    with suppress(ImportError, TypeError):
        tokenizer = import_module("tokenizers").Tokenizer
        _redirect_saving(tokenizer)
        tokenizer.from_file = _Redirected(tokenizer.from_file, _read)
