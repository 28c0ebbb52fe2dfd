"""Writes a report so that a reader finds the old one or the new one, never half of it."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from ampcheck.errors import InputError


def check_writable(path: Path, option: str, is_report: Callable[[bytes], bool]) -> None:
    """Refuses before the training what would fail after it. Leaves nothing behind."""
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
    """Also one that was cut short, or saved again in UTF-16."""
    keys = rb'"schema"\s*:\s*\d.*"(ampcheck|results)"|"results"\s*:.*"check"'
    return re.search(keys, start.replace(b"\0", b""), re.S) is not None


def is_html_report(start: bytes) -> bool:
    return b"<title>ampcheck report</title>" in start


def write_atomically(path: Path, text: str) -> None:
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()  # A link to the report stays a link.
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
    """A pipe or /dev/null must be written to, not replaced."""
    return path.exists() and not path.is_file()


def _draft(folder: Path) -> Path:
    return folder / f".ampcheck-{os.getpid()}.tmp"
