"""Discrete results, such as indices and masks, that rounding decided otherwise than FP32 would."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ampcheck.diagnosis.inspectors.blame import Analysis, Blame, Locator
from ampcheck.diagnosis.inspectors.shadow_values import ShadowedCall, Store, disagreement
from ampcheck.instrument.ops import by_name, op_name, outputs_of, overloads, storage_of, tensors_in
from ampcheck.records.plan import Plan

_RANKING = overloads("sort topk argmax argmin max.dim min.dim kthvalue")
_NOTABLE = 4.0
"""In epsilons: rounding alone moves about one such share of values across a threshold."""
_NEAR_TIE = 16.0
"""In epsilons, of the spread of what is ranked. An error above it reorders more than near ties."""


class Choices:
    """Tells a choice between near ties from one that rounding has ruined.

    In training a choice counts once it reaches what is differentiated, which a logged accuracy
    never does. In inference every choice counts.
    """

    def __init__(self, analysis: Analysis, store: Store, locator: Locator, plan: Plan) -> None:
        self._analysis, self._store, self._locator, self._plan = analysis, store, locator, plan

    def compare(self, call: ShadowedCall, output: Tensor, exact: Tensor) -> None:
        origin, epsilon = call.rounded_by, self._plan.mode.epsilon
        if origin is None or output.shape != exact.shape or output.equal(exact):
            return
        name = self._locator.name(op_name(call.op))
        if call.op in _RANKING:
            error, limit = self._error_against_spread(call), _NEAR_TIE * epsilon
        else:
            error, limit = float((output != exact).float().mean()), _NOTABLE * epsilon
        worst = max(call.inputs, key=lambda shadow: shadow.error)
        is_by_chance = self._plan.infers and call.op not in _RANKING and not worst.cause
        if error > limit and not is_by_chance:
            choice = worst.cause or replace(origin, error=error, magnified_by=name)
            storage_of(output)._ampcheck_choice = "decision", choice
        elif call.op in _RANKING or self._plan.infers:
            choice = replace(origin, op=name, site=self._locator.site())
            storage_of(output)._ampcheck_choice = "ranking", choice
        if self._plan.infers:
            self._count(*storage_of(output)._ampcheck_choice)

    def _error_against_spread(self, call: ShadowedCall) -> float:
        """A ranking ignores what all its values share, and rounding does not."""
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
        inputs = tensors_in(args)
        marks = (getattr(storage_of(tensor), "_ampcheck_choice", None) for tensor in inputs)
        mark = min(filter(None, marks), key=lambda each: each[0] != "decision", default=None)
        if mark is None:
            return
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            self._count(*mark)
        else:
            for output in outputs_of(result):
                storage_of(output)._ampcheck_choice = mark

    def made(self, tensor: Tensor) -> bool:
        """Whether the tensor comes from a choice that FP32 would have made otherwise."""
        return hasattr(storage_of(tensor), "_ampcheck_choice")

    def _count(self, kind: str, choice: Blame) -> None:
        """`kind` is the field of `Analysis` that keeps the first such choice."""
        if getattr(self._analysis, kind) is None:
            setattr(self._analysis, kind, choice)
