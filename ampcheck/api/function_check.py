"""Judges one call of a function, by the questions of the `outputs` and `gradients` checks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2
from typing import Any, ClassVar, Self

from ampcheck.cases.settings import Settings
from ampcheck.checks._endings import broken
from ampcheck.checks._judging import Judgement, failure, verdict
from ampcheck.checks.gradients import gradient_question
from ampcheck.checks.outputs import output_failures
from ampcheck.diagnosis.not_finite import explain_uncured
from ampcheck.drivers.function import CallRunner
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.target import Target
from ampcheck.numerics.comparison import LOWEST_SCALE, Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.plan import Plan
from ampcheck.verdict import Verdict

IN_FP32 = Plan(mode=FP32, steps=1, infers=True)
"""The plan of a call's reference."""
_SCALED_SIZE = 2.0**9
"""The loss scale brings a typical gradient to this size, which leaves float16 room for outliers."""
_HIGHEST_SCALE = 2.0**15
"""The gradients that enter the function are up to 1.5, and must fit float16 once scaled."""
_BACKOFF = 16
"""The divisor of the scale after an overflow. A `GradScaler` uses 2, but each try costs a run."""


@dataclass
class CallExperiment(Experiment):
    """An experiment whose single step is the call, with its backward pass."""

    has_costs: ClassVar[bool] = False

    @classmethod
    def of(cls, runner: CallRunner, target: Target) -> Self:
        no_measurements: Any = None
        return cls(runner, no_measurements, target)

    @property
    def settings(self) -> Settings:
        return Settings()

    @cached_property
    def comparison(self) -> Comparison:
        plan = Plan(mode=self.target.mode, steps=1, infers=True, in_fp32=self.in_fp32)
        for scale in self._loss_scales():
            scaled = replace(plan, extra_loss_scale=scale)
            comparison = Comparison(self.runner, self.target.profile, scaled)
            if comparison.mixed.is_broken or not comparison.mixed.overflowed_steps:
                break
        return comparison

    def _loss_scales(self) -> Iterator[float]:
        """In fp16, a `GradScaler` would settle on a large scale at which nothing overflows."""
        if not self.target.mode.scales_loss:
            yield 1.0
            return
        largest = max(self.run(IN_FP32, "FP32 reference").peak_gradients.values(), default=0.0)
        scale = 2.0 ** round(log2(_SCALED_SIZE / max(largest, _SCALED_SIZE / _HIGHEST_SCALE)))
        while scale > LOWEST_SCALE:
            yield scale
            scale /= _BACKOFF
        yield LOWEST_SCALE


def judge_call(experiment: Experiment) -> Verdict:
    """Returns the first fault, or else a pass."""
    return next(_verdicts(experiment))


def _verdicts(experiment: Experiment) -> Iterator[Verdict]:
    mixed, reference = experiment.comparison.mixed, experiment.comparison.reference
    if mixed.is_broken or reference.is_broken:
        yield broken(experiment, mixed if mixed.is_broken else reference)
        return
    judgement = Judgement(experiment)
    yield from output_failures(judgement)
    if reference.overflowed_steps:
        reason = "A gradient is not finite in FP32 too. Change the inputs, or pass gradients=False."
        yield verdict(experiment, "error", reason)
    elif mixed.overflowed_steps:
        reason = "A gradient is infinite or NaN, but it is finite in FP32."
        yield failure(experiment, reason, lambda: explain_uncured(experiment, mixed, 0))
    elif reference.first_gradients:
        yield from judgement.failures(gradient_question(experiment, experiment.comparison))
    yield judgement.passed()
