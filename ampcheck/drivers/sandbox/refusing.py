"""Raises the sandbox's refusals in Python, and keeps a script from retrying them for long."""

import errno
import sys
import threading
from collections.abc import Callable
from traceback import walk_stack
from types import TracebackType
from typing import Any, NoReturn

from ampcheck.drivers.sandbox import log
from ampcheck.drivers.sandbox.policy import Policy
from ampcheck.drivers.sandbox.redirection import real_files
from ampcheck.hooks.sites import Site, user_site
from ampcheck.run.refusals import Refusal, Subject

_MOST_IN_A_STEP = 1000
"""A main thread that has been refused this often without a step is retrying for ever."""
_LONGEST_PAUSE = 0.001


class Refused(PermissionError):
    """The script tried something that the sandbox does not allow."""


class Refuser:
    """Refuses on behalf of a policy, in one process."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.on_stuck: Callable[[Refused], object] = lambda error: None
        """Called from the main thread if the script retries without end."""
        self._in_this_step = 0
        self._is_about_to_retry = False

    def note(self, subject: Subject, action: str, site: Site | None = None) -> Refusal:
        refusal = Refusal(subject, action, (site or user_site()).plain)
        with real_files():
            log.note(self.policy, refusal)
        return refusal

    def refuse(self, subject: Subject, action: str) -> NoReturn:
        """`action` follows "did not let the script", as in "change /data/best.pt"."""
        error = Refused(errno.EPERM, self.note(subject, action).message)
        if _is_main_thread():
            self._in_this_step += 1
            self._is_about_to_retry = True
            if self._in_this_step > _MOST_IN_A_STEP:
                self.on_stuck(error.with_traceback(_traceback_to_here()))
        raise error

    def note_step(self) -> None:
        self._in_this_step, self._is_about_to_retry = 0, False

    def sleep(self, original: Any, seconds: float) -> None:
        """Shortens the pause after a refusal. Clients wait minutes for retries that cannot work."""
        if self._is_about_to_retry and _is_main_thread():
            self._is_about_to_retry, seconds = False, min(seconds, _LONGEST_PAUSE)
        original(seconds)


def _traceback_to_here() -> TracebackType | None:
    traceback = None
    for frame, line in walk_stack(sys._getframe()):
        traceback = TracebackType(traceback, frame, frame.f_lasti, line)
    return traceback


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
