"""A view of the file system in which every change lands in a scratch folder."""

import errno
import filecmp
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from ampcheck.drivers.sandbox.policy import SHARED_MEMORY, Policy, is_inside
from ampcheck.drivers.sandbox.stale_reads import StaleReads

FILES = "files"
"""The folder, inside a run's, that holds the script's versions of the files that it has changed."""
_MOST_LINKS = 40
"""As many as Linux follows in one path."""


class Overlay:
    """Maps each path to the user's file or to its copy. Its methods must see the real files."""

    def __init__(self, root: Path, policy: Policy) -> None:
        """`root` may hold an earlier run's changes, and other processes may add theirs."""
        self.root, self._policy = os.path.realpath(root), policy
        self._removals = f"{self.root}.removed"
        """Lists the user's paths that the script has deleted, for its other processes and runs."""
        self.on_open: Callable[[str], None] = lambda path: None
        """Called with the path at which the script opens a file for reading."""
        self.on_write: Callable[[str], None] = lambda path: None
        """Called with each path in the scratch folder that the script may write to."""
        self.reload()

    def reload(self) -> None:
        """Starts again from what is on the disk, as a forked run must once its files are reset."""
        self._removed: set[str] = set()
        self._removals_size = 0
        self._has_changes = False
        self._read_removals()
        copies = (os.path.join(top, name) for top, _, names in os.walk(self.root) for name in names)
        self._hidden = {os.path.join(*self._parts_of(copy)) for copy in copies} | self._removed
        self._stale_reads = StaleReads()
        for real in self._hidden:
            self._stale_reads.watch(real)

    @property
    def is_empty(self) -> bool:
        """Whether none of the script's processes has changed anything yet."""
        self._has_changes = self._has_changes or os.access(self.root, os.F_OK)
        return not self._has_changes

    def _read_removals(self) -> None:
        if not os.access(self._removals, os.F_OK):
            return
        if os.path.getsize(self._removals) > self._removals_size:
            with open(self._removals, "rb") as file:
                file.seek(self._removals_size)
                *paths, _ = file.read().split(b"\0")
            self._removals_size += sum(len(path) + 1 for path in paths)
            self._removed.update(map(os.fsdecode, paths))

    def stale_read(self) -> str | None:
        """A file of the user's that was opened after the script had given it other contents."""
        for real in self._stale_reads.opened():
            copy = self.copy_of(real)
            if not (os.path.isfile(copy) and filecmp.cmp(real, copy, shallow=False)):
                return real
        return None

    def _hide(self, real: str) -> None:
        """The user's file at this path is no longer what the script should see."""
        if real not in self._hidden and os.path.isfile(real):
            self._hidden.add(real)
            self._stale_reads.watch(real)

    def _note_removal(self, real: str) -> None:
        self._removed.add(real)
        os.makedirs(self.root, exist_ok=True)
        self._hide(real)
        with open(self._removals, "ab") as file:
            file.write(os.fsencode(real) + b"\0")

    def protected(self, path: str, follow: bool = True) -> str | None:
        """Returns the path with its links resolved, or None if it is not to be redirected."""
        if _is_special(os.path.abspath(path)):
            return None
        self._read_removals()
        real = self._resolved(path, follow)
        if _is_special(real) or is_inside(real, self._policy.scratch):
            return None
        is_open = self._policy.is_writable(real) or self._policy.is_addition(real)
        has_changed = is_open and (self._is_removed(real) or self._has_own_copy(real))
        return None if is_open and not has_changed else real

    def _has_own_copy(self, real: str) -> bool:
        copy = self.copy_of(real)
        return os.path.lexists(copy) and not (_is_folder(copy) and _is_folder(real))

    def _resolved(self, path: str, follow: bool) -> str:
        """`os.path.realpath` in this view, where links and the working folder may be new."""
        pending = self._parts_of(os.path.join(os.getcwd(), path))
        current, links = "", 0
        while pending:
            name = pending.pop(0)
            entry = os.path.dirname(current) if name == ".." else os.path.join(current, name)
            if (pending or follow) and os.path.islink(shown := self._shown(entry)):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                pending[:0] = self._parts_of(os.readlink(shown))
            else:
                current = entry
        return current

    def _parts_of(self, path: str) -> list[str]:
        """Splits a path. That of a copy, as `os.getcwd` may return, stands for the user's."""
        if not path.startswith(self.root + os.sep):
            return list(Path(path).parts)
        parts = list(Path(path).relative_to(self.root).parts)
        return [f"{parts[0]}:\\", *parts[1:]] if os.name == "nt" else [os.sep, *parts]

    def _shown(self, real: str) -> str:
        """Returns the file that the script sees at a resolved path.

        For a folder that exists in both places, that is the user's.
        """
        return self.copy_of(real) if self._is_removed(real) or self._has_own_copy(real) else real

    def _reaching(self, path: str, follow: bool) -> str:
        """Returns a path to the same real file, which is the script's own where that works."""
        if self.is_empty or _is_special(os.path.abspath(path)):
            return path
        parent, name = os.path.split(path)
        native = os.path.realpath(path) if follow else os.path.join(os.path.realpath(parent), name)
        real = self._resolved(path, follow)
        return path if native == real and os.path.isdir(parent or os.curdir) else real

    def copy_of(self, real: str) -> str:
        return _copy_in(self.root, real)

    def _is_removed(self, real: str) -> bool:
        while self._removed and real not in self._removed:
            real, name = os.path.split(real)
            if not name:
                return False
        return bool(self._removed)

    def for_reading(self, path: str, follow: bool = True) -> str:
        if self.is_empty or not path:
            return path
        if (real := self.protected(path, follow)) and (shown := self._shown(real)) != real:
            return shown
        return self._reaching(path, follow)

    def users_path(self, path: str) -> str:
        """Returns the path that a copy stands for. Any other path is returned as it is."""
        return os.path.join(*self._parts_of(path))

    def nearest_real_folder(self, folder: str) -> str:
        """Returns the user's folder that holds a folder which the script has made."""
        path = os.path.realpath(folder)
        if is_inside(path, self.root):
            path = self.users_path(path)
            while not os.path.isdir(path):
                path = os.path.dirname(path)
        return path

    def unseen_file(self, path: str) -> str | None:
        """If the script has made a file here that native code cannot find, returns its path."""
        with suppress(OSError, ValueError):  # The text may be no path at all.
            if not self.is_empty and not os.path.exists(path):
                seen = self.for_reading(path)
                return self.users_path(seen) if os.path.isfile(seen) else None
        return None

    def for_writing(self, path: str, keep: bool, follow: bool = True) -> str:
        """Returns the path to write to. With `keep`, it starts as a copy of the user's file."""
        if (real := self.protected(path, follow)) is None:
            # Native code raises no audit event, by which an addition to a cache would be noted.
            self._policy.allows_change(self._resolved(path, follow))
            return self._reaching(path, follow)
        if not os.path.isdir(self.for_reading(os.path.dirname(real))):
            raise _error(errno.ENOENT, path)
        copy, seen = self.copy_of(real), self.for_reading(path, follow)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(seen) and (follow or not os.path.islink(seen)):
            os.makedirs(copy, exist_ok=True)
        elif keep and seen != copy and (os.path.isfile(seen) or os.path.islink(seen)):
            shutil.copy2(seen, copy, follow_symlinks=follow)
        self._hide(real)
        self.on_write(copy)
        return copy

    def for_creating(self, path: str) -> str:
        if os.path.lexists(self.for_reading(path, follow=False)):
            raise _error(errno.EEXIST, path)
        return self.for_writing(path, keep=False, follow=False)

    def layers(self, folder: str) -> list[str]:
        """Returns the folders whose entries make up this one, the user's first."""
        seen = self.for_reading(folder)
        if self.is_empty or (real := self.protected(folder)) is None or self._shown(real) != real:
            return [seen]
        return [seen, *filter(os.path.isdir, [self.copy_of(real)])]

    def shows(self, folder: str, name: str) -> bool:
        path = os.path.join(folder, name)
        return not self._removed or os.path.lexists(self.for_reading(path, follow=False))

    def remove(self, path: str) -> None:
        """Hides a protected file, or a folder with all that it holds."""
        real = self.protected(path, follow=False)
        assert real is not None
        if not os.path.lexists(self.for_reading(path, follow=False)):
            raise _error(errno.ENOENT, path)
        copy = self.copy_of(real)
        if _is_folder(copy):
            shutil.rmtree(copy)
        elif os.path.lexists(copy):
            os.remove(copy)
        if os.path.lexists(real):
            self._note_removal(real)

    def move(self, source: str, target: str) -> None:
        real = self.protected(source, follow=False)
        moved = self.for_writing(source, keep=True, follow=False)
        if real and _is_folder(real) and not self._is_removed(real):
            shutil.copytree(real, moved, copy_function=self._copy_up, dirs_exist_ok=True)
        _replace(moved, self.for_writing(target, keep=False, follow=False))
        if real and os.path.lexists(real) and real != self.protected(target, follow=False):
            self._note_removal(real)

    def _copy_up(self, real: str, copy: str) -> None:
        if not os.path.lexists(copy) and not self._is_removed(real):
            shutil.copy2(real, copy)


