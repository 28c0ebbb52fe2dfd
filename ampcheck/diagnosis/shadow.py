"""Finds the op at fault by computing every value of a step a second time, in FP32.

Each tensor gets a shadow: what it would hold had nothing been rounded to 16 bits. The op to blame
is the first whose inputs agree with their shadows and whose output does not. The blame travels
with the error, so a disagreement that heals, as a mask's does in softmax, blames nobody.
"""

from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from ampcheck.diagnosis.blame import Analysis, Blame, Kind, Locator
from ampcheck.training.inspection import Inspection, Inspector
from ampcheck.training.randomness import is_random
from ampcheck.training.watcher import Watcher
from ampcheck.virtual.ops import (
    HALF,
    Op,
    aten,
    in_backward,
    mapped,
    mutates,
    op_name,
    outputs_of,
    overloads,
    storage_of,
    tensors_in,
    widened,
    written,
)
from ampcheck.virtual.patching import unobserved

_CAST = aten._to_copy.default
_MOVING = overloads(
    "_to_copy copy_ clone cat stack index index_select gather repeat neg flip roll where "
    "masked_fill masked_fill_ _unsafe_view constant_pad_nd"
)
_CANCELLING = overloads("add add_ sub sub_ rsub sum mean var native_layer_norm native_batch_norm")
_UNINITIALISED = overloads(
    "empty empty_like empty_strided new_empty new_empty_strided resize_ set_"
)
_DISAGREES = 4.0
"""Epsilons of error above which a value no longer agrees with FP32."""
_AMPLIFIES = 8.0
_MASKED = 1e3
"""The error given to a -inf that stands for a large negative number, as in an attention mask."""


