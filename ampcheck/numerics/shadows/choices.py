"""Tracks discrete results, such as indices and masks, that differ from FP32's due to rounding."""

from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hooks.ops import by_name, op_name, outputs_of, overloads, storage_of, tensors_in
from ampcheck.hooks.tags import Tag
from ampcheck.numerics import floors
from ampcheck.numerics.shadows.blame import Analysis, Blame, Locator
from ampcheck.numerics.shadows.shadow_values import ShadowedCall, Store, disagreement
from ampcheck.run.observations import FEW
from ampcheck.run.plan import Plan

_RANKING = overloads("sort topk argmax argmin max.dim min.dim kthvalue")
_KINDS = ("decision", "ranking", "same")


class Choice(NamedTuple):
    """A discrete result that was computed from rounded values."""

    kind: str
    """The field of `Analysis` that reports it, or "same" if there is nothing to report."""
    blame: Blame
    is_ruined: bool = False
    """Whether it certainly differs from FP32's result at more than near ties."""


_CHOICE = Tag[Choice]("choice")


def _is_widespread(result: Tensor, exact: Tensor) -> bool:
    """Whether so much of a mask or of a conversion to integers differs that it cannot be chance.

    A mask that selects few values is judged by those, and not by the many that it leaves out.
    """
    total = exact.numel()
    if exact.dtype == torch.bool:
        selected = int(exact.sum())
        total = min(selected, total - selected)
    return int((result != exact).sum()) >= max(FEW / 2, floors.NOISE * total)


class Choices:
    """Distinguishes a choice between near ties from one that rounding has made wrong.

    In training, a choice counts once it reaches a differentiable computation, which a logged
    accuracy never does. In inference, every choice counts.
    """

    def __init__(self, analysis: Analysis, store: Store, locator: Locator, plan: Plan) -> None:
        self._analysis, self._store, self._locator, self._plan = analysis, store, locator, plan

    def compare(self, call: ShadowedCall, output: Tensor, exact: Tensor) -> None:
        """Classifies a discrete output by comparing it with `exact`, its FP32 counterpart."""
        origin, mode = call.rounded_by, self._plan.mode
        if origin is None or output.shape != exact.shape:
            return
        name = self._locator.name(op_name(call.op))
        changed = float((output != exact).float().mean()) if output.numel() else 0.0
        choice = Choice("same", replace(origin, op=name, site=self._locator.site(), error=changed))
        if changed:
            if is_ranking := call.op in _RANKING:
                # A larger error, as a share of the values' spread, reorders more than near ties.
                error, limit = self._error_against_spread(call), floors.of_the_worst(mode)
            else:
                # Rounding alone moves about one epsilon of the values across a threshold.
                error, limit = changed, floors.of_one_value(mode)
            worst = max(call.inputs, key=lambda shadow: shadow.error)
            is_widespread = not is_ranking and _is_widespread(output, exact)
            # With few values, a single one that lies on a threshold is already a large fraction.
            may_be_chance = not (is_ranking or worst.cause or is_widespread)
            is_of_an_overflow = worst.error == inf
            is_too_large = error > limit or is_widespread or is_of_an_overflow
            if is_too_large and not (may_be_chance and self._plan.infers):
                blame = worst.cause or replace(origin, error=error, magnified_by=name)
                choice = Choice("decision", blame, is_ruined=not may_be_chance)
            elif is_ranking or self._plan.infers:
                choice = choice._replace(kind="ranking")
        _CHOICE.set(storage_of(output), choice)
        if self._plan.infers:
            self._count(choice)

    def _error_against_spread(self, call: ShadowedCall) -> float:
        """Returns the error of the ranked values, relative to their spread.

        A common offset does not affect a ranking, but it does increase the rounding error.
        """
        values = call.args[0]
        is_flat = op_name(call.op).startswith("arg")
        dim = by_name(call.op, call.args, call.kwargs).get("dim", None if is_flat else -1)
        exact = self._store.exact(values)
        is_ranked = (exact > torch.finfo(torch.float16).min / 2) & exact.isfinite()  # Not masked.
        middle = exact.where(is_ranked, torch.nan).nanmean(dim, keepdim=True)
        errors = (values.float() - exact).where(is_ranked, 0)
        centred = (exact - middle).where(is_ranked, 0)
        return disagreement(centred + errors, centred)

    def follow(self, args: Any, result: Any) -> None:
        """Passes an input's choice on to the outputs, or counts it if the op is differentiated."""
        inputs, outputs = tensors_in(args), outputs_of(result)
        if (choice := self._weightiest(inputs)) is None:
            return
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            self._count(choice)
        else:
            for output in outputs:
                _CHOICE.set(storage_of(output), self._weightiest([output, *inputs]))

    def behind(self, tensor: Tensor) -> Choice | None:
        """Returns the choice between rounded values that the tensor was computed from, if any."""
        return _CHOICE.get(storage_of(tensor))

    def _weightiest(self, tensors: list[Tensor]) -> Choice | None:
        choices = filter(None, map(self.behind, tensors))

        def rank(choice: Choice) -> tuple[int, bool, float]:
            return _KINDS.index(choice.kind), not choice.is_ruined, -choice.blame.error

        return min(choices, key=rank, default=None)

    def _count(self, choice: Choice) -> None:
        """Records the first choice of each kind that differs from FP32's."""
        if choice.kind != "same" and getattr(self._analysis, choice.kind) is None:
            setattr(self._analysis, choice.kind, choice.blame)
