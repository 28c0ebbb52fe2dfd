"""Finds where an update starts to depend on the loss scale.

The step runs in FP32 at two scales. In a correct one every gradient is exactly proportional to
the scale until the scaler unscales it, and free of it afterwards.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import hypot, isfinite, log
from typing import Any, Literal

import torch
from torch import Tensor

from ampcheck.diagnosis.blame import is_custom
from ampcheck.diagnosis.findings import finding
from ampcheck.diagnosis.numerics import direct_step
from ampcheck.training.inspection import Inspection, Inspector
from ampcheck.training.plan import Plan
from ampcheck.training.run import Run
from ampcheck.training.runs import Runs
from ampcheck.training.sites import Site, last_line_of
from ampcheck.training.sketch import norm, sketch
from ampcheck.training.watcher import Watcher
from ampcheck.verdict import Finding
from ampcheck.virtual.ops import (
    Op,
    current_node,
    in_backward,
    mutates,
    op_name,
    outputs_of,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.virtual.patching import unobserved


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: Literal["root", "derived", "function", "hook", "unscale", "write"]
    site: Site
    op: str | None
    size: float
    size_before: float = 0.0


def _size(tensors: Any) -> float:
    floating = [t for t in tensors if isinstance(t, Tensor) and t.is_floating_point()]
    return hypot(*(norm(sketch(tensor)) for tensor in floating))


class GradientEvents(Inspector):
    """Lists what is done to gradients, from the loss to the optimizer."""

    def __init__(self, watcher: Watcher, inspection: Inspection) -> None:
        super().__init__(watcher, inspection)
        self.events: list[Event] = []
        self._backward_site = Site()

    def result(self) -> list[Event]:
        return self.events

    def before_backward(self, roots: list[Tensor]) -> None:
        self._backward_site = self.watcher.site()
        self.events.append(Event(kind="root", site=self._backward_site, op=None, size=_size(roots)))
        for node in _custom_nodes(roots):
            site = last_line_of(node._forward_cls.backward)
            node.register_hook(lambda out, into, site=site: self._note_function(site, out, into))

    def _note_function(self, site: Site, results: Any, incoming: Any) -> None:
        sizes = {"size": _size(results), "size_before": _size(incoming)}
        self.events.append(Event(kind="function", site=site, op=None, **sizes))

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or self.watcher.updates.is_stepping:
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        outputs = written(op, args, kwargs) if mutates(op) else outputs_of(result)
        if kind := self._kind(op, args, outputs):
            site = self.watcher.site()
            self.events.append(Event(kind=kind, site=site, op=op_name(op), size=_size(outputs)))
        return result

    def _kind(self, op: Op, args: Any, outputs: list[Tensor]) -> Any:
        if in_backward():
            site = self.watcher.site()
            is_users = site.file is not None and site.line != self._backward_site.line
            return "hook" if is_users and not is_custom(current_node()) else None
        with unobserved():
            tensors = self.watcher.tensors.values()
            held = {id(storage_of(t.grad)) for t in tensors if t.is_leaf and t.grad is not None}
        if mutates(op) and any(id(storage_of(tensor)) in held for tensor in outputs):
            return "unscale" if self.watcher.scalers.is_unscaling else "write"
        inputs = tensors_in(args)
        is_copy = bool(inputs and outputs) and inputs[0].shape == outputs[0].shape
        if is_copy and id(storage_of(inputs[0])) in held:
            return "write"  # As in `p.grad = p.grad.clamp(...)`.
        return (
            "derived" if torch.is_grad_enabled() and any(t.requires_grad for t in inputs) else None
        )


def _custom_nodes(roots: list[Tensor]) -> Iterator[Any]:
    waiting, seen = [root.grad_fn for root in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if is_custom(node):
                yield node


def events_of(runs: Runs, plan: Plan) -> list[Event]:
    inspected = replace(plan, inspection=Inspection(inspector=GradientEvents))
    return runs.run(inspected, "diagnosis").inspection or []


def explain_scale_dependence(runs: Runs, low: Run, high: Run) -> Finding:
    ratio = (high.plan.initial_scale or 1.0) / (low.plan.initial_scale or 1.0)

    def power(small: float, large: float) -> float | None:
        """Of the scale, to which a value is proportional."""
        is_known = small > 0 and large > 0 and isfinite(small + large)
        return round(log(large / small, ratio), 4) if is_known else None

    one, other = (events_of(runs, replace(r.plan, growth_interval=None)) for r in (low, high))
    pairs = [(a, b) for a, b in zip(one, other, strict=False) if (a.kind, a.op) == (b.kind, b.op)]
    first_scaled: Event | None = None
    for event, at_high in pairs:
        found = power(event.size, at_high.size)
        if event.kind == "derived" and found and first_scaled is None:
            first_scaled = event
        incoming = power(event.size_before, at_high.size_before)
        if found is not None and (fault := _fault(high, event, found, incoming, first_scaled)):
            return fault
        if event.kind == "unscale":
            first_scaled = None
    return _after_unscaling(high, [(a, power(a.size, b.size)) for a, b in pairs])


def _fault(
    run: Run, event: Event, power: float, incoming: float | None, first_scaled: Event | None
) -> Finding | None:
    if event.kind == "root" and power == 0:
        message = "This loss is differentiated unscaled, and the scaler then divides its gradients."
        return finding(
            run, "unscaled-loss", event.site, message, "Call scaler.scale(loss).backward()."
        )
    if event.kind == "root" and power != 1:
        return finding(
            run,
            "scale-dependent",
            (first_scaled or event).site,
            "From here on a value holds the loss scale, and the loss that is built from it is not "
            "simply proportional to the scale.",
            "Scale each loss exactly once, and divide gradients from torch.autograd.grad by "
            "scaler.get_scale() before they enter a penalty.",
            (first_scaled or event).op,
        )
    if event.kind == "function" and incoming is not None and power != incoming:
        return finding(
            run,
            "backward-ignores-scale",
            event.site,
            "This backward's result is not proportional to its incoming gradient, which carries "
            "the loss scale.",
            "Multiply the result by the incoming gradient, and do not clip or normalise it here.",
        )
    return None


def _after_unscaling(run: Run, events: list[tuple[Event, float | None]]) -> Finding:
    """Faults in what is done to finished gradients."""
    for index, (event, power) in enumerate(events):
        if event.kind not in ("write", "hook") or power is None:
            continue
        turns = [each.kind for each, _ in events[:index] if each.kind in ("root", "unscale")]
        is_unscaled = turns[-1:] == ["unscale"]
        if power == (0 if is_unscaled else 1) or (event.kind == "hook" and power == 0):
            continue
        if is_unscaled:
            message = "These gradients are changed here by an amount that depends on the scale."
            fix = "After scaler.unscale_(optimizer), its gradients need no further unscaling. Unscale every optimizer whose gradients are used together."
            return finding(run, "scale-dependent", event.site, message, fix, event.op)
        return finding(
            run,
            "scaled-gradients-changed",
            event.site,
            "Gradients are clipped or changed here while they still hold the loss scale.",
            "Call scaler.unscale_(optimizer) first, after the last backward of the update.",
            event.op,
        )
    if direct := next((update for update in run.updates if update.scaler is None), None):
        return direct_step(run, direct.site)
    for (event, _), (following, _) in zip(events, events[1:], strict=False):
        if event.kind == "unscale" and following.kind in ("derived", "root"):
            if not any(u.site.line == event.site.line for u in run.updates):
                message = "Gradients are unscaled here, and more scaled ones are added to them."
                fix = "Call scaler.unscale_(optimizer) after the last backward of the update."
                return finding(run, "scale-dependent", event.site, message, fix)
    return finding(
        run,
        "scale-dependent",
        run.updates[0].site,
        "The gradients or the settings that reach this update depend on the loss scale.",
        "Call scaler.unscale_(optimizer) before anything reads the gradients, and clear them "
        "after every update.",
    )
