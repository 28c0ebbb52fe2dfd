"""Records what goes wrong in a step without ending it: a caught exception, or a NumPy warning."""

import ast
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ampcheck.hooks import line_events
from ampcheck.hooks.patching import Patches
from ampcheck.run.coverage import syntax_of
from ampcheck.run.record import Event
from ampcheck.run.refusals import comes_from_the_system
from ampcheck.run.watch.crash import crash_of
from ampcheck.run.watch.state import RunState

_CONTROL_FLOW = (StopIteration, StopAsyncIteration)


class CaughtErrors:
    """Adds caught exceptions and NumPy's floating-point errors to `Run.events`."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    def watch_numpy(self, patches: Patches) -> None:
        """Records NumPy's floating-point errors, except under the code's own `numpy.errstate`."""
        if numpy := sys.modules.get("numpy"):

            def calling_us() -> Any:
                return numpy.errstate(call=self._numpy, over="call", divide="call", invalid="call")

            patches.enter_context(calling_us())
            patches.in_new_threads(calling_us)

    def _numpy(self, what: str, flags: int) -> None:
        state = self._state
        step = state.step_or_before
        state.note_event(Event(kind="numpy", what=what, step=step, site=state.site()))

    def watch_exceptions(self, patches: Patches, files: Iterable[str]) -> None:
        """Records exceptions that pass through the user's code, by means of `sys.settrace`.

        Tracing slows all code down, so it is enabled only if one of `files` can catch an exception.
        """
        if any(map(_can_catch, files)):
            line_events.subscribe(patches, "exception", self._in_users_frame)

    def _in_users_frame(self, frame: FrameType, details: Any) -> None:
        _, error, traceback = details
        if not isinstance(error, Exception) or isinstance(error, _CONTROL_FLOW):
            return
        # Whether a file or a server can be reached does not depend on a dtype.
        if not comes_from_the_system(error):
            self._note_exception(error.with_traceback(traceback))

    def _note_exception(self, error: Exception) -> None:
        state = self._state
        crash = crash_of(error, state.device, state.step, state.module_names)
        state.note_event(
            Event(kind="exception", what=crash.kind, step=state.step, site=crash.site, crash=crash)
        )


def _can_catch(file: str) -> bool:
    """Whether the file has an `except` or a `suppress` around anything but imports."""
    for node in ast.walk(syntax_of(file)):
        if isinstance(node, ast.Try | ast.TryStar) and node.handlers:
            if not all(isinstance(each, ast.Import | ast.ImportFrom) for each in node.body):
                return True
        elif isinstance(node, ast.withitem) and "suppress" in ast.unparse(node.context_expr):
            return True
    return False
