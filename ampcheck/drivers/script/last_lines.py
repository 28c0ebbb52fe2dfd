"""Tells when a script has come to its last lines, which may upload its results.

Once two steps have been seen, those are the lines after the training loop. Until then, and in a
script that makes no step at all, the source has to show that no step can follow.
"""

import ast
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from inspect import getattr_static
from traceback import walk_tb
from types import FrameType
from typing import Any

from torch import nn

from ampcheck.hooks import events, line_events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_users, users_frames
from ampcheck.run.coverage import Function, called_name, span, syntax_of

_TRAINS = re.compile(r"(\w+_)?(fit|train|tune|learn)(_\w+)?|step|backward|run")
_CALLS_A_MODEL = re.compile(
    r"model|net|pipe(line)?|forward|generate|predict|evaluate|validate|test"
)
"""The names of the libraries' functions that may make a step. The user's own are read instead."""

Position = tuple[FrameType, int]
"""One of the user's frames, and the line at which it stands."""


class LastLines:
    """Follows one script through its training loop, or through its calls if it only `infers`.

    The training loop is the outermost of the user's loops that runs in two steps. Where a library
    has the loop, it is the statement that calls the library, such as `trainer.train()`.
    """

    def __init__(self, infers: bool = False) -> None:
        self._infers = infers
        self._has_model = self._has_stepped = self._have_begun = False
        self._first_frames: list[FrameType] = []
        self._loop: dict[FrameType, range] = {}
        """For each frame down to that of the loop, the lines that belong to the loop."""
        self._actions: list[Callable[[], object]] = []
        self._place = os.getpid(), threading.get_ident()
        self._known: dict[object, bool] = {}
        self.error: BaseException | None = None
        """The exception with which the script has left its loop, if it did so."""

    def watch_for_a_model(self, patches: Patches) -> None:
        """A script's start-up lasts at least until it makes an optimizer or computes."""

        def note_model(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._has_model = True
            return original(*args, **kwargs)

        for event in events.OPTIMIZER_MADE, events.AUTOCAST_ENTERED:
            event.subscribe(patches, HookOrder.STEPS, note_model)
        patches.wrap(*private.MODULE_CALL, note_model)

    def note_step(self) -> None:
        """Call it from inside each step."""
        if self._have_begun:  # They were not the last lines after all.
            self._have_begun, self._first_frames, self._loop = False, [], {}
        self._has_model = self._has_stepped = True
        if self._loop:
            return
        frames = users_frames()
        for frame in (each for each in frames if each in self._first_frames):
            statements = _statements_around(frame, frame.f_lineno)
            loops = [each for each in statements if isinstance(each, ast.For | ast.While)]
            if statements:
                self._loop[frame] = span(loops[0] if loops else statements[-1])
            if loops:
                break
        self._first_frames = [] if self._loop else frames

    @property
    def follow_the_loop(self) -> bool:
        """Whether the loop is known, and any code comes after it."""
        return any(
            (line or 0) >= lines.stop
            for frame, lines in self._loop.items()
            for *_, line in frame.f_code.co_lines()
        )

    def call_first(self, patches: Patches, action: Callable[[], object]) -> None:
        """Calls `action` before the first of the last lines runs. Tracing slows the script down."""
        if not self._actions:
            line_events.subscribe(patches, "line", self._on_line)
            line_events.subscribe(patches, "exception", self._on_exception)
        self._actions.append(action)

    def have_raised(self, error: BaseException) -> bool:
        """Whether the error comes from the last lines, so that it has cost no step."""
        traceback = walk_tb(error.__traceback__)
        positions = [each for each in traceback if is_users(each[0].f_code.co_filename)]
        loop = [line in self._loop[frame] for frame, line in positions if frame in self._loop]
        is_in_loop = bool(loop) and len(loop) == len(self._loop) and all(loop)
        return self._has_model and not is_in_loop and not self._may_step(positions)

    def _on_line(self, frame: FrameType, details: Any) -> None:
        if self._have_begun or (os.getpid(), threading.get_ident()) != self._place:
            return
        if self.error is not None and not self._is_unwinding(frame):
            self.error = None
        if self._loop:
            self._have_begun = frame in self._loop and frame.f_lineno not in self._loop[frame]
        elif self._has_model:
            self._have_begun = not self._may_step([(f, f.f_lineno) for f in users_frames()])
        if self._have_begun:
            for action in self._actions:
                action()

    def _is_unwinding(self, frame: FrameType) -> bool:
        """Python reports the line of a `with` that is being left before it sets the exception."""
        statements = _statements_around(frame, frame.f_lineno)
        return sys.exception() is self.error or any(
            isinstance(s, ast.With) for s in statements[-1:]
        )

    def _on_exception(self, frame: FrameType, details: Any) -> None:
        _, error, traceback = details
        is_own = (os.getpid(), threading.get_ident()) == self._place
        if is_own and not isinstance(error, StopIteration | GeneratorExit):
            self.error = error.with_traceback(traceback)

    def _may_step(self, positions: Sequence[Position]) -> bool:
        """Whether any code that can still run, in any of these frames, may make a step."""
        callees = [frame.f_code.co_name for frame, _ in positions[1:]]
        for (frame, line), callee in zip(positions, [*callees, None], strict=False):
            key = frame.f_code, line, callee, self._has_stepped
            if key not in self._known:
                self._known[key] = self._may_step_in(frame, line, callee)
            if self._known[key]:
                return True
        return not positions

    def _may_step_in(self, frame: FrameType, line: int, callee: str | None) -> bool:
        """`callee` names the user's function that this line is waiting for."""
        around = _statements_around(frame, line)
        if not around:
            return True
        if callee and not re.search(rf"\b{re.escape(callee)}\b", ast.unparse(around[-1])):
            return True  # A library has called back, and may be the one that trains.
        statements = _statements_after(_body_of(frame, line), around)
        variables = {**frame.f_globals, **frame.f_locals}
        models = {name for name, value in variables.items() if issubclass(type(value), nn.Module)}
        return self._has_step([*statements, *([] if callee else around[-1:])], models, set())

    def _has_step(self, statements: Sequence[ast.AST], models: set[str], seen: set[str]) -> bool:
        counts_calls = self._infers or not self._has_stepped
        for node in (node for statement in statements for node in ast.walk(statement)):
            name = node.id if isinstance(node, ast.Name) else ""
            if isinstance(node, ast.Call):
                name = called_name(node)
                is_own = isinstance(node.func, ast.Name) and name in self._functions
                is_a_model = counts_calls and (name in models or _CALLS_A_MODEL.fullmatch(name))
                is_known = not is_own and not ast.unparse(node.func).startswith("subprocess.")
                if is_known and (is_a_model or _TRAINS.fullmatch(name)):
                    return True
            if name in self._functions and name not in seen:
                seen.add(name)
                if self._has_step(self._functions[name], models, seen):
                    return True
        return False

    @cached_property
    def _functions(self) -> dict[str, list[ast.AST]]:
        """The user's functions and methods by name. A class stands for its `__init__`."""
        files = {getattr_static(each, "__file__", None) for each in list(sys.modules.values())}
        files |= {frame.f_code.co_filename for frame in (*users_frames(), *self._loop)}
        found: dict[str, list[ast.AST]] = defaultdict(list)
        for file in (each for each in files if isinstance(each, str) and is_users(each)):
            for node in ast.walk(syntax_of(file)):
                if isinstance(node, Function):
                    found[node.name].append(node)
                elif isinstance(node, ast.ClassDef):
                    methods = (each for each in node.body if isinstance(each, Function))
                    found[node.name] += [each for each in methods if each.name == "__init__"]
        return dict(found)


def _body_of(frame: FrameType, line: int) -> list[ast.stmt]:
    """Returns the statements of the frame's function or module, or none for a lambda's frame."""
    tree, name = syntax_of(frame.f_code.co_filename), frame.f_code.co_name
    if name == "<module>":
        return tree.body
    functions = (node for node in ast.walk(tree) if isinstance(node, Function))
    holding = [each for each in functions if each.name == name and line in span(each)]
    return holding[-1].body if holding else []


def _blocks_of(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    if not isinstance(statement, Function | ast.ClassDef):
        for name in "body", "orelse", "finalbody":
            yield getattr(statement, name, [])
        for branch in (*getattr(statement, "handlers", []), *getattr(statement, "cases", [])):
            yield branch.body


def _statements_around(frame: FrameType, line: int) -> list[ast.stmt]:
    """Returns the frame's own statements that hold the line, the outermost first."""
    found: list[ast.stmt] = []
    candidates = _body_of(frame, line)
    while holding := [each for each in candidates if line in span(each)]:
        found.append(holding[0])
        candidates = [each for block in _blocks_of(holding[0]) for each in block]
    return found


def _statements_after(body: list[ast.stmt], around: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields what can run after the innermost of the statements `around`, loops included."""
    blocks = [body]
    for statement in around:
        (block,) = (each for each in blocks if statement in each)
        later = block[block.index(statement) + 1 :]
        yield from (each for each in later if not isinstance(each, Function | ast.ClassDef))
        if isinstance(statement, ast.For | ast.While):
            yield statement
        elif isinstance(statement, ast.Try):
            yield from (
                each
                for each in (*statement.orelse, *statement.finalbody)
                if each.lineno > around[-1].lineno
            )
        blocks = list(_blocks_of(statement))