@dataclass
class _Shadow:
    owner: object
    dtype: torch.dtype
    values: Tensor
    """FP32, laid out as the tensor's whole storage."""
    error: float = 0.0
    cause: Blame | None = None
    rounded_by: Blame | None = None
    flushed_by: Blame | None = None
    weight: tuple[str, int] | None = None
    """For a weight's 16-bit copy: its name, and how many updates there had been."""

    def view(self, tensor: Tensor) -> Tensor:
        return self.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_tracked(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and (tensor.dtype in HALF or tensor.dtype == torch.float32)


def _disagreement(actual: Tensor, exact: Tensor) -> float:
    actual = widened(actual)
    error = float(torch.linalg.vector_norm(actual - exact, dtype=torch.float64))
    if not error < inf:
        lost = exact.isfinite() & ~actual.isfinite()
        if lost.any():
            return _MASKED if bool((actual[lost] == -inf).all()) else inf
        finite = exact.isfinite()
        actual, exact = actual[finite], exact[finite]
        error = float(torch.linalg.vector_norm(actual - exact, dtype=torch.float64))
    size = float(torch.linalg.vector_norm(exact, dtype=torch.float64))
    return min(error / size, _MASKED / 2) if size else float(error > 0)


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


@dataclass
class _Call:
    op: Op
    args: Any
    kwargs: Any
    inputs: list[_Shadow] = field(default_factory=list)


class Shadows(Inspector):
    def __init__(self, watcher: Watcher, inspection: Inspection) -> None:
        super().__init__(watcher, inspection)
        self.analysis = Analysis()
        self._locator = Locator(watcher)
        self._threshold = _DISAGREES * watcher.plan.mode.epsilon
        self._identity = object()

    def result(self) -> Analysis:
        for name, tensor in self.watcher.tensors.items():
            if (shadow := self._shadow(tensor)) and shadow.cause:
                self.analysis.tensors[name] = shadow.cause
        return self.analysis

    def before_backward(self, roots: list[Tensor]) -> None:
        shadows = [shadow for root in roots if (shadow := self._shadow(root))]
        worst = max(shadows, key=lambda shadow: shadow.error, default=None)
        if worst and worst.cause and (self.analysis.loss is None or worst.error == inf):
            self.analysis.loss = worst.cause

    def after_backward(self) -> None:
        with unobserved():
            for name, tensor in self.watcher.tensors.items():
                gradient = tensor.grad if tensor.is_leaf else None
                if gradient is not None and (shadow := self._shadow(gradient)) and shadow.cause:
                    self.analysis.gradients.setdefault(name, shadow.cause)

    def _shadow(self, tensor: Tensor) -> _Shadow | None:
        with torch._C.DisableTorchFunction():
            shadow = getattr(storage_of(tensor), "_ampcheck_shadow", None)
            is_current = shadow is not None and shadow.owner is self._identity
            return shadow if is_current and shadow.dtype == tensor.dtype else None

    def _attach(self, tensor: Tensor) -> _Shadow:
        storage = storage_of(tensor)
        whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
        shadow = _Shadow(self._identity, tensor.dtype, whole.to(torch.float32, copy=True))
        storage._ampcheck_shadow = shadow
        return shadow

    def _exact(self, tensor: Tensor) -> Tensor:
        shadow = self._shadow(tensor)
        return shadow.view(tensor) if shadow else widened(tensor)

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._locator.note_forward()
        try:
            return self._with_shadow(_Call(op, args, kwargs))
        except Exception:
            self.analysis.raised_at = self._locator.site()
            raise

    def _with_shadow(self, call: _Call) -> Any:
        op, args, kwargs = call.op, call.args, call.kwargs
        targets = written(op, args, kwargs) if mutates(op) else []
        is_updating = self.watcher.updates.current or self.watcher.scalers.is_unscaling
        if is_updating or op in _UNINITIALISED or (is_random(op) and targets):
            for tensor in targets:
                storage_of(tensor)._ampcheck_shadow = None
            return op(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        call.inputs = [shadow for tensor in tensors if (shadow := self._shadow(tensor))]
        is_half = kwargs.get("dtype") in HALF or any(tensor.dtype in HALF for tensor in tensors)
        if op.is_view or op.namespace != "aten" or not (call.inputs or is_half):
            return op(*args, **kwargs)
        self._note_stale_weights(call)
        if targets:
            return self._in_place(call, targets)
        result = op(*args, **kwargs)
        with unobserved():
            exact = self._in_fp32(call, self._exact, result)
            for index, (output, values) in enumerate(zip(outputs_of(result), exact, strict=False)):
                if _is_tracked(output) and output.numel() and output.shape == values.shape:
                    self._judge(call, index, output, self._attach(output), values)
        return result

    def _in_place(self, call: _Call, targets: list[Tensor]) -> Any:
        if not all(_is_tracked(tensor) and tensor.numel() for tensor in targets):
            return call.op(*call.args, **call.kwargs)
        with unobserved():
            shadows = [self._shadow(tensor) or self._attach(tensor) for tensor in targets]
            self._in_fp32(call, self._exact, None)
        result = call.op(*call.args, **call.kwargs)
        with unobserved():
            for tensor, shadow in zip(targets, shadows, strict=True):
                self._judge(call, 0, tensor, shadow, None)
        return result

    def _in_fp32(self, call: _Call, value_of: Any, result: Any) -> list[Tensor]:
        if call.op is aten.native_dropout.default:
            return [value_of(call.args[0]) * result[1] / (1 - call.args[1])]
        kwargs = {
            k: torch.float32 if k == "dtype" and v in HALF else v for k, v in call.kwargs.items()
        }
        if not is_random(call.op):
            try:
                return outputs_of(call.op(*mapped(value_of, call.args), **mapped(value_of, kwargs)))
            except RuntimeError:
                pass  # A kernel with no FP32 form, such as flash attention.
        return []

    def _judge(
        self, call: _Call, index: int, output: Tensor, shadow: _Shadow, exact: Tensor | None
    ) -> None:
        if exact is None:
            exact = shadow.view(output)
        elif 0 not in output.stride():
            shadow.view(output).copy_(exact)
        worst = max(call.inputs, key=lambda each: each.error, default=None)
        inherited, before = (worst.cause, worst.error) if worst else (None, 0.0)
        error = _disagreement(output, exact)
        self._note_rounding(call, output, shadow, exact)
        if error <= self._threshold:
            cause = None
        elif inherited and error <= _AMPLIFIES * before:
            cause = inherited
        else:
            cause = self._new_cause(call, index, output, exact, error, inherited)
        is_part = output.numel() < shadow.values.numel()
        if error >= shadow.error or not is_part:
            shadow.error, shadow.cause = error, cause

    def _blame(self, call: _Call, output: Tensor, kind: Kind, value: float = 0.0) -> Blame:
        return Blame(
            kind=kind,
            op=op_name(call.op),
            site=self._locator.site(),
            dtype=str(output.dtype).removeprefix("torch."),
            in_backward=in_backward(),
            value=value,
        )

    def _note_rounding(self, call: _Call, output: Tensor, shadow: _Shadow, exact: Tensor) -> None:
        rounded_by = next((each.rounded_by for each in call.inputs if each.rounded_by), None)
        flushed_by = next((each.flushed_by for each in call.inputs if each.flushed_by), None)
        if output.dtype in HALF and (call.op not in _MOVING or rounded_by is None):
            rounded_by = self._blame(call, output, "rounding")
        flushed = (output == 0) & (exact != 0)
        if not flushed.any():
            flushed_by = None
        elif output.dtype in HALF and not (flushed_by and self._passes_zeros_on(call)):
            flushed_by = self._blame(call, output, "flush", _largest(exact[flushed]))
        shadow.rounded_by, shadow.flushed_by = rounded_by, flushed_by
        if output.dtype in HALF and not in_backward():
            self._note_overflow(call, output, exact)
            if call.op is _CAST and (name := self.watcher.known_name(call.args[0])):
                shadow.weight = name, len(self.watcher.run.updates)

    def _passes_zeros_on(self, call: _Call) -> bool:
        """Adding an epsilon is where the user meant the zeros to end."""
        return call.op not in _CANCELLING and not op_name(call.op).startswith("clamp")

    def _note_overflow(self, call: _Call, output: Tensor, exact: Tensor) -> None:
        """Every op that leaves the range by itself, even after an earlier one spoilt the step."""
        limit = torch.finfo(output.dtype).max
        if (largest := _largest(exact)) > limit and float(exact.nan_to_num().max()) > limit / 2:
            inputs = tensors_in(call.args)
            if all(
                t.dtype not in HALF or _largest(self._exact(t)) <= limit
                for t in inputs
                if t.numel()
            ):
                self.analysis.overflows.append(self._blame(call, output, "overflow", largest))

    def _note_stale_weights(self, call: _Call) -> None:
        updates = self.watcher.run.updates
        for shadow in call.inputs:
            if shadow.weight and not in_backward() and self.analysis.stale is None:
                name, made_after = shadow.weight
                if any(u.taken and name in u.parameters for u in updates[made_after:]):
                    self.analysis.stale = name, self._locator.site()

    def _new_cause(
        self,
        call: _Call,
        index: int,
        output: Tensor,
        exact: Tensor,
        error: float,
        inherited: Blame | None,
    ) -> Blame:
        info = torch.finfo(output.dtype)
        largest = _largest(exact)
        if error >= _MASKED and largest > info.max:
            return self._blame(call, output, "overflow", largest)
        if largest < info.smallest_normal * 8 and output.dtype in HALF:
            return self._blame(call, output, "underflow", largest)
        alone = [] if mutates(call.op) else self._in_fp32(call, widened, (None, output != 0))
        own = replace(self._blame(call, output, "rounding"), error=error)
        if alone[index:] and _disagreement(output, alone[index]) > self._threshold:
            return own
        # The op did its own work well, and magnified what had been done to an input.
        flushed_by = next((each.flushed_by for each in call.inputs if each.flushed_by), None)
        if flushed_by and error >= _MASKED:
            return replace(flushed_by, error=error, magnified_by=own.op)
        rounded = [each for each in call.inputs if each.rounded_by and each.error]
        if inherited or not rounded or call.op in _CANCELLING:
            return inherited or own
        origin = max(rounded, key=lambda each: each.error).rounded_by or own
        return replace(origin, error=error, magnified_by=own.op)
