"""`WorkerResult`, which describes how a worker process ended."""

import pickle
import re
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ampcheck.drivers.processes.worker import RESULT, STACK
from ampcheck.hooks.sites import Site, site_among
from ampcheck.run.refusals import Refusal, as_possible_causes

_TAIL_BYTES = 1500
_TAIL_LINES = 6
_CURSOR_CODES = r"\x1b\[[0-9;?]*[A-Za-z]|\x08"
"""What progress bars print to colour a line and to go back in it."""


@dataclass(kw_only=True)
class WorkerResult:
    """What is known of one worker: its result, or how it died or where it hung."""

    folder: Path
    pid: int | None = None
    step: int | None = None
    is_done: bool = False
    may_use_querying_libraries: bool = True
    result: Any = None
    status: int | None = None
    """Its exit status, where it died without a result."""
    silent_for: float | None = None
    """The seconds after which it was given up."""
    longest_pause: float = 0.0
    output: str = ""
    """The last lines that it printed."""
    site: Site = field(default_factory=Site)
    """Where it was when it was given up."""
    refusals: list[Refusal] = field(default_factory=list)
    """What its sandbox refused, to any process of the run."""

    def read_result(self) -> None:
        self.result, self.is_done = pickle.loads((self.folder / RESULT).read_bytes()), True

    def read_traces(self, output: Path) -> None:
        with suppress(OSError), output.open("rb") as file:
            file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
            text = re.sub(_CURSOR_CODES, "", file.read().decode(errors="replace"))
            lines = filter(str.strip, text.splitlines())
            self.output = "\n".join(list(lines)[-_TAIL_LINES:])
        with suppress(OSError):
            stacks = (self.folder / STACK).read_text(errors="replace")
            main_thread = stacks.rpartition("(most recent call first)")[2]
            frames = re.findall(r'File "(.*)", line (\d+)', main_thread)
            self.site = site_among((file, int(line)) for file, line in frames)

    @property
    def death(self) -> str:
        assert self.status is not None
        if self.status >= 0:
            return f"exited with status {self.status}"
        name = signal.strsignal(-self.status)
        hint = ", as when memory runs out" if -self.status == signal.SIGKILL else ""
        return f"was ended by signal {-self.status} ({name}){hint}"

    @property
    def last_words(self) -> str:
        """What may explain why it ended too soon, as lines to append to a message."""
        output = f"\nIts last output:\n{self.output}" if self.output else ""
        return f"{output}\n{as_possible_causes(self.refusals)}" if self.refusals else output
