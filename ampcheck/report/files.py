"""Writes a report so that a reader finds the old one or the new one, never half of it."""

import os
import shutil
from pathlib import Path

from ampcheck.errors import InputError


def check_writable(path: Path, option: str) -> None:
    """Refuses before the training what would fail after it. Leaves nothing behind."""
    try:
        if path.is_dir():
            raise InputError(f"{option}: {path} is a folder. Give a file's path.")
        if path.suffix == ".py":
            raise InputError(f"{option}: the report would replace the Python file {path}.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{option}: cannot write {path}: the file is read-only.")
        if not _is_stream(path):
            probe = _draft(next(parent for parent in path.resolve().parents if parent.exists()))
            probe.touch()
            probe.unlink()
    except OSError as error:
        raise InputError(f"{option}: cannot write {path}: {error.strerror}.") from None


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


def _is_stream(path: Path) -> bool:
    """A pipe or /dev/null must be written to, not replaced."""
    return path.exists() and not path.is_file()


def _draft(folder: Path) -> Path:
    return folder / f".ampcheck-{os.getpid()}.tmp"
