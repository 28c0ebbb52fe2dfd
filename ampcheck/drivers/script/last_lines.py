"""Tells when a script has come to its last lines, which may upload its results.

Once two steps have been seen, those are the lines after the training loop, and any branch in it
that can only leave it. Until then, and in a script that makes no step at all, the source has to
show that no step can follow.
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
from typing import Any, NamedTuple

from torch import nn

from ampcheck.hooks import events, line_events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import call_user, is_users, users_frames
from ampcheck.run.coverage import Function, called_name, span, syntax_of

_TRAINS = re.compile(r"(\w+_)?(fit|train|tune|learn)(_\w+)?|step|backward|run")
_CALLS_A_MODEL = re.compile(
    r"model|net|pipe(line)?|forward|generate|predict|evaluate|validate|test"
)
"""The names of the libraries' functions that may make a step. The user's own are read instead."""
_EXITS = re.compile(r"(sys\.|os\._)?exit|quit")

Position = tuple[FrameType, int]
"""One of the user's frames, and the line at which it stands."""


class LastLines:
    """Follows one script through its training loop, or through its calls if it only `infers`.

    The training loop is the outermost of the user's loops that runs in two steps. Where a library
    has the loop, it is the statement that calls the library, such as `trainer.train()`. A loop that
    makes the optimizer and then holds both steps in one pass is a sweep, and does not count.
    """

    def __init__(self, infers: bool = False) -> None:
        self._infers = infers
        self._has_model = self._has_stepped = self._have_begun = False
        self._first_frames: list[FrameType] = []
        self._optimizer_made: dict[FrameType, int] = {}
        self._between_steps: set[Position] = set()
        """The lines that `_first_frames` have run since the first step."""
        self._files: set[str] = set()
        self._loop: dict[FrameType, range] = {}
        """For each frame down to that of the loop, the lines that belong to the loop."""
        self._actions: list[Callable[[], object]] = []
        self._place = os.getpid(), threading.get_ident()
        self._known: dict[object, bool] = {}
        self._outlooks: dict[object, tuple[bool, bool]] = {}
        self.error: BaseException | None = None
        """The exception with which the script has left its loop, if it did so."""

    def watch_for_a_model(self, patches: Patches) -> None:
        """Notes when the script makes an optimizer or computes, which ends its start-up."""

        def note_optimizer(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._actions:  # Only the tracing can tell a sweep from a training loop.
                self._optimizer_made = {frame: frame.f_lineno for frame in users_frames()}
            return note_model(original, *args, **kwargs)

        def note_model(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._has_model = True
            return original(*args, **kwargs)

        events.OPTIMIZER_MADE.subscribe(patches, HookOrder.STEPS, note_optimizer)
        events.AUTOCAST_ENTERED.subscribe(patches, HookOrder.STEPS, note_model)
        events.MODULE_CALLED.subscribe(patches, HookOrder.STEPS, note_model)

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
            loops = [loop for loop in loops if not self._is_a_sweep(frame, loop)]
            if statements:
                self._loop[frame] = span(loops[0] if loops else statements[-1])
            if loops:
                break
        self._first_frames = [] if self._loop else frames
        self._between_steps.clear()

    def _is_a_sweep(self, frame: FrameType, loop: ast.stmt) -> bool:
        has_come_round = (frame, loop.lineno) in self._between_steps
        return self._optimizer_made.get(frame) in span(loop) and not has_come_round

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
        if is_in_loop:
            return any(self._leaves_the_loop(*position) for position in positions)
        return self._has_model and not self._may_step(positions)

    def _on_line(self, frame: FrameType, details: Any) -> None:
        if self._have_begun or (os.getpid(), threading.get_ident()) != self._place:
            return
        if self.error is not None and not self._is_unwinding(frame):
            self.error = None
        if frame.f_code.co_filename not in self._files:  # A module is being imported.
            self._files.add(frame.f_code.co_filename)
            vars(self).pop("_functions", None)
            self._known.clear()
            self._outlooks.clear()
        if frame in self._first_frames:
            self._between_steps.add((frame, frame.f_lineno))
        if self._loop:
            is_outside = frame in self._loop and frame.f_lineno not in self._loop[frame]
            self._have_begun = is_outside or self._leaves_the_loop(frame, frame.f_lineno)
        else:
            self._have_begun = self._is_past_every_step(frame)
        if self._have_begun:
            for action in self._actions:
                action()

    def _is_past_every_step(self, frame: FrameType) -> bool:
        """It remembers its answers, since a start-up may run the same lines millions of times."""
        key = self._has_model, self._has_stepped, _stack_at(frame)
        if key not in self._known:
            positions = [(each, each.f_lineno) for each in users_frames()]
            is_judged = self._has_model or self._shows_its_training()
            self._known[key] = is_judged and not self._may_step(positions)
        return self._known[key]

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

    def _shows_its_training(self) -> bool:
        """Whether the script's source has a call that trains.

        If it has none, a library trains under some other name, and any line may be start-up.
        """
        for frame in users_frames()[:1]:
            if frame.f_code not in self._known:
                body = _without_definitions(_body_of(frame, frame.f_lineno))
                self._known[frame.f_code] = self._has_step(body, None, set())
            return self._known[frame.f_code]
        return False

    def _leaves_the_loop(self, frame: FrameType, line: int) -> bool:
        """Whether the line is in a branch that ends the training loop without another step."""
        is_loops_frame = frame is next(reversed(self._loop))
        lines = self._loop[frame] if is_loops_frame else None
        key = frame.f_code.co_filename, frame.f_code.co_name, line, lines
        if key not in self._known:
            around = _statements_around(frame, line)
            way = _way_on(_body_of(frame, line), around)
            left = [each for each in around[:-1] if each not in way.statements]
            is_left = any(isinstance(s, ast.For | ast.While) and span(s) == lines for s in left)
            ahead = [*way.statements, *around[-1:]]
            if is_left and lines:
                ahead = [each for each in ahead if each.lineno in lines]
            self._known[key] = (way.exits or is_left) and not self._has_step(
                ahead, self._models_in(frame), set()
            )
        return self._known[key]

    def _may_step(self, positions: Sequence[Position]) -> bool:
        """Whether any code that can still run, in any of these frames, may make a step."""
        callees = [*(frame.f_code.co_name for frame, _ in positions[1:]), None]
        may_step = not positions
        for (frame, line), callee in zip(positions, callees, strict=False):
            key = frame.f_code, line, callee, self._has_stepped
            if key not in self._outlooks:
                self._outlooks[key] = self._outlook(frame, line, callee)
            steps, exits = self._outlooks[key]
            may_step = steps or (may_step and not exits)  # After an exit, no caller goes on.
        return may_step

    def _outlook(self, frame: FrameType, line: int, callee: str | None) -> tuple[bool, bool]:
        """Returns whether the frame may still step, and whether it is sure to exit the script.

        `callee` names the user's function that this line is waiting for.
        """
        around = _statements_around(frame, line)
        if not around:
            return True, False
        if callee and not re.search(rf"\b{re.escape(callee)}\b", ast.unparse(around[-1])):
            return True, False  # A library has called back, and may be the one that trains.
        way = _way_on(_body_of(frame, line), around)
        ahead = [*way.statements, *([] if callee else around[-1:])]
        return self._has_step(ahead, self._models_in(frame), set()), way.exits

    def _models_in(self, frame: FrameType) -> set[str] | None:
        """Returns the names of the frame's modules, or None if calling one is no step."""
        if self._has_stepped and not self._infers:
            return None
        variables = {**frame.f_globals, **frame.f_locals}
        return {name for name, value in variables.items() if issubclass(type(value), nn.Module)}

    def _has_step(
        self, statements: Sequence[ast.AST], models: set[str] | None, seen: set[str]
    ) -> bool:
        for node in (node for statement in statements for node in ast.walk(statement)):
            name = node.id if isinstance(node, ast.Name) else ""
            if isinstance(node, ast.Call):
                name = called_name(node)
                is_own = isinstance(node.func, ast.Name) and name in self._functions
                is_a_model = models is not None and (
                    name in models or _CALLS_A_MODEL.fullmatch(name)
                )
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


def _stack_at(frame: FrameType | None) -> tuple[int, ...]:
    """Identifies where each frame stands. Line numbers and the hashes of code would be slow."""
    found: list[int] = []
    while frame is not None and frame.f_code is not call_user.__code__:
        found += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(found)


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


class _WayOn(NamedTuple):
    """What a frame can still run after one of its statements."""

    statements: list[ast.stmt]
    """A loop is among them if it can come round again."""
    exits: bool
    """Whether they are sure to end the script."""


def _way_on(body: list[ast.stmt], around: list[ast.stmt]) -> _WayOn:
    """Follows the code outwards from the innermost of the statements `around`."""
    found: list[ast.stmt] = []
    jump: ast.stmt | None = None
    for depth, statement in reversed(list(enumerate(around))):
        if isinstance(statement, ast.For | ast.While):
            if jump is None:
                found.append(statement)
            elif isinstance(jump, ast.Break):
                jump = None
        elif isinstance(statement, ast.Try):
            tail = statement.finalbody if jump else [*statement.orelse, *statement.finalbody]
            found += [each for each in tail if each.lineno > around[-1].lineno]
        blocks = _blocks_of(around[depth - 1]) if depth else [body]
        (block,) = (each for each in blocks if statement in each)
        for later in _without_definitions(block[block.index(statement) + 1 :]):
            if jump is not None:
                break
            if _is_a_jump(later) and not any(map(_may_branch_off, [around[-1], *found])):
                jump = later
            found.append(later)
    return _WayOn(found, exits=isinstance(jump, ast.Expr))


def _without_definitions(statements: list[ast.stmt]) -> list[ast.stmt]:
    return [each for each in statements if not isinstance(each, Function | ast.ClassDef)]


def _is_a_jump(statement: ast.stmt) -> bool:
    """Whether it is `break`, `return` or a call that ends the script."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _EXITS.fullmatch(ast.unparse(statement.value.func)) is not None
    return isinstance(statement, ast.Break | ast.Return)


def _may_branch_off(statement: ast.stmt) -> bool:
    """Whether the statement that follows this one may never be reached."""
    jumps = ast.Break | ast.Continue | ast.Return
    return any(isinstance(node, jumps) for node in ast.walk(statement))
