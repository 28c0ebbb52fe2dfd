"""Redirects the files that SQLite opens: a connection's own, and those that its statements name."""

import os
import re
import shutil
import sys
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ampcheck.drivers.sandbox.overlay import Overlay
from ampcheck.drivers.sandbox.redirection import current_overlay, real_files

_ATTACH, _OK, _DENY = 24, 0, 1
"""SQLite's codes for an authorizer. VACUUM INTO attaches its file too."""
UNKNOWN = "<computed>"
"""Stands for the file in an audit event, if a statement names it by an expression."""
_TEXT = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
_FILE_IN_A_STATEMENT = re.compile(
    rf"(?P<verb>(?:^|;)\s*(?:attach(?:\s+database)?|vacuum(?:\s+\w+)?\s+into)\s*)"
    rf"(?P<file>{_TEXT}|\?(?!\d))|{_TEXT}",  # Other strings are matched only to skip them.
    re.IGNORECASE,
)
_MAY_NAME_A_FILE = re.compile("attach|vacuum", re.IGNORECASE)


def connect(overlay: Overlay, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    connection = original(_redirected(overlay, name), *args, **kwargs)
    connection.set_authorizer(_authorize)
    return connection


def execute(original: Any, owner: Any, sql: Any, *args: Any) -> Any:
    """Redirects the file of ATTACH and VACUUM INTO, if it is a string or the first parameter."""
    arguments = list(args)

    def redirect(match: re.Match[str]) -> str:
        file = match["file"]
        if file is None:
            return match[0]
        if file != "?":
            name = file[1:-1].replace(file[0] * 2, file[0])
        elif arguments and isinstance(arguments[0], list | tuple) and arguments[0]:
            name, *arguments[0] = arguments[0]
        else:
            return match[0]
        quoted = _redirected(current_overlay(), name).replace("'", "''")
        return f"{match['verb']}'{quoted}'"

    if isinstance(sql, str) and _MAY_NAME_A_FILE.search(sql):
        with real_files():
            sql = _FILE_IN_A_STATEMENT.sub(redirect, sql)
    return original(owner, sql, *arguments)


def written_file(name: str) -> str | None:
    """Returns the file that SQLite may change if it opens this name, which may be a URI."""
    file, query = _parts_of(name)
    return None if "mode=ro" in query else file


def _parts_of(name: str) -> tuple[str | None, str]:
    """Returns the file, or None for a database in memory, and the URI's query."""
    file, query = name, ""
    if name.startswith("file:"):
        uri = urlsplit(name)
        file, query = unquote(uri.path), uri.query
    if file in ("", ":memory:") or "mode=memory" in query:
        return None, query
    return file, query


def _redirected(overlay: Overlay, name: str) -> str:
    """A database may have its latest rows in a second file, which must go with it."""
    file, query = _parts_of(name)
    if file is None:
        return name
    seen = overlay.for_reading(file)
    if "mode=ro" in query and not os.path.exists(f"{seen}-wal"):
        copy = seen  # It may be a large data set, and nothing will be written.
    else:
        copy = overlay.for_writing(file, keep=True)
    for suffix in ("-wal", "-journal") if copy != seen else ():
        if os.path.exists(seen + suffix) and not os.path.exists(copy + suffix):
            shutil.copy2(seen + suffix, copy + suffix)
    return f"file:{quote(copy)}?{query}" if name.startswith("file:") else copy


def _authorize(action: int, name: str | None, *_: object) -> int:
    """Has the sandbox check each file that is attached."""
    if action == _ATTACH:
        try:
            sys.audit("sqlite3.connect", UNKNOWN if name is None else name)
        except PermissionError:
            return _DENY
    return _OK
