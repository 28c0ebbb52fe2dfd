"""A local file system for Arrow that goes through Python, and so through the overlay.

Arrow's own lists, makes and deletes folders in C++, where a data set that the script has added to
would seem unchanged. Files are still read and written natively, once they have been opened.

Importing this module puts that file system in place of Arrow's own. So it does not matter whether
it is imported after `pyarrow.fs` or, as a server's preloading may do, before it.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from typing import Any

import pyarrow
from pyarrow import fs

from ampcheck.drivers.sandbox.redirection import set_attribute

NativeFileSystem = fs.LocalFileSystem
_native_from_uri = fs.FileSystem.from_uri


class _Handler(fs.FileSystemHandler):  # type: ignore[misc]
    """The operations that Arrow calls, from any of its threads."""

    def __init__(self, use_mmap: bool) -> None:
        self._use_mmap = use_mmap

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler)

    def get_type_name(self) -> str:
        return "local"

    def normalize_path(self, path: str) -> str:
        return str(NativeFileSystem().normalize_path(path))

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [_info(path) for path in paths]

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        if selector.allow_not_found and not os.path.exists(selector.base_dir):
            return []
        return list(_entries(selector.base_dir, selector.recursive))

    def create_dir(self, path: str, recursive: bool) -> None:
        if recursive:
            os.makedirs(path, exist_ok=True)
        elif not os.path.isdir(path):
            os.mkdir(path)

    def delete_dir(self, path: str) -> None:
        self.delete_dir_contents(path)
        os.rmdir(path)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        if missing_dir_ok and not os.path.exists(path):
            return
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            else:
                os.remove(entry.path)

    def delete_root_dir_contents(self) -> None:
        raise pyarrow.ArrowInvalid("A local file system does not delete its root's contents.")

    def delete_file(self, path: str) -> None:
        if os.path.isdir(path):
            raise IsADirectoryError(path)
        os.remove(path)

    def move(self, src: str, dest: str) -> None:
        os.replace(src, dest)

    def copy_file(self, src: str, dest: str) -> None:
        shutil.copyfile(src, dest)

    def open_input_file(self, path: str) -> Any:
        return pyarrow.memory_map(path) if self._use_mmap else pyarrow.OSFile(path)

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pyarrow.OSFile(path, "wb")

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        return pyarrow.PythonFile(open(path, "ab"))


class LocalFileSystem(fs.PyFileSystem):  # type: ignore[misc]
    """Stands in for `pyarrow.fs.LocalFileSystem`."""

    type_name = "local"

    def __init__(self, *, use_mmap: bool = False) -> None:
        super().__init__(_Handler(use_mmap))


def _info(path: str) -> Any:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return fs.FileInfo(path, fs.FileType.NotFound)
    if stat.S_ISREG(found.st_mode):
        return fs.FileInfo(path, fs.FileType.File, mtime_ns=found.st_mtime_ns, size=found.st_size)
    kind = fs.FileType.Directory if stat.S_ISDIR(found.st_mode) else fs.FileType.Unknown
    return fs.FileInfo(path, kind, mtime_ns=found.st_mtime_ns)


def _entries(folder: str, is_recursive: bool) -> Iterator[Any]:
    for name in os.listdir(folder):
        info = _info(f"{folder.rstrip('/')}/{name}")
        if info.type != fs.FileType.NotFound:
            yield info
        if is_recursive and info.type == fs.FileType.Directory:
            yield from _entries(info.path, is_recursive)


def _from_uri(*args: Any, **kwargs: Any) -> tuple[Any, str]:
    found, path = _native_from_uri(*args, **kwargs)
    return LocalFileSystem() if isinstance(found, NativeFileSystem) else found, path


set_attribute(fs, "LocalFileSystem", LocalFileSystem)
set_attribute(fs.FileSystem, "from_uri", staticmethod(_from_uri))
