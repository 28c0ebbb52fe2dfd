"""Finds the rounding behind a wrong discrete result, such as an index or a mask."""

from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import op_name, outputs_of, storage_of, tensors_in
from ampcheck.hooks.tags import Tag
from ampcheck.judge import floors
from ampcheck.numerics.near_ties import is_widespread
from ampcheck.numerics.shadows.blame import Analysis, Blame, Locator
from ampcheck.numerics.shadows.shadow_values import ShadowedCall, Store, disagreement
from ampcheck.run.plan import Plan
from ampcheck.run.watch.choices import RANKINGS, centred, ranked_scores

_BLAME = Tag[Blame]("wrong_choice")


class Choices:
    """Blames the choices that differ from their shadows' at more than near ties.

    In training, a choice counts once it reaches a differentiable computation, which a logged
    accuracy never does. In inference, every choice counts.
    """

    def __init__(self, analysis: Analysis, store: Store, locator: Locator, plan: Plan) -> None:
        self._analysis, self._store, self._locator, self._plan = analysis, store, locator, plan

    def compare(self, call: ShadowedCall, output: Tensor, exact: Tensor) -> None:
        """Compares a discrete output with `exact`, its FP32 counterpart."""
        origin, mode = call.rounded_by, self._plan.mode
        if origin is None or output.shape != exact.shape or output.equal(exact):
            return
        worst = max(call.inputs, key=lambda shadow: shadow.error)
        if call.op in RANKINGS:
            scores, dim = ranked_scores(call.op, call.args, call.kwargs)
            wanted = self._store.exact(call.args[0]).reshape(scores.shape)
            error = disagreement(centred(scores, dim), centred(wanted, dim))
            is_wrong = error > min(floors.per_tensor_rtol(mode), floors.sign_flip_rtol(mode))
        else:
            # Rounding alone moves about one epsilon of the values across a threshold, and no whole
            # number at all.
            error = float((output != exact).float().mean())
            is_wrong = error > floors.single_op_rtol(mode) or is_widespread(output, exact)
            is_wrong |= not any(shadow.values.frac().any() for shadow in call.inputs)
        if is_wrong or worst.error == inf:
            name = self._locator.name(op_name(call.op))
            blame = worst.cause or replace(origin, error=error, magnified_by=name)
            _BLAME.set(storage_of(output), blame)
            if self._plan.infers:
                self._analysis.decision = self._analysis.decision or blame

    def follow(self, args: Any, result: Any) -> None:
        """Passes an input's blame on to the outputs, or counts it if the op is differentiated."""
        inputs = tensors_in(args)
        if (blame := next(filter(None, map(self.behind, inputs)), None)) is None:
            return
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            self._analysis.decision = self._analysis.decision or blame
        else:
            for output in outputs_of(result):
                _BLAME.set(storage_of(output), self.behind(output) or blame)

    def behind(self, tensor: Tensor) -> Blame | None:
        """Returns the blame for a wrong choice that the tensor was computed from, if any."""
        return _BLAME.get(storage_of(tensor))
