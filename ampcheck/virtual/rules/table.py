"""The table of rules, in which each op is looked up.

A rule takes a `Call` and then the op's arguments. It returns the results, or NotImplemented if the
CPU's kernel gives the same. A rule is written for an op's plain form, and also serves its in-place
and `out=` forms:

    @rule("trace.default")
    def _trace(call, matrix):
        return matrix.float().trace().to(call.dtype)
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF, Op, mutates, op_name, outputs_of, overloads, written
from ampcheck.virtual.state import VirtualGpu


class Call(NamedTuple):
    gpu: VirtualGpu
    op: Op
    """In its plain form, whichever form was called."""
    dtype: torch.dtype
    """That of the first input which the rule is for."""


Rule = Callable[..., Any]
_RULES: dict[Op, list[tuple[Rule, tuple[torch.dtype, ...] | None]]] = {}


def rule(
    ops: str | frozenset[Op], dtypes: tuple[torch.dtype, ...] | None = HALF
) -> Callable[[Rule], Rule]:
    """A decorator that registers a rule for these ops.

    The rule applies when an input has one of `dtypes`, or always if that is None. If an op has
    several rules, the one that was registered last is tried first.
    """

    def register(function: Rule) -> Rule:
        for op in overloads(ops) if isinstance(ops, str) else ops:
            _RULES.setdefault(op, []).insert(0, (function, dtypes))
        return function

    return register


def run_as_cuda(gpu: VirtualGpu, op: Op, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Runs any op on the virtual GPU. `tensors` are those among its arguments."""
    plain, rules = _rules_of(op)
    for function, dtypes in rules:
        found = [tensor.dtype for tensor in tensors if dtypes is None or tensor.dtype in dtypes]
        if dtypes is not None and not found:
            continue
        call = Call(gpu, plain, found[0] if found else torch.get_default_dtype())
        result = function(call, *args, **(kwargs if plain is op else inputs_among(op, kwargs)))
        if result is not NotImplemented:
            return result if plain is op else store(op, args, kwargs, result)
    return op(*args, **kwargs)


@cache
def _rules_of(op: Op) -> tuple[Op, list[tuple[Rule, tuple[torch.dtype, ...] | None]]]:
    """Returns the form of the op for which its rules are written, and those rules."""
    plain = op if op in _RULES else plain_form(op)
    return plain, _RULES.get(plain, [])


def _inputs(op: Op) -> list[tuple[str, str]]:
    arguments = private.schema_of(op).arguments
    return [(each.name, str(each.type)) for each in arguments if not each.is_out]


@cache
def plain_form(op: Op) -> Op:
    """Returns the out-of-place form of an in-place or `out=` op, and any other op unchanged."""
    if mutates(op) and op.namespace == "aten":
        for other in overloads(op_name(op).removesuffix("_")):
            if not mutates(other) and _inputs(other) == _inputs(op):
                return other
    return op


@cache
def _out_names(op: Op) -> frozenset[str]:
    return frozenset(each.name for each in private.schema_of(op).arguments if each.is_out)


def inputs_among(op: Op, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _out_names(op)}


def store(op: Op, args: Any, kwargs: Any, result: Any) -> Any:
    """Writes the plain form's result where `op` would have, and returns what `op` returns."""
    targets = written(op, args, kwargs)
    for target, values in zip(targets, outputs_of(result), strict=True):
        if target.shape != values.shape and _out_names(op):
            target.resize_(values.shape)
        if target.shape != values.shape or not torch.can_cast(values.dtype, target.dtype):
            return op(*args, **kwargs)  # It raises torch's own error.
        target.copy_(values)
    returned = targets[: len(private.schema_of(op).returns)]
    return returned[0] if len(returned) == 1 else tuple(returned) or None
