"""Test ids: `model.py::check[profile-mode]`, or `model.py::name::check[profile-mode]`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from ampcheck.findings import CHECKS, LOAD

_LAST_PART = re.compile(r"(\w+)\[(.+)-(\w+)\]")


@dataclass(frozen=True, kw_only=True)
class TestId:
    """A test id, or a prefix of one. A field that is None matches everything."""

    file: str
    name: str | None = None
    check: str | None = None
    profile: str | None = None
    mode: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        file, *parts = text.split("::")
        check = profile = mode = None
        if parts and (match := _LAST_PART.fullmatch(parts[-1])):
            check, profile, mode = match.groups()
            parts.pop()
        elif parts and parts[-1] in (*CHECKS, LOAD):
            check = parts.pop()
        name = unquote("::".join(parts)) or None
        check = None if check == LOAD else check
        return cls(file=file, name=name, check=check, profile=profile, mode=mode)

    @property
    def is_whole(self) -> bool:
        """Whether the id names one test, with both a check and a target."""
        return self.check in CHECKS and self.profile is not None


def file_id(path: Path, root: Path) -> str:
    """Returns the file's part of a test id.

    A file outside the root starts with "../", so that two files never share an id.
    """
    try:
        return Path(os.path.relpath(path, root)).as_posix()
    except ValueError:  # On another Windows drive.
        return path.as_posix()


def name_id(name: str) -> str:
    """Returns a case's name as it appears in a test id.

    Brackets and "::" are percent-encoded because they have a meaning in ids, and control characters
    because they have one in a terminal.
    """
    special = r"[\[\]\x00-\x1f\x7f]|::|:$|^:|%(?=[0-9A-Fa-f]{2})"
    return re.sub(special, lambda match: quote(match[0]), name)
