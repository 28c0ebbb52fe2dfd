"""Rules that translate each op of a trace into the kernels that CUDA runs for it.

Each module here adds its ops to the table in `table.py`. To support a new op, write a rule that
returns its kernels, and compare the estimate with a recording (`recordings/steps/`).
"""

from functools import lru_cache

from ampcheck.performance.cost.rules import (
    indexing,
    normalization,
    pointwise,
    products,
    quantized,
    reductions,
)
from ampcheck.performance.cost.rules.parts import parts_of, scratch_of
from ampcheck.performance.cost.rules.table import RULES, Rule
from ampcheck.performance.cost.trace import Call
from ampcheck.performance.cost.work import Kernel, Work

_WITH_RULES = (indexing, normalization, pointwise, products, quantized, reductions)
"""Importing these modules registers their rules."""

_NO_KERNEL = (
    "view empty empty_like empty_strided new_empty new_empty_strided resize "
    "record_stream record_grad_output_stream"
)
_WAITING = """_local_scalar_dense nonzero masked_select equal _unique2 unique_dim bincount
    unique_consecutive allclose is_nonzero _linalg_check_errors"""
_ON_LISTS = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


@lru_cache(maxsize=50_000)
def work_of(call: Call) -> Work:
    """Returns everything that one op costs: its kernels, its host work and any synchronization."""
    name = call.name.removesuffix("_")
    operands = call.inputs + call.outputs
    if name == "compiled" and not operands:
        return Work(host="nothing")
    if call.option("collective"):
        return Work()  # Communication is not modelled. It overlaps with other work where it can.
    if name in _NO_KERNEL.split() or all(operand.on_host for operand in operands):
        return Work(host="bookkeeping", tensors=len(call.outputs))
    if name in ("_to_copy", "copy") and _crosses_the_bus(call):
        return Work(transferred=call.outputs[0].bytes, waits=not call.option("non_blocking"))
    parts = parts_of(call)
    kernels = tuple(kernel for part in parts for kernel in kernels_of(part))
    if name.startswith(_ON_LISTS):
        return Work(kernels=kernels, tensors=len(call.outputs) or len(call.inputs))
    waits = name in _WAITING.split() or (name == "index" and call.inputs[-1].dtype == "bool")
    guessed = any(_rule_for(part) is None for part in parts)
    return Work(kernels=kernels, waits=waits, scratch=scratch_of(parts), guessed=guessed)


def kernels_of(call: Call) -> list[Kernel]:
    """Returns the op's own kernels, without those of the ops that it calls."""
    return (_rule_for(call) or indexing.one_by_one)(call)


def _rule_for(call: Call) -> Rule | None:
    name = call.name.removesuffix("_")
    if name.startswith(_ON_LISTS):
        return pointwise.on_lists
    return RULES.get(name, pointwise.pointwise if call.option("pointwise") else None)


def _crosses_the_bus(call: Call) -> bool:
    source = call.inputs[-1]
    return source.on_host != call.outputs[0].on_host and bool(source.shape or not source.on_host)
