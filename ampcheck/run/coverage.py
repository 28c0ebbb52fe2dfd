"""What a run reached of the user's code, and which tensor code it left out.

The source is only read, so "tensor code" is a judgement by names: a call of a torch function, of a
tensor's method or of a module. Code that only runs after an error does not count.
"""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from io import IOBase
from logging import Logger
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ampcheck.cases.case import Case
from ampcheck.hooks.sites import Site
from ampcheck.run.refusals import Refusal

Line = tuple[str, int]
Function = ast.FunctionDef | ast.AsyncFunctionDef

_EVERYDAY_TYPES = (str, list, dict, set, Path, IOBase, Logger)
_TENSOR_METHODS = (set(dir(Tensor)) - {name for kind in _EVERYDAY_TYPES for name in dir(kind)}) - {
    "item",
    "size",
    "dim",
    "numel",
    "type",
    "to",
    "cuda",
    "cpu",
    "detach",
    "new",
    "resize",
}
_RUN_A_MODEL = {"model", "autocast", "evaluate", "validate", "test", "predict", "generate"}
_TORCH_NAMES = ("torch", "F", "nn")
_HOUSEKEEPING = (
    "cuda",
    "backends",
    "distributed",
    "utils",
    "init",
    "profiler",
    "optim",
    "jit",
    "_C",
)
_NOT_ARITHMETIC = ("set_", "get_", "is_", "use_", "manual_seed", "device", "save", "compile")


class CutOff(NamedTuple):
    """Why a script's trial did not go on as far as it could have."""

    message: str
    site: Site
    refusal: Refusal | None = None
    """The refusal that the message tells of."""


@dataclass(kw_only=True)
class Coverage:
    """What one run reached. Only the runs that are judged record it."""

    lines: set[Line] = field(default_factory=set)
    """The user's lines that ran before the first step."""
    training_lines: set[Line] = field(default_factory=set)
    """Those that ran, or were running, from the first step on."""
    module_names: set[str] = field(default_factory=set)
    """The attributes and variables that hold a module, so that calling one is tensor code."""
    uncalled_modules: list[str] = field(default_factory=list)
    idle_optimizers: list[Site] = field(default_factory=list)
    """Where each optimizer that never stepped was made."""
    cut_off: CutOff | None = None
    refusals: list[Refusal] = field(default_factory=list)
    """What the sandbox kept a script from doing. It is recorded for every run."""


class Unreached(NamedTuple):
    """A function or a block of statements that holds tensor code, and never ran."""

    file: str
    lines: tuple[int, ...]
    """Its first line, and then those with tensor code."""
    function: str | None = None
    is_set_up: bool = False
    """Whether it stands before the training loop, where it is mostly an option that is off."""


def unreached(runs: Sequence[Coverage], whole_file: str | None = None) -> list[Unreached]:
    """The tensor code that none of the runs reached, in the files that took part in training.

    A function that nothing calls counts only in `whole_file`, which is the case's own.
    """
    search = _Search(runs)
    files = {file for run in runs for file, _ in run.training_lines} | {whole_file or ""}
    found: list[Unreached] = []
    for file in sorted(files, key=lambda file: (file != whole_file, file)):
        found += search.in_file(file)
        if file == whole_file:
            found += search.never_named(file)
    found.sort(key=lambda each: each.is_set_up)
    firsts = {(each.file, each.lines): each for each in reversed(found)}
    return [each for each in dict.fromkeys(found) if firsts[each.file, each.lines] == each]


def syntax_of(file: str) -> ast.Module:
    """An empty module, where the source cannot be read."""
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # A notebook's cell may hold more than Python.
        return ast.parse("")


def span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


