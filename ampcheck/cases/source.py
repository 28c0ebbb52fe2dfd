"""Where a case comes from. Picklable, so that another process can load the same case."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ModuleSource:
    path: Path
    case_name: str | None = None
    """The name of one `Case` in the file, or None where the file itself is the case."""

    @property
    def name(self) -> str:
        return self.case_name or self.path.stem


@dataclass(frozen=True, kw_only=True)
class ScriptSource:
    path: Path
    arguments: tuple[str, ...] = ()
    module: str | None = None
    """The dotted name, for a script that is run as `python -m`."""

    @property
    def name(self) -> str:
        return self.path.stem


Source = ModuleSource | ScriptSource
