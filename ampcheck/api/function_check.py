"""Judges one call of a function, by the measures of the `outputs` and `gradients` checks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2
from typing import Any, ClassVar, Self

from ampcheck.cases.settings import Settings
from ampcheck.checks._shared import Judgement, broken, inconclusive, verdict
from ampcheck.checks.outputs import failures_of_output
from ampcheck.diagnosis.not_finite import explain_uncured
from ampcheck.drivers.function import CallRunner
from ampcheck.errors import InputError
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.target import Target
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import LOWEST_SCALE, REPEATABLE, Comparison, Deviation, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.gradients import gradient_error, gradient_underflow
from ampcheck.numerics.inspecting import analysis_of_step
from ampcheck.numerics.measure import Measure
from ampcheck.numerics.outputs import lost_variation, output_error, output_subjects
from ampcheck.numerics.shadows.blame import Blame
from ampcheck.run.distances import WHOLE, joint_error, joint_norm
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run
from ampcheck.text import percent
from ampcheck.verdict import Verdict

IN_FP32 = Plan(mode=FP32, steps=1, infers=True)
"""The plan of a call's reference."""
_SATURATING = ("tanh", "sigmoid", "softmax", "log_softmax")
_NOISE_RATIO = 100
"""16-bit rounding noise is thousands of times as large as FP32's."""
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
    _require_comparable(experiment)
    judgement = Judgement(experiment)
    for subject in output_subjects(reference):
        yield from failures_of_output(judgement, subject)
    # Where the mode casts the inputs, 16-bit outputs were asked for, however little they vary.
    if not experiment.target.mode.casts_model:
        yield from judgement.failures([lost_variation(experiment)])
    if reference.overflowed_steps:
        reason = "A gradient is not finite in FP32 too. Change the inputs, or pass gradients=False."
        yield verdict(experiment, "error", reason)
    elif mixed.overflowed_steps:
        reason = "A gradient is infinite or NaN, but it is finite in FP32."
        yield verdict(experiment, "failed", reason, explain_uncured(experiment, mixed, 0))
    elif reference.first_gradients:
        yield from _failures_of_gradients(judgement)
    yield judgement.passed()


def _failures_of_gradients(judgement: Judgement) -> Iterator[Verdict]:
    experiment = judgement.experiment
    error = gradient_error(experiment, experiment.comparison)
    measures = gradient_underflow(experiment, experiment.comparison), error
    for failure in judgement.failures(map(_without_steps, measures)):
        if _is_constant(experiment) or _is_saturated(experiment):
            cause = failure.findings[0]
            judgement.warnings.append(replace(cause, code="inconclusive", severity="warning"))
            return
        yield failure
    whole = error.deviation.of(Subject(WHOLE))
    judgement.warnings += inconclusive(error, whole, "the gradient", widest=1.0)


def _is_constant(experiment: Experiment) -> bool:
    """Whether the true gradient is zero, as that of the sum of a softmax is.

    FP32's gradient is then only its own rounding noise, which any change of the inputs alters.
    """
    comparison = experiment.comparison
    expected = comparison.reference.first_gradients

    def error(run: Run) -> float:
        return joint_error(run.first_gradients, expected, list(expected))

    if not joint_norm(expected, expected):
        return True
    is_noise = any(error(control) > floors.MOST for control in comparison.controls(steps=1))
    return is_noise and error(comparison.mixed) > _NOISE_RATIO


def _is_saturated(experiment: Experiment) -> bool:
    """Whether the gradients are wrong only because an activation is flat at all of these inputs.

    torch computes these derivatives from the rounded result, as in 1 - tanh**2. Where that has
    rounded to 1, the relative error is large, but the gradient is next to zero in FP32 too.
    """
    blames = analysis_of_step(experiment, experiment.mixed, 0).gradients.values()
    return bool(blames) and all(map(_is_of_saturation, blames))


def _is_of_saturation(blame: Blame) -> bool:
    if blame.kind == "underflow":  # A softmax also shrinks gradients when it is far from flat.
        return blame.op in ("tanh", "sigmoid")
    return blame.op in _SATURATING and blame.magnified_by == blame.op


def _without_steps(measure: Measure) -> Measure:
    """Words a gradient's error for a call, which has no steps and no model."""

    def describe(part: Deviation) -> tuple[int, str]:
        subject = (
            "The gradient" if part.subject.name == WHOLE else f"The gradient of {part.subject}"
        )
        share, limit = percent(part.seen), percent(part.allowed)
        return 0, f"{subject} differs from FP32's by {share}, and {limit} is allowed."

    return replace(measure, describe=describe)


def _require_comparable(experiment: Experiment) -> None:
    mixed, reference = experiment.comparison.mixed, experiment.comparison.reference
    if not (subjects := output_subjects(reference)):
        raise InputError(
            "The function returned no numbers, so there is nothing to compare. It must return "
            "tensors, arrays or numbers, which may be nested in tuples, lists or dicts."
        )
    # Noise in the outputs would widen the limits, but a run that is within the floor needs none.
    floor = floors.of_the_worst(experiment.target.mode)
    if all(output_error(mixed, reference, subject) <= floor for subject in subjects):
        return
    again = experiment.run(replace(reference.plan, repeat=1), "repeat, to measure noise")
    for subject in subjects:
        if (error := output_error(again, reference, subject)) > REPEATABLE:
            raise InputError(
                f"The function is random: its {subject} differs by {percent(error)} between two "
                "FP32 calls with the same seeds. Draw its random numbers from the generators of "
                "torch, NumPy or random, and keep times and counters out of its result."
            )
