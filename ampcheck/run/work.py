"""Counts the work of a run's ops, so that it can plan alike on every machine."""

from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from ampcheck.hooks.ops import PLAIN_VIEWS, Op, OpMode, outputs_of, overloads, pass_on, tensors_in

_SECONDS_AN_OP, _SECONDS_AN_ELEMENT, _SECONDS_A_FLOP = 100e-6, 0.5e-9, 1 / 40e9
"""Round figures for one core under the virtual GPU. They only set how far a `budget` goes."""
_ATTENTION = overloads(
    "_scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward"
)


def nominal_seconds(ops: float, elements: float = 0, flops: float = 0) -> float:
    """Returns the time that this much work is taken to need, whatever the machine."""
    return ops * _SECONDS_AN_OP + elements * _SECONDS_AN_ELEMENT + flops * _SECONDS_A_FLOP


class WorkMeter(OpMode):
    """Adds up the nominal seconds of every op."""

    seconds = 0.0

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = pass_on(op, args, kwargs)
        if op in PLAIN_VIEWS:
            self.seconds += _SECONDS_AN_OP / 4
            return result
        tensors = tensors_in(args) + outputs_of(result)
        elements = sum(tensor.numel() for tensor in tensors)
        self.seconds += nominal_seconds(1, elements, _flops(op, args, kwargs, result))
        return result


def _flops(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> float:
    if op in _ATTENTION:
        queries: Tensor = args[0]
        return 4.0 * queries.numel() * args[2].shape[-2]
    formula = flop_registry.get(op.overloadpacket)
    # torch's formulas are for dense tensors, and for the arguments of the default overload.
    if formula is None or op is not op.overloadpacket.default:
        return 0.0
    is_dense = not any(tensor.is_nested for tensor in tensors_in(args))
    return float(formula(*args, **kwargs, out_val=result)) if is_dense else 0.0
