"""The table of rules, and the byte counts that most rules need."""

from collections.abc import Callable

from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import Kernel

Rule = Callable[[Call], list[Kernel]]
RULES: dict[str, Rule] = {}
"""Maps an op's name, without an in-place variant's trailing underscore, to its rule."""


def rule(names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a rule for the ops with these space-separated names.

    @rule("trace")
    def _one_pass(call: Call) -> list[Kernel]:
        return [Stream(bytes=all_bytes(call))]
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def device_bytes(operands: tuple[Operand, ...]) -> int:
    return sum(operand.bytes for operand in operands if not operand.on_host)


def all_bytes(call: Call) -> int:
    """Returns the bytes moved if each input is read once and each result is written once."""
    return device_bytes(call.inputs + call.outputs)


def largest(call: Call) -> Operand:
    return max(call.inputs + call.outputs, key=lambda operand: operand.elements)
