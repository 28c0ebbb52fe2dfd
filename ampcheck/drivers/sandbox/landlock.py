"""Uses Linux's Landlock to refuse every write outside some folders."""

import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from ampcheck.drivers.sandbox.system_calls import give_up_privileges, system_call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_RULE = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def version() -> int:
    """Returns Landlock's version, or 0 where it is missing.

    The first version, before Linux 5.19, refuses every move between folders. It counts as missing.
    """
    found = 0
    if sys.platform == "linux":
        with suppress(OSError):
            found = system_call(_CREATE_RULESET, None, 0, 1)
    return found if found >= 2 else 0


def refuse_writes_outside(folders: Iterable[str]) -> None:
    """Restricts this thread, and every process that it starts. It cannot be undone."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER
    if version() >= 3:
        rights |= _TRUNCATE
    ruleset = system_call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.exists, folders):
        allowed = rights if os.path.isdir(folder) else rights & (_WRITE_FILE | _TRUNCATE)
        descriptor = os.open(folder, os.O_PATH)
        system_call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", allowed, descriptor), 0)
        os.close(descriptor)
    give_up_privileges()
    system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
