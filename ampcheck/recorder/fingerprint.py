"""A digest of the code and the settings with which a module computes.

A replay that no longer shows a fault proves a fix only if this has changed. Otherwise the fault
depended on something that was not saved, and an edit elsewhere has nothing to do with it.
"""

import ast
import copy
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ampcheck.hooks import private
from ampcheck.hooks.sites import is_users
from ampcheck.recorder.models import Models, named_modules
from ampcheck.recorder.shards import precision_of
from ampcheck.recorder.state import SCALARS
from ampcheck.recorder.tape import Pass
from ampcheck.recorder.values import container_of, parts_of
from ampcheck.run.coverage import Function, called_name, syntax_of

_LOGGING = ("print", "log", "debug", "info", "warn", "warning", "write")
_WRAPPING_LIBRARIES = ("torch", "deepspeed")


def fingerprint(
    models: Models,
    passes: list[Pass],
    scalars: Mapping[str, Mapping[str, Any]],
    changing: Mapping[str, Any],
) -> str:
    """Returns the digest of the modules and the compiled functions that these passes call.

    `scalars` holds each model's attributes at its first call. `changing` holds the globals that
    training changes, by their module, which are left out.
    """
    walk, facts = _Walk(changing), list[object]()
    calls = [call for each in passes for call in each.tape.leading_to(each.slot)]
    roots = [call.function() for call in calls if call.is_of_a_model]
    for call in (each for each in calls if each.is_compiled):
        facts += walk.facts_of(call.function())
        roots += [models[key] for key in scalars]
    for root in dict.fromkeys(roots):
        key = models.key_of(root)
        path = models.path_of(key, root)
        own = scalars.get(key, {}).items()
        facts += [(n, v) for n, v in own if n.startswith(path) and not n.endswith("training")]
        facts.append(precision_of(models[key]))
        for name, module in dict(named_modules(root)).items():
            kinds = [kind for kind in type(module).__mro__ if "FSDP" not in kind.__name__]
            hooks = [hook for table in private.hook_tables(module) for hook in table.values()]
            facts += [name, kinds[0].__name__, type(vars(module).get("forward")).__name__]
            facts += [fact for each in (*kinds, *hooks) for fact in walk.facts_of(each)]
            facts += _configuration_of(module)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _configuration_of(module: nn.Module) -> list[tuple[str, str]]:
    config = vars(module).get("config")
    fields = parts_of(config).fields if container_of(type(config)) is not None else {}
    return sorted((name, repr(value)) for name, value in fields.items() if type(value) in SCALARS)


class _Walk:
    """Goes from a class to its methods, and on to the functions and constants that they name."""

    def __init__(self, changing: Mapping[str, Any]) -> None:
        self._changing = changing
        self._seen: set[int] = set()

    def facts_of(self, thing: Any) -> Iterator[object]:
        thing = inspect.unwrap(thing) if callable(thing) else thing
        if not isinstance(thing, type | FunctionType) or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if str(thing.__module__).partition(".")[0] in _WRAPPING_LIBRARIES:
            return
        if isinstance(thing, type):
            for member in vars(thing).values():
                yield from self.facts_of(member)
            return
        yield _source_of(thing.__code__)
        if is_users(thing.__code__.co_filename):
            yield from self._named_in(names_in(thing.__code__), thing.__globals__)

    def _named_in(self, names: list[str], variables: dict[str, Any]) -> Iterator[object]:
        changing = self._changing.get(str(variables.get("__name__")), ())
        for name in (each for each in names if each in variables and each not in changing):
            value = variables[name]
            if type(value) in SCALARS:
                yield name, value
            elif not isinstance(value, ModuleType):
                yield from self.facts_of(value)
            elif id(value) not in self._seen and is_users(vars(value).get("__file__") or "<>"):
                self._seen.add(id(value))
                yield from self._named_in(names, vars(value))


def names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return sorted({*code.co_names, *(name for each in inner for name in names_in(each))})


def _source_of(code: CodeType) -> str:
    """Returns a function's source, without its comments, its docstring and its logging."""
    node = _functions_in(syntax_of(code.co_filename)).get(code.co_firstlineno)
    return ast.unparse(_WithoutLogging().visit(copy.deepcopy(node))) if node else code.co_name


@lru_cache(maxsize=16)
def _functions_in(tree: ast.Module) -> dict[int, ast.AST]:
    """By the line at which their code begins, which is that of the first decorator."""
    functions = (node for node in ast.walk(tree) if isinstance(node, Function | ast.Lambda))
    return {min(n.lineno for n in (f, *getattr(f, "decorator_list", ()))): f for f in functions}


class _WithoutLogging(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_logging = isinstance(node.value, ast.Call) and called_name(node.value) in _LOGGING
        return None if is_logging or isinstance(node.value, ast.Constant) else node
