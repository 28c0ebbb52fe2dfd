"""Finds the op at fault by computing every value of a step a second time, in FP32.

The FP32 copy of a value is its shadow. The op to blame is the first whose inputs agree with their
shadows and whose output does not. Later results inherit the blame along with the error, so no op is
blamed for an error that disappears again, such as a mask's -inf.
"""

from contextlib import nullcontext
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import float8
from ampcheck.hooks.ops import (
    HALF,
    UNINITIALISED,
    Op,
    aten,
    dtype_name,
    in_backward,
    mapped,
    mutates,
    op_name,
    outputs_of,
    overloads,
    tensors_in,
    widened,
    written,
)
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import checksum
from ampcheck.hooks.switches import without_tf32
from ampcheck.judge import floors
from ampcheck.numerics.shadows.blame import MASKED, TF32, Analysis, Blame, Kind, Locator
from ampcheck.numerics.shadows.choices import Choices
from ampcheck.numerics.shadows.shadow_values import (
    MOVING,
    Shadow,
    ShadowedCall,
    Store,
    disagreement,
    flushed_values,
    is_tracked,
    largest_of,
    norm_of,
)
from ampcheck.run.observations import FEW, example_errors, observe
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.randomness import is_random, is_uniform
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.arithmetic import MAY_USE_TF32
from ampcheck.virtual.compiled import compiled_region, unrounded

_CAST = aten._to_copy.default
_NARROW = (*HALF, *float8.FLOAT8)
_SUBTRACTING = overloads("sub sub_ rsub")
_CANCELLING = _SUBTRACTING | overloads("add add_ sum mean var native_layer_norm native_batch_norm")
_OWN = 1.25
"""An error within this multiple of the result's own rounding is mostly due to the op itself."""
_AMPLIFIES = 8.0
"""An op that multiplies its input's error by more than this is a possible cause itself."""


def _comparable(tensors: list[Tensor]) -> list[Tensor]:
    return [t for t in tensors if is_tracked(t) and t.numel() and t.dtype not in float8.FLOAT8]


