"""Records what a step does to its gradients, from the loss to the optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import hypot
from typing import Any, Literal

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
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
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site, last_line_of
from ampcheck.hooks.sketch import norms
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import inspected
from ampcheck.numerics.shadows.blame import is_custom
from ampcheck.run.record import Run
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.state import RunState


@dataclass(frozen=True, kw_only=True)
class Event:
    """One operation on a loss or a gradient, with the norm of its result.

    The kinds are:

        root      backward starts from this loss
        derived   a differentiable op in the forward pass
        function  the backward of a custom autograd function
        hook      the user's code, running inside backward
        unscale   the scaler unscales gradients
        write     other code changes or replaces a gradient
        read      other code computes something from a gradient
    """

    kind: Literal["root", "derived", "function", "hook", "unscale", "write", "read"]
    site: Site
    op: str | None = None
    size: float
    size_before: float = 0.0
    update: int
    """The number of updates that had been attempted before this event."""


def _size(tensors: Any) -> float:
    floating = [t for t in tensors if isinstance(t, Tensor) and t.is_floating_point()]
    return hypot(*norms(floating))


class GradientEvents(Inspector):
    """An inspector that records every `Event` of the inspected steps, in order."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.events: list[Event] = []
        self._backward_site = Site()

    def result(self) -> list[Event]:
        return self.events

    def before_backward(self, roots: list[Tensor]) -> None:
        self._backward_site = self.state.site()
        self._add(kind="root", site=self._backward_site, size=_size(roots))
        for node in _custom_nodes(roots):
            site = last_line_of(private.function_of(node).backward)
            node.register_hook(lambda out, into, site=site: self._note_function(site, out, into))

    def _note_function(self, site: Site, results: Any, incoming: Any) -> None:
        self._add(kind="function", site=site, size=_size(results), size_before=_size(incoming))

    def _add(self, **fields: Any) -> None:
        self.events.append(Event(update=len(self.state.run.updates), **fields))

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or self.state.is_stepping:
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        outputs = written(op, args, kwargs) if mutates(op) else outputs_of(result)
        if kind := self._kind(op, args, outputs):
            self._add(kind=kind, site=self.state.site(), op=op_name(op), size=_size(outputs))
        return result

    def _kind(self, op: Op, args: Any, outputs: list[Tensor]) -> Any:
        if in_backward():
            site = self.state.site()
            is_users = site.file is not None and site.line != self._backward_site.line
            return "hook" if is_users and not is_custom(current_node()) else None
        with unobserved():
            tensors = self.state.tensors.values()
            held = {id(storage_of(t.grad)) for t in tensors if t.is_leaf and t.grad is not None}
        if mutates(op) and any(id(storage_of(tensor)) in held for tensor in outputs):
            return "unscale" if self.state.is_unscaling else "write"
        inputs = tensors_in(args)
        if inputs and outputs and id(storage_of(inputs[0])) in held:
            # A result of the same shape is a new gradient, as in `p.grad = p.grad.clamp(...)`.
            return "write" if inputs[0].shape == outputs[0].shape else "read"
        return (
            "derived" if torch.is_grad_enabled() and any(t.requires_grad for t in inputs) else None
        )


def _custom_nodes(roots: list[Tensor]) -> Iterator[Any]:
    """Yields the custom autograd functions in the graph behind these tensors."""
    waiting, seen = [root.grad_fn for root in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if is_custom(node):
                yield node


def events_of(experiment: Experiment, run: Run, steps: int) -> list[Event]:
    """Reruns the first `steps` steps of the run, and returns their gradient events."""
    return inspected(experiment, run, GradientEvents, range(steps)) or []
