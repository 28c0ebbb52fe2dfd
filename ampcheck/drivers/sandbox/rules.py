"""The rules by which each kind of file operation goes through an overlay.

A rule is called with the overlay, the original function, the path and the other arguments.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ampcheck.drivers.sandbox.overlay import Overlay
from ampcheck.drivers.sandbox.policy import WRITING
from ampcheck.drivers.sandbox.redirection import Rule, redirected_files, within

_LMDB_OPTIONS = (
    "map_size subdir readonly metasync sync map_async mode create readahead writemap meminit "
    "max_readers max_dbs max_spare_txns lock"
)


def read(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_reading(path, kwargs.get("follow_symlinks", True)), *args, **kwargs)


def load(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """For a function that reads a file's contents, and not only its name or its size."""
    overlay.on_open(seen := overlay.for_reading(path))
    return original(seen, *args, **kwargs)


def read_link(overlay: Overlay, original: Any, path: str, **kwargs: Any) -> Any:
    return original(overlay.for_reading(path, follow=False), **kwargs)


def write(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_writing(path, keep=False), *args, **kwargs)


def change(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    follow = kwargs.get("follow_symlinks", True)
    return original(overlay.for_writing(path, keep=True, follow=follow), *args, **kwargs)


def change_link(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_writing(path, keep=True, follow=False), *args, **kwargs)


def create(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(overlay.for_creating(path), *args, **kwargs)


def open_file(
    overlay: Overlay, original: Any, path: str, mode: str = "r", *a: Any, **kw: Any
) -> Any:
    if opener := kw.pop("opener", None):
        # The opener's own call is the one to redirect and to check, so `open` gets a harmless name.
        with redirected_files():
            file = original(os.devnull, mode, *a, opener=lambda _, flags: opener(path, flags), **kw)
        buffer = getattr(file, "buffer", file)
        getattr(buffer, "raw", buffer).name = path
        return file
    return _rule_for(mode)(overlay, original, path, mode, *a, **kw)


def _rule_for(mode: str) -> Rule:
    rules = {"x": create, "w": write, "a": change, "+": change}
    return next((rule for letter, rule in rules.items() if letter in mode), load)


def open_raw(overlay: Overlay, original: Any, path: str, flags: int, *a: Any, **kw: Any) -> Any:
    rule = read if not flags & WRITING else write if flags & os.O_TRUNC else change
    return (create if flags & os.O_EXCL and flags & os.O_CREAT else rule)(
        overlay, original, path, flags, *a, **kw
    )


def list_folder(overlay: Overlay, original: Any, path: str) -> list[str]:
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


def scan_folder(overlay: Overlay, original: Any, path: str) -> Any:
    if overlay.is_empty:
        return original(path)
    found: dict[str, Any] = {}
    for layer in overlay.layers(path):
        for entry in original(layer):
            is_as_it_was = layer == path and not entry.is_symlink()
            found[entry.name] = entry if is_as_it_was else _Entry(path, entry.name)
    return _Entries(iter([entry for name, entry in found.items() if overlay.shows(path, name)]))


def remove(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> None:
    if overlay.protected(path, follow=False) is None:
        original(path, *args, **kwargs)
        return
    ignores_errors = args[0] if args else kwargs.get("ignore_errors")  # As shutil.rmtree has it.
    try:
        overlay.remove(path)
    except OSError:
        if not ignores_errors:
            raise


def remove_empty(overlay: Overlay, original: Any, path: str, **kwargs: Any) -> None:
    if list_folder(overlay, os.listdir, path):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    remove(overlay, original, path)


def move(overlay: Overlay, original: Any, path: str, dst: Any, **kwargs: Any) -> None:
    overlay.move(path, within(kwargs.get("dst_dir_fd"), dst))


def link(overlay: Overlay, original: Any, path: str, dst: Any, **kwargs: Any) -> None:
    """Links only to the script's own version, since a write would reach the user's file."""
    new = within(kwargs.get("dst_dir_fd"), dst)
    target = overlay.for_creating(new)
    if overlay.protected(path) and overlay.protected(new, follow=False):
        original(overlay.for_writing(path, keep=True), target)
    else:
        shutil.copy2(overlay.for_reading(path), target)


def map_file(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """For torch's `from_file`, whose shared storage writes to its file."""
    is_shared = args[0] if args else kwargs.get("shared")
    return (change if is_shared else load)(overlay, original, path, *args, **kwargs)


def open_natively(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """For HDF5's and Arrow's files. Their second argument is a mode, much like that of `open`."""
    mode = str((args[0] if args else kwargs.get("mode")) or "r").replace("w-", "x")
    return _rule_for(mode)(overlay, original, path, *args, **kwargs)


def read_from_home(overlay: Overlay, original: Any, path: str) -> Any:
    """For Arrow, which takes `~` for the home folder."""
    return read(overlay, original, os.path.expanduser(path))


def write_image(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """OpenCV raises nothing if the folder is missing. It returns False, or writes no frames."""
    with suppress(FileNotFoundError):
        path = overlay.for_writing(path, keep=False)
    return original(path, *args, **kwargs)


def open_storage(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """For OpenCV's `FileStorage`, whose flags are 0 to read, 1 to write and 2 to append."""
    flags = args[0] if args else kwargs.get("flags", 0)
    rule = {0: load, 1: write_image, 2: change}.get(flags & 7)  # With 4, the path is the text.
    return (
        rule(overlay, original, path, *args, **kwargs) if rule else original(path, *args, **kwargs)
    )


def open_lmdb(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    """An LMDB database is a data file beside a lock file, to which even a reader writes."""
    options = dict(zip(_LMDB_OPTIONS.split(), args, strict=False)) | kwargs
    is_folder = options.get("subdir", True)
    data = os.path.join(path, "data.mdb") if is_folder else path

    def holding(file: str) -> str:
        return os.path.dirname(file) if is_folder else file

    seen, real = overlay.for_reading(data), overlay.protected(data)
    is_users = real is not None and seen != overlay.copy_of(real) and os.path.exists(seen)
    if options.get("readonly"):
        return original(holding(seen), **options | ({"lock": False} if is_users else {}))
    if is_folder and options.get("create", True) and not os.path.isdir(overlay.for_reading(path)):
        create(overlay, os.mkdir, path)
    if real is not None and is_users:
        # LMDB copies only the pages in use, where the file may be a terabyte of holes.
        os.makedirs(os.path.dirname(overlay.copy_of(real)), exist_ok=True)
        with original(holding(seen), subdir=is_folder, readonly=True, lock=False) as database:
            database.copy(holding(overlay.copy_of(real)))
    return original(holding(overlay.for_writing(data, keep=True)), **options)