class _Search:
    def __init__(self, runs: Sequence[Coverage]) -> None:
        self._training = set().union(*(run.training_lines for run in runs))
        self._reached = self._training.union(*(run.lines for run in runs))
        self._models = _RUN_A_MODEL.union(*(run.module_names for run in runs))

    def in_file(self, file: str) -> Iterator[Unreached]:
        tree = syntax_of(file)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | Function) and self._takes_part(file, node):
                yield from self._in_block(file, node.body, min(self._lines_in_training(file, node)))
            elif isinstance(node, ast.ClassDef):
                methods = [each for each in node.body if isinstance(each, Function)]
                if any(self._takes_part(file, method) for method in methods):
                    for method in filter(_is_traceable, methods):
                        yield from self._if_never_run(file, method)

    def never_named(self, file: str) -> Iterator[Unreached]:
        tree = syntax_of(file)
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        named |= {each.name for each in fields(Case)}  # ampcheck calls these, in various runs.
        functions = {node.name: node for node in tree.body if isinstance(node, Function)}
        for name, function in functions.items():
            if name not in named and not name.startswith("test_"):
                yield from self._if_never_run(file, function)

    def _takes_part(self, file: str, scope: ast.Module | Function) -> bool:
        return any(self._lines_in_training(file, scope))

    def _lines_in_training(self, file: str, scope: ast.Module | Function) -> Iterator[int]:
        own = (each for each in scope.body if not isinstance(each, Function | ast.ClassDef))
        return (line for each in own for line in span(each) if (file, line) in self._training)

    def _has_run(self, file: str, statement: ast.stmt) -> bool:
        return any((file, line) in self._reached for line in span(statement))

    def _in_block(self, file: str, block: list[ast.stmt], loop_start: int) -> Iterator[Unreached]:
        statements = [each for each in block if not isinstance(each, Function | ast.ClassDef)]
        skipped = [each for each in statements if not self._has_run(file, each)]
        for statement in statements:
            if statement not in skipped:
                for name in "body", "orelse", "finalbody":
                    yield from self._in_block(file, getattr(statement, name, []), loop_start)
                for case in getattr(statement, "cases", []):
                    yield from self._in_block(file, case.body, loop_start)
        if not skipped or isinstance(skipped[-1], ast.Raise):
            return
        is_set_up = skipped[-1].lineno < loop_start
        if lines := self._tensor_lines(skipped):
            yield Unreached(file, lines, is_set_up=is_set_up)
        for name in sorted({called_name(node) for node in _calls(skipped)} - {""}):
            yield from (each._replace(is_set_up=is_set_up) for each in self._functions_called(name))

    def _functions_called(self, name: str) -> Iterator[Unreached]:
        for file in self._files_that_define.get(name, ()):
            functions = (node for node in syntax_of(file).body if isinstance(node, Function))
            for latest in [each for each in functions if each.name == name][-1:]:
                yield from self._if_never_run(file, latest)

    @cached_property
    def _files_that_define(self) -> dict[str, list[str]]:
        """By function name. A project may have hundreds of files, too many to parse them all."""
        found = defaultdict(list)
        for file in sorted({file for file, _ in self._reached}):
            for name in re.findall(r"^def (\w+)", "".join(linecache.getlines(file)), flags=re.M):
                found[name].append(file)
        return found

    def _if_never_run(self, file: str, function: Function) -> Iterator[Unreached]:
        has_run = any(self._has_run(file, statement) for statement in function.body)
        if not has_run and (lines := self._tensor_lines(function.body)):
            yield Unreached(file, (function.lineno, *lines), function.name)

    def _tensor_lines(self, statements: list[ast.stmt]) -> tuple[int, ...]:
        lines = {call.lineno for call in _calls(statements) if self._is_tensor_code(call)}
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
                lines.add(node.lineno)
        return tuple(sorted(lines))

    def _is_tensor_code(self, call: ast.Call) -> bool:
        name, path = called_name(call), ast.unparse(call.func).split(".")
        if name in self._models:
            return True
        if path[0] in _TORCH_NAMES and all(map(str.isidentifier, path)):
            is_housekeeping = any(part in _HOUSEKEEPING for part in path[:-1])
            return name.islower() and not (is_housekeeping or name.startswith(_NOT_ARITHMETIC))
        is_pythons = path[0] in ("math", "np", "numpy", "random", "os", "time")
        return len(path) > 1 and name in _TENSOR_METHODS and not is_pythons


def _calls(statements: list[ast.stmt]) -> Iterator[ast.Call]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return (node for node in nodes if isinstance(node, ast.Call))


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _is_traceable(method: Function) -> bool:
    """A GPU runs `backward` in a thread of its own, and a loader's worker runs `__getitem__`."""
    return method.name != "backward" and not method.name.startswith("__")
