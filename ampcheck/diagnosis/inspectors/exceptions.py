"""Sees the exceptions that the user's own code catches."""

import sys
from types import FrameType
from typing import Any

from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sites import is_users
from ampcheck.records.run import Crash
from ampcheck.watch.crash import crash_of
from ampcheck.watch.inspection import Inspector
from ampcheck.watch.state import RunState


class Exceptions(Inspector):
    """Lists each exception that reaches one of the user's frames, by Python's tracing."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._raised: list[Crash] = []

    def install(self, patches: Patches) -> None:
        patches.callback(sys.settrace, sys.gettrace())
        sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, details: Any) -> Any:
        frame.f_trace_lines = False
        if event == "exception" and self.is_active and not issubclass(details[0], StopIteration):
            state, error = self.state, details[1].with_traceback(details[2])
            self._raised.append(crash_of(error, state.device, state.step, state.module_names))
        return self._trace if is_users(frame.f_code.co_filename) else None

    def result(self) -> list[Crash]:
        return self._raised
