"""Notices that a script has left its training loop, before the line after the loop runs."""

import ast
from collections.abc import Callable
from types import FrameType
from typing import Any

from ampcheck.hooks import line_events
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import users_frames
from ampcheck.run.coverage import span, syntax_of


def call_after_the_loop(patches: Patches, action: Callable[[], object]) -> None:
    """Call it from inside a step.

    The training loop is the outermost of the user's loops that is running now. Where a library
    has the loop, it is the statement that calls the library, such as `trainer.train()`.
    """
    inside: dict[FrameType, range] = {}
    has_more_code = False
    for frame in users_frames():
        statements = _statements_around(frame)
        loops = [each for each in statements if isinstance(each, ast.For | ast.While)]
        if statements:
            inside[frame] = lines = span(loops[0] if loops else statements[-1])
            has_more_code |= any((line or 0) >= lines.stop for *_, line in frame.f_code.co_lines())
        if loops:
            break

    def on_line(frame: FrameType, details: Any) -> None:
        if frame in inside and frame.f_lineno not in inside[frame]:
            inside.clear()
            action()

    if has_more_code:
        line_events.subscribe(patches, "line", on_line)


def _statements_around(frame: FrameType) -> list[ast.stmt]:
    """Those of the frame's own function that hold its current line, the outermost first."""
    found: list[ast.stmt] = []
    for node in ast.walk(syntax_of(frame.f_code.co_filename)):
        if isinstance(node, ast.stmt) and frame.f_lineno in span(node):
            found = [] if isinstance(node, ast.FunctionDef) else [*found, node]
    return found
