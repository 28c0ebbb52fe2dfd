"""Finds the line at which an update starts to depend on the loss scale.

The step is run in FP32 at two loss scales. In a correct step, every gradient is exactly
proportional to the scale until the scaler unscales it, and independent of the scale afterwards.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isfinite, log

from ampcheck.diagnosis.gradient_events import Event, events_of
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.wording import direct_step
from ampcheck.hooks.sites import Site
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.invariance import HIGH_SCALE, Dependence
from ampcheck.run.record import Run, SiteKind
from ampcheck.verdict import Finding

_UNSCALE_LAST = "Call scaler.unscale_(optimizer) after the last backward of the update"
_LET_THE_ENGINE_SCALE = (
    "Call engine.backward(loss). If you do, set zero_optimization.stage to 1: without ZeRO, some "
    "releases do not scale a float16 loss (https://github.com/deepspeedai/DeepSpeed/pull/8393)."
)
# Each of these is a finding code, a message and a fix.
_UNSCALED_LOSS = (
    "unscaled-loss",
    "backward() runs on this loss without scaling, but the scaler still divides its gradients by "
    "the loss scale.",
    "Call scaler.scale(loss).backward().",
)
_SCALE_IN_LOSS = (
    "scale-dependent",
    "The value computed here includes the loss scale, so the loss that is built from it is no "
    "longer simply proportional to the scale.",
    "Scale each loss exactly once, and divide gradients from torch.autograd.grad by "
    "scaler.get_scale() before they enter a penalty.",
)
_IGNORED_GRADIENT = (
    "backward-ignores-scale",
    "The result of this custom backward is not proportional to its incoming gradient, which "
    "carries the loss scale.",
    "Multiply the result by the incoming gradient, and do not clip or normalise it here.",
)
_CHANGED_WHILE_SCALED = (
    "scaled-gradients-changed",
    "Gradients are clipped or changed here while they are still multiplied by the loss scale.",
    "Call scaler.unscale_(optimizer) before this line, and after the update's last backward.",
)
_CHANGED_BY_SCALE = (
    "scale-dependent",
    "These gradients are changed here by an amount that depends on the loss scale.",
    "Do not unscale gradients again after scaler.unscale_(optimizer). If the gradients of several "
    "optimizers are used together, call unscale_ on each of them first.",
)
_UNSCALED_EARLY = (
    "scale-dependent",
    "Gradients are unscaled here, but a later backward pass adds scaled gradients to them.",
    f"{_UNSCALE_LAST}.",
)
_CHANGED_EARLY = (
    "scale-dependent",
    "This call may change the loss scale while another optimizer's gradients are still scaled by "
    "the old one, so they are then unscaled by the wrong factor.",
    "Call scaler.update() once, after scaler.step() of the last optimizer.",
)
_MIXED_SCALERS = (
    "scale-dependent",
    "Gradients scaled by one scaler are unscaled by another, whose scale differs.",
    "Use one scaler for all the losses that reach an optimizer.",
)
_UNEXPLAINED = (
    "scale-dependent",
    "The gradients or the settings that reach this update depend on the loss scale.",
    f"{_UNSCALE_LAST}, before anything reads the gradients, and clear them after every update.",
)


@dataclass(frozen=True)
class _Scaled:
    """An event, with the exponents p for which its result and its input grow as scale**p.

    An exponent of 1 means scaled, 0 means unscaled, and None means unknown.
    """

    event: Event
    power: float | None
    incoming_power: float | None


def _power(at_one: float, at_high: float) -> float | None:
    is_known = at_one > 0 and at_high > 0 and isfinite(at_one + at_high)
    return round(log(at_high / at_one, HIGH_SCALE), 4) if is_known else None


def explain_scale_dependence(experiment: Experiment, dependence: Dependence) -> Finding:
    """Returns the finding for the first operation that handles the loss scale wrongly."""
    run = dependence.high
    if dependence.change:
        code, message, fix = _CHANGED_EARLY
        return finding(run, code, dependence.change.site, message, fix)
    if run.plan.initial_scale is None:
        code, message, fix = _MIXED_SCALERS
        return finding(run, code, run.scalers[1].first_used, message, fix)
    low, high = (
        events_of(
            experiment,
            replace(each, plan=replace(each.plan, growth_interval=None)),
            each.plan.steps,
        )
        for each in (dependence.low, run)
    )
    events = [
        _Scaled(a, _power(a.size, b.size), _power(a.size_before, b.size_before))
        for a, b in zip(low, high, strict=False)
        if (a.kind, a.op) == (b.kind, b.op)
    ]
    # After the first wrong update the weights differ, so later events cannot be compared.
    events = [each for each in events if each.event.update <= dependence.update]
    for event, (code, message, fix) in _faults(events):
        if code == "unscaled-loss" and SiteKind.ENGINE_MADE in run.sites:
            fix = _LET_THE_ENGINE_SCALE
        return finding(run, code, event.site, message, fix, event.op)
    update = run.updates[dependence.update]
    if update.scaler is None:
        return direct_step(run, update.site)
    code, message, fix = _UNEXPLAINED
    reads = (each.event.site for each in events if each.event.kind == "read" and each.power)
    return finding(run, code, next(reads, update.site), message, fix)


def scaled_log(run: Run, site: Site) -> Finding:
    """Returns a warning about a value that is read while it is multiplied by the loss scale.

    It is only a warning, because the code may divide the number in Python, where ampcheck cannot
    see it.
    """
    message = (
        "The value that is read here is still multiplied by the loss scale. If you log it or "
        "compare it with a threshold, it is thousands of times too large."
    )
    fix = "Read gradients after scaler.unscale_(optimizer), or divide by scaler.get_scale()."
    return finding(run, "scale-dependent", site, message, fix, severity="warning")


def _faults(events: list[_Scaled]) -> Iterator[tuple[Event, tuple[str, str, str]]]:
    first_scaled: Event | None = None
    unscaling: Event | None = None
    for each in events:
        event, power = each.event, each.power
        if event.kind == "unscale":
            first_scaled, unscaling = None, event
        elif event.kind == "root":
            if unscaling is not None and unscaling.update == event.update:
                yield unscaling, _UNSCALED_EARLY
            if power == 0:
                yield event, _UNSCALED_LOSS
            elif power not in (None, 1):
                yield first_scaled or event, _SCALE_IN_LOSS
            first_scaled = unscaling = None
        elif power is None:
            continue
        elif event.kind == "derived" and power:
            first_scaled = first_scaled or event
        elif event.kind == "function" and each.incoming_power not in (None, power):
            yield event, _IGNORED_GRADIENT
        elif event.kind == "hook" and power not in (0, 1):
            yield event, _CHANGED_WHILE_SCALED
        elif event.kind == "write" and power != (0 if unscaling else 1):
            yield event, _CHANGED_BY_SCALE if unscaling else _CHANGED_WHILE_SCALED
