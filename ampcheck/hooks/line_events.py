"""Tells subscribers of each line that the user's own code runs, and each exception that it meets.

Python has room for one trace function, so all subscribers share this one. It slows every call
down, and is installed only while there is a subscriber:

    line_events.subscribe(patches, "line", lambda frame, details: print(frame.f_lineno))
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_users, users_frames

Subscriber = Callable[[FrameType, Any], None]
"""Called with the frame, and with the details that `sys.settrace` gives."""

_subscribers: dict[str, list[Subscriber]] = {"line": [], "exception": []}
_installed = Patches()
_is_users: dict[str, bool] = {}


def subscribe(patches: Patches, event: Literal["line", "exception"], call: Subscriber) -> None:
    """The subscription covers the frames that are running already, and ends with `patches`."""
    if not any(_subscribers.values()):
        _installed.callback(sys.settrace, sys.gettrace())
        _installed.callback(threading.settrace, threading.gettrace())
        sys.settrace(_on_call)
        threading.settrace(_on_call)
    _subscribers[event] = [*_subscribers[event], call]
    patches.callback(_unsubscribe, event, call)
    for frame in users_frames():
        frame.f_trace = _on_call(frame, "call", None)


def _unsubscribe(event: str, call: Subscriber) -> None:
    _subscribers[event] = [each for each in _subscribers[event] if each is not call]
    if not any(_subscribers.values()):
        _installed.close()


def _on_call(frame: FrameType, event: str, details: Any) -> Any:
    file = frame.f_code.co_filename
    if (is_wanted := _is_users.get(file)) is None:
        is_wanted = _is_users[file] = is_users(file)
    if not is_wanted:
        return None
    frame.f_trace_lines = bool(_subscribers["line"])
    return _in_users_frame


def _in_users_frame(frame: FrameType, event: str, details: Any) -> Any:
    for call in _subscribers.get(event, ()):
        call(frame, details)
    return _in_users_frame
