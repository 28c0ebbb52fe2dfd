"""What a run notes op by op: the dtypes used, value ranges, and work after a skipped update."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ampcheck.instrument.float8 import FLOAT8
from ampcheck.instrument.ops import (
    HALF,
    PLAIN_VIEWS,
    Op,
    OpMode,
    aten,
    dtype_name,
    in_backward,
    mutates,
    op_name,
    outputs_of,
    overloads,
    pass_on,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.instrument.patching import unobserved
from ampcheck.instrument.sites import Site
from ampcheck.records.run import Moment, Range
from ampcheck.virtual.arithmetic import CONVOLUTIONS, MATMULS
from ampcheck.virtual.compiled import compiled_region, unrounded
from ampcheck.watch import randomness
from ampcheck.watch.crash import FailedOp
from ampcheck.watch.lost_changes import UPDATES, look_for_lost_change
from ampcheck.watch.side_values import SideValues
from ampcheck.watch.state import RunState

_PRODUCTS = MATMULS | CONVOLUTIONS
_GROWING = _PRODUCTS | overloads("add add_ sub mul mul_ div sum pow exp")
_MIXING = overloads("add add_ sub_ lerp lerp_ _foreach_add_ _foreach_sub_ _foreach_lerp_")
_AVERAGING = _MIXING | overloads("sub mul _foreach_sub _foreach_mul")
_IDLE = "_ampcheck_from_idle_weights"
_CAST = aten._to_copy.default


@cache
def _watched_steps(steps: int) -> frozenset[int]:
    """Enough of them to tell a trend from noise, however long the run."""
    return frozenset((steps - 1) * sixth // 6 for sixth in range(7))


class OpRecorder(OpMode):
    """Sees every op of a run, in every thread, so it does as little as it can for each."""

    def __init__(self, state: RunState, side_values: SideValues | None = None) -> None:
        super().__init__()
        self.state, self._side_values = state, side_values
        self.failed: FailedOp | None = None
        self._ranges: dict[tuple[Site, Op], Range] = {}

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if op in PLAIN_VIEWS:
                return pass_on(op, args, kwargs)
            return self._watch(op, args, kwargs)
        except Exception as error:
            self.failed = FailedOp(str(error), op_name(op))
            raise

    def _watch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self.state
        is_random = randomness.is_random(op)
        if is_random and state.is_stepping:
            state.note(Moment.RANDOM_IN_UPDATE)
        is_backward = in_backward()
        may_lose_a_change = not is_backward and op in UPDATES and state.plan.watch_ranges
        if may_lose_a_change and state.has_begun and _is_upkeep(args):
            look_for_lost_change(state, op, args, kwargs, self._is_watching_ranges())
        if compiled_region() is not None and Moment.COMPILE not in state.run.sites:
            state.run.sites[Moment.COMPILE] = state.compile_site or state.site()
        if is_random:
            result = randomness.noted_draw(state, op, args, kwargs)
        else:
            result = pass_on(op, args, kwargs)
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor):
            if (dtype := output.dtype) in FLOAT8:
                state.note(Moment.CAST_TO_FLOAT8)
            elif dtype in HALF and not op.is_view and not (is_backward and state.has_begun):
                self._note_half(op, args, output)
        if state.idle_weights and op in _AVERAGING:
            self._note_average(op, args, kwargs, result)
        # Before the first step, autocast tells a validation from building the model and its data.
        is_forward = (state.has_begun or state.run.regions) and not is_backward
        if is_forward and self._side_values and not (state.update or state.is_unscaling):
            self._side_values.note(op, args, output)
        return result

    def _note_half(self, op: Op, args: tuple[Any, ...], output: Tensor) -> None:
        state = self.state
        if not state.has_begun:
            state.note(Moment.CAST_TO_16_BITS)
        else:
            if op is not _CAST or args[0].requires_grad:
                state.run.dtypes.add(dtype_name(output.dtype))
            if self._is_watching_ranges() and op in _GROWING and output.numel():
                self._note_range(op, output)

    def _is_watching_ranges(self) -> bool:
        plan = self.state.plan
        return plan.watch_ranges and self.state.step in _watched_steps(plan.steps)

    def _note_range(self, op: Op, output: Tensor) -> None:
        is_fused_away = unrounded(output, compiled_region()) is not None
        if output.layout != torch.strided or output.is_nested or is_fused_away:
            return
        with unobserved():
            low, high = torch.aminmax(output)
            # Masks are large and negative on purpose.
            largest = high.maximum(-low) if op in _PRODUCTS else high.clamp(min=0)
            sample = output.flatten()[:: output.numel() // 1024 * 2 + 1].abs()
            smallest = sample.masked_fill(sample == 0, torch.inf).min()
            extremes = torch.stack([smallest, largest]).float()
        self.state.unread_ranges.append((self.state.site(), op, extremes))

    def end_step(self) -> None:
        """Reads the step's ranges, for one wait on each device."""
        unread, self.state.unread_ranges = self.state.unread_ranges, []
        with unobserved():
            for device in dict.fromkeys(extremes.device for *_, extremes in unread):
                own = [each for each in unread if each[2].device == device]
                values = torch.stack([extremes for *_, extremes in own]).tolist()
                for (site, op, _), (smallest, largest) in zip(own, values, strict=True):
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
        """An EMA mixes weights into its own, outside autograd, although their update was skipped.

        A difference or a multiple of the weights may only be for a log, so it counts as the weights
        themselves until it is mixed in.
        """
        if not _is_upkeep(args):
            return
        targets = written(op, args, kwargs) if mutates(op) else outputs_of(result)
        stores = [storage_of(tensor) for tensor in targets]
        read = [
            each for each in map(storage_of, tensors_in(args)) if id(each) not in map(id, stores)
        ]
        if any(id(each) in self.state.idle_weights or hasattr(each, _IDLE) for each in read):
            if op in _MIXING:
                self.state.note(Moment.AVERAGE_AFTER_SKIP)
            else:
                for each in stores:
                    setattr(each, _IDLE, True)


def _is_upkeep(args: Any) -> bool:
    """Whether the op is outside both forward and backward, as an optimizer's or an EMA's are."""
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
    return not is_recorded and not in_backward()
