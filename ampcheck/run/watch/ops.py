"""Records what a run's ops show: the dtypes used, value ranges, and work after a skipped update."""

from functools import cache
from time import process_time
from typing import Any

import torch
from torch import Tensor

from ampcheck.errors import OverBudget
from ampcheck.hooks.float8 import FLOAT8
from ampcheck.hooks.ops import (
    HALF,
    PLAIN_VIEWS,
    Op,
    OpMode,
    aten,
    dtype_name,
    in_backward,
    is_pointwise,
    mutates,
    op_name,
    outputs_of,
    overloads,
    pass_on,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.tags import Tag
from ampcheck.run.record import Range, SiteKind
from ampcheck.run.watch import lineage, randomness
from ampcheck.run.watch.choices import MAY_CHOOSE, is_choice
from ampcheck.run.watch.constants import Constants
from ampcheck.run.watch.crash import FailedOp, crash_of, is_ours
from ampcheck.run.watch.reads import Reads
from ampcheck.run.watch.state import RunState
from ampcheck.run.watch.totals import MAY_TOTAL, note_total
from ampcheck.virtual.arithmetic import CONVOLUTIONS, MATMULS
from ampcheck.virtual.compiled import compiled_region, unrounded
from ampcheck.virtual.placement import is_on_gpu

_PRODUCTS = MATMULS | CONVOLUTIONS
_LOWERED = _PRODUCTS | overloads(
    "_prelu_kernel _trilinear mkldnn_rnn_layer _cudnn_rnn miopen_rnn _native_multi_head_attention "
    "_transformer_encoder_layer_fwd _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention"
)
"""The kernels behind the functions that autocast runs in 16 bits."""
_GROWING = _PRODUCTS | overloads("add add_ sub mul mul_ div sum pow exp")
_MAY_OVERFLOW = _GROWING | overloads("_to_copy copy_ sub_ div_ cumsum prod linalg_vector_norm")
_NEVER_MASKS = _PRODUCTS | overloads("sum cumsum")
"""The ops whose large negative results count as magnitudes. Those of others may be masks."""
_MIXING = overloads("add add_ sub_ lerp lerp_ _foreach_add_ _foreach_sub_ _foreach_lerp_")
_AVERAGING = _MIXING | overloads("sub mul _foreach_sub _foreach_mul")
_IDLE = Tag[bool]("from_idle_weights")
_CAST = aten._to_copy.default


@cache
def _watched_steps(steps: int) -> frozenset[int]:
    """Returns up to seven evenly spaced steps, which is enough to tell a trend from noise."""
    return frozenset((steps - 1) * sixth // 6 for sixth in range(7))


class OpRecorder(OpMode):
    """The dispatch mode that records a run.

    It sees every op in every thread, so it must be cheap.
    """

    def __init__(
        self, state: RunState, reads: Reads | None = None, constants: Constants | None = None
    ) -> None:
        super().__init__()
        self.state, self._reads, self._constants = state, reads, constants
        self.failed: FailedOp | None = None
        self.deadline: float | None = None
        """The processor time at which to raise `OverBudget`."""
        self._follows_state = reads is not None and state.plan.mode.is_16_bit
        self._ranges: dict[tuple[Site, Op], Range] = {}

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if op in PLAIN_VIEWS:
                return pass_on(op, args, kwargs)
            if self.deadline is not None and process_time() > self.deadline:
                raise OverBudget
            return self._watch(op, args, kwargs)
        except Exception as error:
            self.failed = FailedOp(str(error), op_name(op))
            if is_ours(error):  # Even if the user's code catches it, the run cannot be trusted.
                self.state.run.crash = crash_of(error, self.state.device, self.state.step)
            raise

    def _watch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self.state
        is_random = randomness.is_random(op)
        is_backward = in_backward()
        if state.is_in_an_engine and state.has_begun and not is_backward:
            return pass_on(op, args, kwargs)
        if compiled_region() is not None and SiteKind.COMPILE not in state.run.sites:
            state.run.sites[SiteKind.COMPILE] = state.compile_site or state.site()
        if is_random:
            result = randomness.noted_draw(state, op, args, kwargs)
        else:
            result = pass_on(op, args, kwargs)
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor):
            if (dtype := output.dtype) in FLOAT8:
                state.note(SiteKind.CAST_TO_FLOAT8)
            elif dtype in HALF and not op.is_view and not (is_backward and state.has_begun):
                self._note_half(op, args, output)
                if op in MAY_TOTAL and dtype == torch.float16 and self._is_first_judged_step():
                    note_total(state, op, args, kwargs, output)
            if (op in _LOWERED or op is _CAST) and self._is_first_judged_step():
                state.used_storages.update(id(storage_of(each)) for each in tensors_in(args))
            if op in _LOWERED and state.has_begun and not (is_backward or state.is_stepping):
                self._note_product(output)
        if state.idle_weights and op in _AVERAGING:
            self._note_average(op, args, kwargs, result)
        if is_backward:
            if self._constants and state.step == 0:
                self._constants.note_gradients(result)
            return result
        if op in lineage.FOLLOWED and self._follows_state and state.has_begun:
            lineage.follow(state, op, args, kwargs, result)
        elif state.has_lost_a_decay and is_pointwise(op):
            lineage.follow_lost_decay(args, result)
        if self._reads and self._reads.is_active:
            self._reads.note(op, args, output)
            if op in MAY_CHOOSE and is_choice(op, args, kwargs):
                state.note(SiteKind.CHOICE)
        if self._constants and state.has_begun and not state.is_unscaling:
            if state.step == 0 and not state.is_stepping:
                self._constants.note(op, args, kwargs, result)
            if (op in lineage.FOLLOWED or mutates(op)) and not state.plan.infers:
                self._note_write(op, args, kwargs, result)
        return result

    def _is_first_judged_step(self) -> bool:
        state = self.state
        return (
            state.step == 0 and state.has_begun and not state.is_stepping and state.plan.is_judged
        )

    def _is_on_the_device(self, tensor: Tensor) -> bool:
        return self.state.device.type == "cpu" or is_on_gpu(tensor)

    def _note_product(self, output: Tensor) -> None:
        if self._is_on_the_device(output):
            self.state.note(SiteKind.ON_THE_DEVICE)
        if output.dtype not in HALF and output.dtype not in FLOAT8:
            self.state.note(SiteKind.WIDE_PRODUCT)

    def _note_write(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        if _is_upkeep(args):
            site = self.state.site()
            for tensor in written(op, args, kwargs) if mutates(op) else outputs_of(result):
                self.state.survivors.note_write(tensor, site)

    def _note_half(self, op: Op, args: tuple[Any, ...], output: Tensor) -> None:
        state = self.state
        if not state.has_begun:
            state.note(SiteKind.CAST_TO_16_BITS)
        else:
            if (op is not _CAST or args[0].requires_grad) and self._is_on_the_device(output):
                state.run.dtypes.add(dtype_name(output.dtype))
            if state.plan.watch_ranges and op in _MAY_OVERFLOW and output.numel():
                self._note_range(op, args, output)

    def _is_in_watched_step(self) -> bool:
        return self.state.step in _watched_steps(self.state.plan.compared_steps)

    def _note_range(self, op: Op, args: tuple[Any, ...], output: Tensor) -> None:
        """Records an output's range: float16's maximum in every step, and the rest in a few."""
        is_charted = op in _GROWING and self._is_in_watched_step()
        is_a_weight = op is _CAST and args[0].is_leaf and args[0].requires_grad
        may_overflow = output.dtype == torch.float16 and self._reads and not is_a_weight
        is_dense = output.layout == torch.strided and not output.is_nested
        if not (is_dense and (is_charted or may_overflow)):
            return
        if unrounded(output, compiled_region()) is not None:
            return  # A fused kernel never stores it.
        with unobserved():
            low, high = torch.aminmax(output)
            largest = smallest = high.maximum(-low) if op in _NEVER_MASKS else high.clamp(min=0)
            if is_charted:
                sample = output.flatten()[:: output.numel() // 1024 * 2 + 1].abs()
                smallest = sample.masked_fill(sample == 0, torch.inf).min()
            extremes = torch.stack([smallest, largest])
        self.state.unread_ranges.append((self.state.site(), op, extremes))

    def end_step(self) -> None:
        """Reads the step's ranges, synchronizing once with each device."""
        unread, self.state.unread_ranges = self.state.unread_ranges, []
        with unobserved():
            for device in dict.fromkeys(extremes.device for *_, extremes in unread):
                own = [each for each in unread if each[2].device == device]
                values = torch.stack([extremes for *_, extremes in own]).tolist()
                for (site, op, _), (smallest, largest) in zip(own, values, strict=True):
                    if largest == torch.inf and self._reads:
                        self.state.note_infinity("overflow", op, site)
                    self._add_to_range(site, op, smallest, largest)

    def _add_to_range(self, site: Site, op: Op, smallest: float, largest: float) -> None:
        step = self.state.step
        if (seen := self._ranges.get((site, op))) is None:
            seen = Range(site=site, op=op_name(op), smallest=smallest, largest={})
            self._ranges[site, op] = seen
            self.state.run.ranges.append(seen)
        seen.smallest = min(seen.smallest, smallest)
        seen.largest[step] = max(seen.largest.get(step, 0.0), largest)

    def _note_average(self, op: Op, args: Any, kwargs: Any, result: Any) -> None:
        """Detects an EMA that averages in weights whose update was skipped.

        A difference or a multiple of the weights may just be for logging. So it is only marked as
        derived from them, and counts once it is mixed into another tensor.
        """
        if not _is_upkeep(args):
            return
        targets = written(op, args, kwargs) if mutates(op) else outputs_of(result)
        stores = [storage_of(tensor) for tensor in targets]
        read = [
            each for each in map(storage_of, tensors_in(args)) if id(each) not in map(id, stores)
        ]
        if any(id(each) in self.state.idle_weights or _IDLE.get(each) for each in read):
            if op in _MIXING:
                self.state.note(SiteKind.AVERAGE_AFTER_SKIP)
            else:
                for each in stores:
                    _IDLE.set(each, True)


def _is_upkeep(args: Any) -> bool:
    """Whether the op is outside both forward and backward, like an optimizer's or an EMA's."""
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
    return not is_recorded and not in_backward()
