"""Finds the op that first produced an inf or NaN, from a single run with no reference.

Each result is summed once to see whether it is finite. A non-finite result gets a mark, which the
results computed from it inherit. This distinguishes a mask's -inf, which disappears again, from a
NaN that reaches the loss or a gradient.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.ops import (
    HALF,
    UNINITIALISED,
    Op,
    by_name,
    dtype_name,
    in_backward,
    is_view,
    mapped,
    mutates,
    op_name,
    outputs_of,
    storage_of,
    tensors_in,
    widened,
    written,
)
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, module_names
from ampcheck.hooks.tags import Tag
from ampcheck.numerics.shadows.blame import Locator
from ampcheck.numerics.shadows.shadow_values import MOVING, largest_of
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.compiled import compiled_region, unrounded

_MOST_KEPT = 5


@dataclass(frozen=True, kw_only=True)
class Origin:
    """An op whose result was infinite or NaN, although no earlier op's was."""

    step: int
    site: Site
    op: str
    dtype: str
    value: float
    """NaN, inf or -inf."""
    in_backward: bool
    in_fp32: float | None
    """The largest magnitude that FP32 gives from the same inputs, or NaN if that is not finite.

    It is None if the op overwrote its input, or has no FP32 kernel.
    """
    was_given: bool = False
    """Whether the value came in with an input, such as a batch or a loaded weight."""
    is_routine: bool = False
    """Whether this is an overflow of scaled gradients, which the scaler is meant to handle."""


_ORIGIN = Tag[Origin]("origin")


class Origins(Inspector):
    """An inspector that lists the origins of harmful infs and NaNs, at most one for each line."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._locator = Locator(state)
        self._found: dict[Site, Origin] = {}

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.enter_context(nn.modules.module.register_module_forward_pre_hook(self._name))

    def _name(self, module: nn.Module, inputs: Any) -> None:
        """Records module names. That usually happens when training begins, which may be never."""
        if not self.state.has_begun and id(module) not in self.state.module_names:
            self.state.module_names.update(module_names(module))

    @property
    def is_active(self) -> bool:
        return bool(self.state.module_names) and self.state.step >= self._first_step

    def result(self) -> list[Origin]:
        return list(self._found.values())

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            self._locator.note_forward(op_name(op))
        inputs = tensors_in(args)
        marks = [mark for tensor in inputs if (mark := _mark_of(tensor))]
        result = op(*args, **kwargs)
        if is_view(op) or op in UNINITIALISED or not inputs:
            return result
        outputs = written(op, args, kwargs) if mutates(op) else outputs_of(result)
        for output in outputs[:1] if _is_attention(op) else outputs:
            if marks or self._could_be_origin(op, inputs, output):
                with unobserved():
                    self._look(op, args, kwargs, output, marks)
        return result

    def _could_be_origin(self, op: Op, inputs: list[Tensor], output: Tensor) -> bool:
        """Whether to check the output. Skipping copies and FP32 optimizers saves most time."""
        if self.state.is_unscaling or (self.state.update and output.dtype not in HALF):
            return False
        return op not in MOVING or (output.dtype in HALF and output.dtype != inputs[-1].dtype)

    def _look(self, op: Op, args: Any, kwargs: Any, output: Tensor, marks: list[Origin]) -> None:
        origin = min(marks, key=lambda mark: (mark.is_routine, mark.step), default=None)
        if output.dtype == torch.bool and origin and origin.value != -math.inf:
            self._report(origin)  # The code is testing the value, as `isfinite` does.
        if not (value := _worst_of(output)):
            if origin and output.is_floating_point():
                _ORIGIN.set(storage_of(output), None)
            return
        origin = origin or self._born(op, args, kwargs, output, value)
        _ORIGIN.set(storage_of(output), origin)
        if origin is None or origin.in_backward:
            return
        fp32_holds = origin.in_fp32 is None or math.isfinite(origin.in_fp32)
        is_overflow = origin.dtype != "float32" and fp32_holds and value != -math.inf
        if is_overflow or output.numel() == 1 or self.state.update:
            self._report(origin)

    def _born(self, op: Op, args: Any, kwargs: Any, output: Tensor, value: float) -> Origin | None:
        """Returns the origin of a new inf or NaN, or None for an intended one, as in a mask."""
        others = [t for t in tensors_in(args) if not mutates(op) or t is not args[0]]
        padded = by_name(op, args, kwargs).get("logsumexp")
        given = [worst for t in others if t is not padded and (worst := _worst_of(t))]
        constants = [each for each in (*args, *kwargs.values()) if isinstance(each, float)]
        if math.isinf(value) and given and output.numel() == 1 and not in_backward():
            return None  # It is a "best so far" that starts at infinity.
        if math.isinf(value) and (-math.inf in given or any(map(math.isinf, constants))):
            return None
        in_fp32 = None if mutates(op) else _in_fp32(op, args, kwargs)
        run = self.state.run
        is_scaled = in_backward() and run.uses_scaler and (run.final_scale or math.inf) > 1
        return Origin(
            step=self.state.step,
            site=self._locator.site(),
            op=self._locator.name(op_name(op)) if in_backward() else usual_name(op_name(op)),
            dtype=dtype_name(output.dtype),
            value=value,
            in_backward=in_backward(),
            in_fp32=in_fp32,
            was_given=any(each != -math.inf for each in given),
            is_routine=is_scaled and (in_fp32 is None or math.isfinite(in_fp32)),
        )

    def after_backward(self) -> None:
        with unobserved():
            gradients = [tensor.grad for tensor in self.state.tensors.values() if tensor.is_leaf]
            for gradient in gradients:
                if gradient is not None and (origin := _mark_of(gradient)):
                    self._report(origin)

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """The op from which this tensor's infinity or NaN descends, if it holds one."""
        return _mark_of(tensor)

    def after_outputs(self, outputs: dict[str, Tensor]) -> None:
        for origin in filter(None, map(_mark_of, outputs.values())):
            self._report(origin)

    def _report(self, origin: Origin) -> None:
        # Once the weights are NaN, every line gets non-finite inputs, so report only the first.
        is_echo = origin.was_given and bool(self._found)
        if not (origin.is_routine or is_echo) and len(self._found) < _MOST_KEPT:
            self._found.setdefault(origin.site, origin)


def _is_attention(op: Op) -> bool:
    """Whether it is a fused attention's forward pass, which may pad its logsumexp with inf."""
    return "attention" in op_name(op) and "backward" not in op_name(op)


def _mark_of(tensor: Tensor) -> Origin | None:
    return _ORIGIN.get(storage_of(tensor))


def _worst_of(tensor: Tensor) -> float:
    """Returns NaN, inf or -inf if the tensor holds one, in that order of priority, or else 0."""
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and tensor.numel()
    if not is_dense or not tensor.is_floating_point():
        return 0.0
    fused = unrounded(tensor, compiled_region())
    values = tensor if fused is None else fused
    values = values.float() if values.itemsize == 1 else values
    # A sum is the fastest test, but it may overflow even if every value is finite.
    if math.isfinite(values.sum()):
        return 0.0
    low, high = map(float, torch.aminmax(values))
    return next((value for value in (high, low) if not math.isfinite(value)), 0.0)


def _in_fp32(op: Op, args: Any, kwargs: Any) -> float | None:
    kwargs = {key: value for key, value in kwargs.items() if key not in ("dtype", "device")}
    try:
        exact = outputs_of(op(*mapped(widened, args), **mapped(widened, kwargs)))[0]
    except RuntimeError:
        return None  # The op has no FP32 kernel.
    return math.nan if _worst_of(exact) else largest_of(exact)
