"""Describes where a case comes from, so that another process can load the same case."""

import linecache
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from ampcheck.cases.case import Case
from ampcheck.cases.launchers import AS_A_RANK


@dataclass(frozen=True, kw_only=True)
class ModuleSource:
    """A model module, or one `Case` in it."""

    path: Path
    case_name: str | None = None
    """The name of a `Case` in the file, or None if the module itself is the case."""
    functions: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of the case's functions, as they were when it was collected."""

    @property
    def name(self) -> str:
        return self.case_name or self.path.stem

    @property
    def location(self) -> tuple[str, int]:
        """The line for findings about the whole step: that of `make_model`, or of the `Case`."""
        word = re.escape(self.case_name or "make_model")
        lines = enumerate(linecache.getlines(str(self.path)), 1)
        named = (number for number, line in lines if re.search(rf"^[^#]*\b{word}\b", line))
        return str(self.path), next(named, 1)


@dataclass(frozen=True, kw_only=True)
class ScriptSource:
    """A training script with its arguments."""

    path: Path
    arguments: tuple[str, ...] = ()
    module: str | None = None
    """The dotted name, for a script that is run as `python -m`."""
    command: tuple[str, ...] = ()
    """All that the user typed, if a launcher or variables stand before the script."""
    variables: tuple[tuple[str, str], ...] = ()
    """The environment variables that this command sets."""
    ranks: int | None = None
    """How many processes its launcher starts."""
    rank_option: str | None = None
    """The option by which its launcher tells it its local rank."""
    stub: Path | None = None
    """The console script to execute, which calls a function in `path`."""
    package: Path | None = None
    """The installed package that it belongs to, whose lines are then the user's own."""
    typed_path: str | None = field(default=None, compare=False)
    """The path as the user spelled it, which Python puts in `sys.argv`."""
    functions: ClassVar[frozenset[str]] = frozenset()

    @property
    def case_name(self) -> str | None:
        """What a test's id needs, besides the file, to start the script again."""
        return shlex.join(self.command or self.arguments) or None

    def with_arguments(self, more: tuple[str, ...]) -> Self:
        command = (*self.command, *more) if self.command else ()
        return replace(self, arguments=(*self.arguments, *more), command=command)

    def as_if_from_torchrun(self) -> Self:
        variables = AS_A_RANK | dict(self.variables)
        return replace(self, variables=tuple(variables.items()))

    @property
    def is_from_torchrun(self) -> bool:
        """torchrun sets the variables of a rank even if there is only one."""
        return AS_A_RANK.keys() <= dict(self.variables).keys()

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def location(self) -> tuple[str, int]:
        return str(self.path), 1


@dataclass(frozen=True, kw_only=True)
class LiveSource:
    """A case that exists only in this process, such as one that is created in a notebook."""

    case: Case
    path: Path
    """A stand-in path for the case.

    Relative paths in its settings start from this path's folder.
    """
    location: tuple[str | None, int | None] = (None, None)
    """The line that called `ampcheck.check`."""

    @property
    def name(self) -> str:
        return self.case.name

    @property
    def functions(self) -> frozenset[str]:
        return self.case.functions


CaseSource = ModuleSource | LiveSource
"""A source that provides the functions of a `Case`, which a script does not."""
Source = CaseSource | ScriptSource
