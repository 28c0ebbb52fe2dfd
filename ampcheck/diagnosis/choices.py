"""Discrete results, such as indices and masks, that rounding decided otherwise than FP32 would."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ampcheck.diagnosis.blame import Analysis, Blame
from ampcheck.diagnosis.shadow_values import ShadowedCall
from ampcheck.instrument.ops import op_name, outputs_of, overloads, storage_of, tensors_in
from ampcheck.instrument.sites import Site

_RANKING = overloads("sort topk argmax argmin max.dim min.dim kthvalue")


class Choices:
    """A choice counts once it reaches what is differentiated. A logged accuracy never does."""

    def __init__(self, analysis: Analysis, notable_share: float) -> None:
        self._analysis, self._notable_share = analysis, notable_share

    def compare(self, call: ShadowedCall, output: Tensor, exact: Tensor, site: Site) -> None:
        origin = call.rounded_by
        if origin is None or output.shape != exact.shape or output.equal(exact):
            return
        share, name = float((output != exact).float().mean()), op_name(call.op)
        if call.op in _RANKING:
            storage_of(output)._ampcheck_choice = replace(origin, op=name, site=site)
        elif share > self._notable_share:
            storage_of(output)._ampcheck_choice = replace(origin, error=share, magnified_by=name)

    def follow(self, args: Any, result: Any) -> None:
        inputs = tensors_in(args)
        marks = (getattr(storage_of(tensor), "_ampcheck_choice", None) for tensor in inputs)
        choice: Blame | None = next(filter(None, marks), None)
        if choice is None:
            return
        analysis = self._analysis
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            for output in outputs_of(result):
                storage_of(output)._ampcheck_choice = choice
        elif choice.magnified_by is None:
            analysis.ranking = analysis.ranking or choice
        else:
            analysis.decision = analysis.decision or choice
