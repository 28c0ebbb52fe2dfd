"""Finds the line of the user's code, and the module, in which something happens."""

import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Literal

import torch
from torch import nn

from ampcheck.hooks import private
from ampcheck.installed import is_installed

_OURS = (Path(__file__).parents[1], Path(torch.__file__).parent)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MODULE_CALL = getattr(*private.MODULE_CALL).__code__
_TYPED = ("<stdin>", "<python-input", "<ipython-input")
"""The file names that Python and IPython give to code typed at their prompts."""
_RUNNERS = {"_pytest", "pluggy", "pytest", "xdist", "execnet", "hypothesis", "pytest_benchmark"}
_users_packages: set[Path] = set()


@dataclass(frozen=True, kw_only=True)
class Site:
    """A location in the user's code: their line, the library line it called, and the module.

    Any field may be unknown. `str(site)` gives the user's line, such as "model.py:41".
    """

    file: str | None = None
    line: int | None = None
    library_file: str | None = None
    library_line: int | None = None
    module: str | None = None

    @property
    def plain(self) -> "Site":
        """This site with the root module, whose name is "", replaced by None."""
        return replace(self, module=self.module or None)

    @property
    def in_full(self) -> str:
        """The library line and module if there is a library line, and otherwise the user's line.

        All ops inside one library call share the same user line, which cannot tell them apart.
        """
        if self.library_file is None:
            return str(self)
        module = f" of {self.module}" if self.module else ""
        return f"{Path(self.library_file).name}:{self.library_line}{module}"

    def as_fields(self) -> dict[str, Any]:
        """Returns the fields as keyword arguments for a `Finding`."""
        return asdict(self.plain)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else "an unknown line"


@cache
def _owner(filename: str) -> Literal["user", "library", "machinery", "runner"]:
    path = Path(filename)
    if filename.startswith(_TYPED):
        return "user"
    if filename.startswith("<") or any(path.is_relative_to(folder) for folder in _OURS):
        return "machinery"
    if any(map(path.is_relative_to, _users_packages)):
        return "user"
    if is_installed(path):
        return "runner" if _RUNNERS & set(path.parts) else "library"
    return "machinery" if path.is_relative_to(_STANDARD_LIBRARY) else "user"


def count_as_users(package: Path) -> None:
    """Makes an installed package the user's own code, because they have asked to check it."""
    _users_packages.add(package)
    _owner.cache_clear()


def is_users(filename: str) -> bool:
    return _owner(filename) == "user"


def is_machinery(filename: str) -> bool:
    """Whether the file belongs to torch, ampcheck or Python's standard library."""
    return _owner(filename) == "machinery"


def call_user(function: Any, *args: Any) -> Any:
    """Calls the user's function.

    The search for a site stops at this frame and ignores its callers.
    """
    return function(*args)


class ExitCalled(Exception):
    """Replaces the SystemExit from a case's function, so that `sys.exit` cannot end the checks."""


def call_case(function: Any, *args: Any) -> Any:
    """Calls one of a case's functions, and turns `sys.exit` into an `ExitCalled` error."""
    try:
        return call_user(function, *args)
    except SystemExit as stop:
        error = ExitCalled(f"The code calls sys.exit({stop.code!r}).")
        raise error.with_traceback(stop.__traceback__) from None


def _site(
    frames: Iterable[FrameType], names: Mapping[int, str], line_of: Callable[[FrameType], int]
) -> Site:
    """Returns the innermost user line, library line and module. `frames` go from inner to outer."""
    found: dict[str, Any] = {}
    for frame in frames:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if code is call_user.__code__ or owner == "runner":
            break
        if code is _MODULE_CALL and "module" not in found:
            if (name := names.get(id(frame.f_locals["self"]))) is not None:
                found["module"] = name
        elif owner == "machinery":
            continue
        elif owner == "user" and "file" not in found:
            found |= {"file": code.co_filename, "line": line_of(frame)}
        elif owner == "library" and not {"file", "library_file"} & found.keys():
            found |= {"library_file": code.co_filename, "library_line": line_of(frame)}
        if "file" in found and ("module" in found or not names):
            break
    return Site(**found)


def _stack() -> Iterator[FrameType]:
    """Unlike `traceback.walk_stack`, it reads no line numbers, which Python has to decode."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames() -> list[FrameType]:
    """The running frames of a script or a case. They keep their variables after they return."""
    frames = []
    for frame in _stack():
        if frame.f_code is call_user.__code__:
            break
        if is_users(frame.f_code.co_filename):
            frames.append(frame)
    return frames[::-1]


def stack_as_text(only_libraries: bool = False) -> tuple[str, ...]:
    """Describes the running code, from the inside out, in a way that moving a line does not change.

    A frame of the user's is the text of its line, and one of a library the name of its function.
    """
    found = []
    for frame in _stack():
        code = frame.f_code
        if code is call_user.__code__:
            break
        if _owner(code.co_filename) == "library":
            found.append(code.co_qualname)
        elif is_users(code.co_filename) and not only_libraries:
            found.append(linecache.getline(code.co_filename, frame.f_lineno).strip())
    return tuple(found)


def module_names(model: nn.Module) -> dict[int, str]:
    """Maps the `id` of each module in the model to its qualified name."""
    return {id(module): name for name, module in model.named_modules()}


def user_site(names: Mapping[int, str] | None = None) -> Site:
    """Returns the site of the code that is running now. `names` comes from `module_names`."""
    return _site(_stack(), names or {}, attrgetter("f_lineno"))


def site_of_error(error: BaseException, names: Mapping[int, str] | None = None) -> Site:
    """Returns the site at which the error was raised. `names` comes from `module_names`."""
    entries = list(traceback.walk_tb(error.__traceback__))
    frames = [frame for frame, _ in reversed(entries)]
    return _site(frames, names or {}, dict(entries).__getitem__)


def traceback_to(frame: FrameType) -> TracebackType | None:
    """Returns the traceback of an exception that would be raised in this running frame."""
    found = None
    for outer, line in traceback.walk_stack(frame):
        if outer.f_code is call_user.__code__:
            break
        found = TracebackType(found, outer, outer.f_lasti, line)
    return found


def users_traceback(error: BaseException, with_machinery: bool = False) -> str:
    """Formats the error's traceback, by default with only the user's and libraries' frames.

    `with_machinery` keeps the others too, such as those of ampcheck and torch.
    """
    frames = traceback.extract_tb(error.__traceback__)
    shown = [f for f in frames if with_machinery or _owner(f.filename) in ("user", "library")]
    return "".join(traceback.format_list(shown)).rstrip()


def site_among(lines: Iterable[tuple[str, int]]) -> Site:
    """Returns the first of these (file, line) pairs that is in the user's code."""
    return next((Site(file=f, line=line) for f, line in lines if _owner(f) == "user"), Site())


def site_of_function(function: Any) -> Site:
    """Returns where a user's function is defined, or an empty site for any other function."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    if code is None or _owner(code.co_filename) != "user":
        return Site()
    return Site(file=code.co_filename, line=code.co_firstlineno)


def last_line_of(function: Any) -> Site:
    """Returns the site of a function's last line, in the user's code or in a library."""
    code = inspect.unwrap(function).__code__
    line = max(line for _, _, line in code.co_lines() if line is not None)
    if _owner(code.co_filename) == "user":
        return Site(file=code.co_filename, line=line)
    return replace(user_site(), library_file=code.co_filename, library_line=line)