class Shadows(Inspector):
    """The inspector that runs each op a second time on FP32 shadows, and fills an `Analysis`."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.analysis = Analysis()
        self._locator = Locator(state)
        self._threshold = floors.single_op_rtol(state.plan.mode)
        self._store = Store()
        self._choices = Choices(self.analysis, self._store, self._locator, state.plan)

    @property
    def is_active(self) -> bool:
        """In inference the weights never change, so the shadows also follow the model's set-up."""
        is_being_built = self.state.plan.infers and not self.state.has_begun
        return is_being_built or super().is_active

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.enter_context(self._locator.names)

    def wants_update(self, tensors: list[Tensor]) -> bool:
        """Drops these tensors' shadows, since the optimizer overwrites them."""
        for tensor in tensors:
            self._store.forget(tensor)
        return False

    def after_outputs(self, outputs: dict[str, Tensor]) -> None:
        with unobserved():
            for name, tensor in outputs.items():
                if shadow := self._store.of(tensor):
                    errors = example_errors(observe(tensor), observe(shadow.view(tensor)))
                    worst = max(float(errors.max()), self.analysis.errors.get(name, 0.0))
                    self.analysis.errors[name] = worst
                    if shadow.grown_by:
                        self.analysis.largest_roundings[name] = shadow.grown_by
                    if shadow.cause and float(errors.max()) == worst:
                        self.analysis.values[name] = shadow.cause

    def after_read(self, site: Site, tensor: Tensor) -> None:
        analysis, shadow = self.analysis, self._store.of(tensor)
        error = disagreement(tensor, shadow.view(tensor)) if shadow else 0.0
        if error >= analysis.errors.get(site, 0.0):
            analysis.errors[site] = error
            if shadow and shadow.cause:
                analysis.values[site] = shadow.cause
            if shadow and shadow.grown_by:
                analysis.largest_roundings[site] = shadow.grown_by
        if blame := self._choices.behind(tensor):
            analysis.values.setdefault(site, blame)

    def result(self) -> Analysis:
        for name, tensor in (self.state.tensors | self.state.variable_tensors()).items():
            if (shadow := self._store.of(tensor)) and shadow.cause:
                self.analysis.values[name] = shadow.cause
        return self.analysis

    def before_backward(self, roots: list[Tensor]) -> None:
        shadows = [shadow for root in roots if (shadow := self._store.of(root))]
        worst = max(shadows, key=lambda shadow: shadow.error, default=None)
        if worst and worst.cause and (self.analysis.loss is None or worst.error == inf):
            self.analysis.loss = worst.cause

    def before_update(self) -> None:
        self.after_backward()

    def after_backward(self) -> None:
        with unobserved():
            for name, tensor in self.state.tensors.items():
                gradient = tensor.grad if tensor.is_leaf else None
                if gradient is not None and (shadow := self._store.of(gradient)):
                    self.analysis.errors.setdefault(name, shadow.error)
                    if shadow.cause:
                        self.analysis.gradients.setdefault(name, shadow.cause)

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._locator.note_forward(op_name(op))
        try:
            result = self._with_shadow(ShadowedCall(op, args, kwargs))
        except Exception:
            self.analysis.raised_at = self._locator.site()
            raise
        self._choices.follow(args, result)
        return result

    def _with_shadow(self, call: ShadowedCall) -> Any:
        op, args, kwargs = call.op, call.args, call.kwargs
        targets = written(op, args, kwargs) if mutates(op) else []
        is_updating = self.state.update or self.state.is_unscaling or self._is_bookkeeping(args)
        if is_updating or op in UNINITIALISED or (is_random(op) and targets):
            for tensor in targets:
                self._store.forget(tensor)
            return op(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        call.inputs = [shadow for tensor in tensors if (shadow := self._store.of(tensor))]
        self._locate_casts(call.inputs)
        dtypes = [kwargs.get("dtype"), *(tensor.dtype for tensor in tensors)]
        is_narrow = (
            any(dtype in _NARROW for dtype in dtypes) or call.float8_format or self._uses_tf32(call)
        )
        if op.is_view or not (call.inputs or is_narrow):
            return op(*args, **kwargs)
        if op.namespace != "aten":
            return self._opaque(call, tensors)
        self._note_stale_weights(call)
        if targets:
            return self._in_place(call, targets)
        result = op(*args, **kwargs)
        with unobserved():
            exact = self._in_fp32(call, self._store.exact, result)
            for index, (output, values) in enumerate(zip(outputs_of(result), exact, strict=False)):
                if is_tracked(output) and output.numel() and output.shape == values.shape:
                    self._judge(call, index, output, self._store.attach(output), values)
                elif not output.is_floating_point() and not in_backward():
                    self._choices.compare(call, output, values)
        return result

    def _is_bookkeeping(self, args: tuple[Any, ...]) -> bool:
        """Whether DeepSpeed is moving weights or gradients about, and not scaling the loss."""
        is_outside_the_passes = self.state.is_in_an_engine and not in_backward()
        return is_outside_the_passes and not any(each.requires_grad for each in tensors_in(args))

    def _uses_tf32(self, call: ShadowedCall) -> bool:
        """Whether the op rounds its FP32 factors. Only the mode `tf32` has that for its subject."""
        is_product = self.state.plan.mode.tf32_matmul and call.op in MAY_USE_TF32
        return is_product and call.args[0].dtype == torch.float32

    def _locate_casts(self, inputs: list[Shadow]) -> None:
        """Moves the blame for a `_true` mode's own cast to the first line that uses its result."""
        for shadow in inputs if self.state.has_begun else ():
            for name in ("cause", "rounded_by", "flushed_by", "grown_by"):
                blame = getattr(shadow, name)
                if blame and blame.site.file is None and (site := self._locator.site()).file:
                    setattr(shadow, name, replace(blame, site=site, is_modes_cast=True))

    def _opaque(self, call: ShadowedCall, inputs: list[Tensor]) -> Any:
        """Runs a custom op or a collective, which cannot be run a second time in FP32.

        The only fault that can be seen here is a result that becomes inf or NaN. Its shadow is set
        to a finite value, the dtype's largest for an inf, so that later results differ from their
        shadows.
        """
        inputs = _comparable(inputs)
        with unobserved():
            was_finite = all(tensor.isfinite().all() for tensor in inputs)
        result = call.op(*call.args, **call.kwargs)
        if call.op.namespace != "c10d":
            outputs = [*outputs_of(result), *written(call.op, call.args, call.kwargs)]
            halves = [tensor for tensor in inputs if tensor.dtype in HALF]
            self.analysis.opaque += [self._blame(call, each, "rounding") for each in halves[:1]]
        else:
            # Every rank waits in the same order, so waiting early cannot cause a deadlock.
            is_reduction = "reduce" in op_name(call.op)
            outputs = tensors_in(call.args[:1]) if is_reduction else []
            if is_reduction:
                work = result[-1] if isinstance(result, tuple) else result
                if (work := torch.distributed.Work.unbox(work)) is not None:
                    work.wait()
        inherited = max(call.inputs, key=lambda each: each.error).cause if call.inputs else None
        with unobserved():
            for output in _comparable(outputs):
                self._store.forget(output)
                cause = self._blame(call, output, "overflow") if was_finite else inherited
                if cause and not output.isfinite().all():
                    shadow = self._store.attach(output)
                    shadow.values.copy_(shadow.values.to(output.dtype).nan_to_num())
                    shadow.error, shadow.cause = inf, cause
                    self.analysis.first_not_finite = self.analysis.first_not_finite or cause
        return result

    def _in_place(self, call: ShadowedCall, targets: list[Tensor]) -> Any:
        if not all(is_tracked(tensor) and tensor.numel() for tensor in targets):
            return call.op(*call.args, **call.kwargs)
        with unobserved():
            shadows = [self._store.of(tensor) or self._store.attach(tensor) for tensor in targets]
            self._in_fp32(call, self._store.exact, None)
        result = call.op(*call.args, **call.kwargs)
        with unobserved():
            for tensor, shadow in zip(targets, shadows, strict=True):
                self._judge(call, 0, tensor, shadow, None)
        return result

    def _in_fp32(self, call: ShadowedCall, value_of: Any, result: Any) -> list[Tensor]:
        """Runs the op in FP32 on `value_of` each input. Returns [] if that is not possible."""
        if call.op is aten.native_dropout.default:
            return [value_of(call.args[0]) * result[1] / (1 - call.args[1])]
        if is_uniform(call.op, call.args) and isinstance(result, Tensor):
            # A draw cannot be repeated. It is exact, except that FP32 hardly ever draws a zero.
            return [result.float().masked_fill(result == 0, torch.finfo(result.dtype).eps / 8)]
        if call.op in float8.PRODUCTS:
            wide = mapped(value_of, call.args), mapped(value_of, call.kwargs)
            return [float8.wide_product(call.op, *wide)]
        if call.op is _CAST and (dtype := call.float8_format):
            # Round the shadow the same way, so that only a value outside FP8's range is an error.
            return [value_of(call.args[0]).float() + float8.rounding_error(call.args[0], dtype)]
        if call.float8_format:
            return [float8.unsaturated(call.op, call.args, call.kwargs, value_of(call.args[0]))]
        kwargs = {
            k: torch.float32 if k == "dtype" and v in HALF else v for k, v in call.kwargs.items()
        }
        if not is_random(call.op):
            args, kwargs = mapped(value_of, call.args), mapped(value_of, kwargs)
            try:
                with without_tf32() if self._uses_tf32(call) else nullcontext():
                    return outputs_of(call.op(*args, **kwargs))
            except RuntimeError:
                pass  # The op has no FP32 kernel. Flash attention is an example.
        return []

    def _judge(
        self, call: ShadowedCall, index: int, output: Tensor, shadow: Shadow, exact: Tensor | None
    ) -> None:
        """Compares an output with its FP32 value, and records its error and cause in its shadow."""
        if exact is None:
            exact = shadow.view(output)
        elif 0 not in output.stride():
            shadow.view(output).copy_(exact)
        worst = max(call.inputs, key=lambda each: each.error, default=None)
        inherited, before = (worst.cause, worst.error) if worst else (None, 0.0)
        # In compiled code the next op reads the unrounded values, and the stored ones go unused.
        fused = unrounded(output, compiled_region())
        output = output if fused is None else fused
        is_float8 = output.dtype in float8.FLOAT8
        output = output.float() if is_float8 else output
        by_example = self.state.plan.infers
        error = disagreement(output, exact, by_example)
        if is_float8:
            # If an outlier sets the scale, it dominates the norm and hides the flushed values.
            error = max(error, float(((output == 0) & (exact != 0)).float().mean()))
        if error == MASKED and in_backward():
            error = inf  # A gradient is never a mask.
        self._note_rounding(call, output, shadow, exact)
        furthest = call.furthest(call.inputs)
        shadow.grown_by = furthest.grown_by if furthest else None
        only_moves = call.op in MOVING and all(
            t.dtype in HALF for t in _comparable(tensors_in(call.args))
        )
        if output.dtype in HALF and error and not only_moves:
            own_error = disagreement(exact.to(output.dtype), exact, by_example)
            if error <= _OWN * own_error:
                shadow.grown_by = self._blame(call, output, "rounding")
                if call.op is _CAST and error > 2 * before:
                    shadow.rounded_by = shadow.grown_by
        if error <= self._threshold:
            # Each of a few stacked numbers is compared by itself, and so keeps its blame.
            cause = inherited if call.op is aten.stack.default and output.numel() < FEW else None
        elif inherited and error <= _AMPLIFIES * before:
            cause = inherited
        else:
            cause = self._new_cause(call, index, output, exact, error, inherited)
        if error > MASKED and self.analysis.first_not_finite is None:
            self.analysis.first_not_finite = cause
        is_part = output.numel() < shadow.values.numel()
        if error >= shadow.error or not is_part:
            shadow.error, shadow.cause, shadow.size = error, cause, norm_of(exact)

    def _blame(self, call: ShadowedCall, output: Tensor, kind: Kind, value: float = 0.0) -> Blame:
        return Blame(
            kind=kind,
            op=self._locator.name(op_name(call.op)),
            site=self._locator.site(),
            dtype=TF32 if self._uses_tf32(call) else dtype_name(output.dtype),
            in_backward=in_backward(),
            value=value,
        )

    def _note_rounding(
        self, call: ShadowedCall, output: Tensor, shadow: Shadow, exact: Tensor
    ) -> None:
        rounded_by = call.rounded_by
        flushed_by = call.flushed_by
        is_rounded = output.dtype in HALF or self._uses_tf32(call)
        if is_rounded and (call.op not in MOVING or rounded_by is None):
            rounded_by = self._blame(call, output, "rounding")
        flushed = flushed_values(output, exact)
        if not flushed.numel():
            flushed_by = None
        elif output.dtype in HALF and not (flushed_by and self._passes_zeros_on(call)):
            flushed_by = self._blame(call, output, "flush", largest_of(flushed))
            if call.op in _SUBTRACTING:
                flushed_by = replace(flushed_by, cancelled_at=flushed_by.site)
        elif not flushed_by and not self._passes_zeros_on(call):
            # For example, cos was rounded to 1, so 1 - cos**2 is zero even in FP32.
            flushed_by = call.rounded_by
        shadow.rounded_by, shadow.flushed_by = rounded_by, flushed_by
        if output.dtype in HALF and not in_backward():
            self._note_overflow(call, output, exact)
            is_weight = call.op is _CAST and call.args[0].requires_grad
            if is_weight and (name := self.state.tensor_names.get(id(call.args[0]))):
                shadow.weight = name, checksum(call.args[0])

    def _passes_zeros_on(self, call: ShadowedCall) -> bool:
        """Whether the op just passes zeros on. An add or a clamp is meant to remove them."""
        return call.op not in _CANCELLING and not op_name(call.op).startswith("clamp")

    def _note_overflow(self, call: ShadowedCall, output: Tensor, exact: Tensor) -> None:
        """Records every op that overflows from inputs in range, even after an earlier overflow."""
        limit = torch.finfo(output.dtype).max
        if (largest := largest_of(exact)) > limit and float(exact.nan_to_num().max()) > limit / 2:
            inputs = tensors_in(call.args)
            if all(
                t.dtype not in HALF or largest_of(self._store.exact(t)) <= limit
                for t in inputs
                if t.numel()
            ):
                self.analysis.overflows.append(self._blame(call, output, "overflow", largest))

    def _note_stale_weights(self, call: ShadowedCall) -> None:
        for shadow in call.inputs:
            if shadow.weight and not in_backward() and self.analysis.stale is None:
                name, when_cast = shadow.weight
                if checksum(self.state.tensors[name]) != when_cast:
                    self.analysis.stale = name, self._locator.site()

    def _new_cause(
        self,
        call: ShadowedCall,
        index: int,
        output: Tensor,
        exact: Tensor,
        error: float,
        inherited: Blame | None,
    ) -> Blame:
        """Returns the blame for an error that this op created or greatly magnified."""
        info = torch.finfo(output.dtype)
        largest = largest_of(exact)
        if dtype := call.float8_format:
            kind: Kind = "overflow" if largest > torch.finfo(dtype).max else "underflow"
            blame = self._blame(call, output, kind, largest)
            return replace(blame, dtype=dtype_name(dtype), error=error)
        if error >= MASKED and largest > info.max:
            return self._blame(call, output, "overflow", largest)
        if error < MASKED and largest < info.smallest_normal * 8 and output.dtype in HALF:
            return self._blame(call, output, "underflow", largest)
        alone = [] if mutates(call.op) else self._in_fp32(call, widened, (None, output != 0))
        own = replace(self._blame(call, output, "rounding"), error=error)
        if (
            alone[index:]
            and disagreement(output, alone[index], self.state.plan.infers) > self._threshold
        ):
            return own
        # The op itself was accurate, but it magnified the error of an input.
        flushed_by = call.flushed_by
        if flushed_by and error >= MASKED:
            return replace(flushed_by, error=error, magnified_by=own.op)
        rounded = [each for each in call.inputs if each.rounded_by and each.error]
        if inherited or not rounded:
            return inherited or own
        worst = max(rounded, key=lambda each: each.error)
        origin = worst.rounded_by or own
        if call.op not in _CANCELLING:
            return replace(origin, error=error, magnified_by=own.op)
        if error <= 2 * worst.error:  # A long sum crosses the threshold gradually.
            return replace(own, dtype=origin.dtype)
        return replace(origin, error=error, magnified_by=own.op, cancelled_at=own.site)