def prepare_changes(folder: Path, changes: Iterable[tuple[Path, Path | None]]) -> None:
    """Makes a folder with which a run starts as if it had already replaced or removed some files.

    Each change is the user's path, and the file to show there or None.
    """
    root, removed = str(folder / FILES), []
    for path, replacement in changes:
        if replacement is None or path.is_dir():
            removed.append(path)
        if path.suffix == ".py":  # Python trusts bytecode by its source's size and second.
            removed.append(Path(cache_from_source(str(path))))
        if replacement is not None:
            os.makedirs(os.path.dirname(copy := _copy_in(root, str(path))), exist_ok=True)
            shutil.copy(replacement, copy, follow_symlinks=False)
    if removed:
        os.makedirs(root, exist_ok=True)
        Path(f"{root}.removed").write_bytes(b"".join(os.fsencode(p) + b"\0" for p in removed))


def copy_changes(source: Path, target: Path) -> None:
    """Starts the run whose folder is `target` with the changes of that in `source`."""
    if (source / FILES).exists() and not (target / FILES).exists():
        shutil.copytree(source / FILES, target / FILES, symlinks=True, dirs_exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy(source / f"{FILES}.removed", target)


def _copy_in(root: str, real: str) -> str:
    drive, rest = os.path.splitdrive(real)
    return os.path.join(root, drive.rstrip(":").lstrip("\\"), rest.lstrip(os.sep))


def _is_special(path: str) -> bool:
    """Whether it is a device or a kernel's file. A copy could not stand in for one of those."""
    return path.startswith(("/dev/", "/proc/")) and not is_inside(path, SHARED_MEMORY)


def _replace(source: str, target: str) -> None:
    """The scratch folder may be on another disk than a cache or a `writable` folder."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
