"""Writes reports atomically, so that a reader sees the old file or the new one, never a part."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from ampcheck.errors import InputError


def check_writable(path: Path, option: str, is_report: Callable[[bytes], bool]) -> None:
    """Raises `InputError` if the report cannot be written here, or would replace another file.

    It is called before training, so that the user need not wait to find out. It leaves no file
    behind.
    """
    try:
        if path.is_dir():
            raise InputError(f"{option}: {path} is a folder. Give a file's path.")
        if path.suffix == ".py":
            raise InputError(f"{option}: the report would replace the Python file {path}.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{option}: cannot write {path}: the file is read-only.")
        if holds_something(path) and not is_report(_start_of(path)):
            raise InputError(
                f"{option}: {path} exists, and is no report of this kind, so ampcheck will not "
                "overwrite it. Choose another path, or remove the file."
            )
        if not _is_stream(path):
            probe = _draft(next(parent for parent in path.resolve().parents if parent.exists()))
            probe.touch()
            probe.unlink()
    except OSError as error:
        raise InputError(f"{option}: cannot write {path}: {error.strerror}.") from None


def holds_something(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def is_json_report(start: bytes) -> bool:
    """Whether these bytes start a JSON report, even one that is truncated or in UTF-16."""
    keys = rb'"schema"\s*:\s*\d.*"(ampcheck|results)"|"results"\s*:.*"check"'
    return re.search(keys, start.replace(b"\0", b""), re.S) is not None


def is_html_report(start: bytes) -> bool:
    return b"<title>ampcheck report</title>" in start


def write_atomically(path: Path, text: str) -> None:
    """Writes the text to a temporary file, and then renames that file to `path`."""
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()  # Replace a symlink's target, and not the symlink itself.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(path.parent)
    try:
        draft.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device such as /dev/null, which must not be replaced."""
    return path.exists() and not path.is_file()


def _draft(folder: Path) -> Path:
    return folder / f".ampcheck-{uuid4().hex}.tmp"  # Containers may share a process id.
