"""The table of rules, and the sums that most rules need."""

from collections.abc import Callable

from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import Kernel

Rule = Callable[[Call], list[Kernel]]
RULES: dict[str, Rule] = {}
"""By the op's name, without the underscore of an in-place variant."""


def rule(names: str) -> Callable[[Rule], Rule]:
    """Makes a function the rule of the ops with these names, separated by spaces."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def device_bytes(operands: tuple[Operand, ...]) -> int:
    return sum(operand.bytes for operand in operands if not operand.on_host)


def all_bytes(call: Call) -> int:
    """Each input read once, and each result written once."""
    return device_bytes(call.inputs + call.outputs)


def largest(call: Call) -> Operand:
    return max(call.inputs + call.outputs, key=lambda operand: operand.elements)
