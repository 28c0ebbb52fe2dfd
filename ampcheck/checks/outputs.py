"""`outputs`: every example's outputs are FP32's, within what rounding explains."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from ampcheck.checks._shared import broken, broken_in_fp32, verdict
from ampcheck.compare.comparison import Deviation, Errors, worst_of
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.causes import unexplained
from ampcheck.diagnosis.findings import percent
from ampcheck.diagnosis.inspectors.blame import Analysis
from ampcheck.diagnosis.numerics import analysis_of, attention_mask, near_ties
from ampcheck.diagnosis.sources import inconclusive, single_source
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.errors import InputError
from ampcheck.records.outputs import example_errors
from ampcheck.records.run import Run
from ampcheck.verdict import Finding, Verdict

EXAMPLE_FLOOR = 16.0
"""In epsilons of the mode: as for one parameter's gradient, it is the worst of many."""
CHOICE_FLOOR = 8.0
"""In epsilons: the share of labels that may differ where no op shows why."""
POWERLESS = 1.0
"""With this limit, an output of zero would pass."""
_REPEATED_STEPS = 2


class _Difference(NamedTuple):
    """How one output differs in one step."""

    error: float
    """That of its worst example. For labels and tokens, the share of all that differ."""
    step: int
    example: int


def without_outputs(experiment: Experiment) -> str | None:
    if "compute_outputs" in experiment.runner.functions or not experiment.trains:
        return None
    return "The case trains, and has no compute_outputs."


def outputs(experiment: Experiment) -> Iterator[Verdict]:
    comparison = experiment.inference
    if comparison.mixed.is_broken:
        yield broken(experiment, comparison.mixed)
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    _require_comparable(experiment)
    seen = _errors(comparison.reference, comparison.mixed)
    metrics = {"output_error": max(seen.values()), "batches": comparison.mixed.steps}
    warnings: list[Finding] = []
    for name in sorted(seen, key=lambda name: -seen[name]):
        reason, found = _judge(experiment, name)
        if reason:
            yield verdict(experiment, "failed", reason, *found, metrics=metrics)
        else:
            warnings += [each for each in found if each.code not in {w.code for w in warnings}]
    yield verdict(experiment, "passed", "", *warnings, metrics=metrics)


def _require_comparable(experiment: Experiment) -> None:
    comparison = experiment.inference
    reference = comparison.reference
    if not all(reference.outputs):
        raise InputError(
            "The outputs hold no numbers, so there is nothing to compare. Return tensors or "
            "numbers, nested in tuples, lists or dicts: token ids, say, and not their text."
        )
    plan = replace(reference.plan, steps=min(_REPEATED_STEPS, reference.steps), repeat=1)
    again = experiment.run(plan, "repeat, to see the noise", comparison.mixed)
    for name, error in _errors(reference, again).items():
        # A GPU's own noise is FP32's rounding, far below that of 16 bits.
        if error > 2.0**-10:
            raise InputError(
                f"{name} differs by {percent(error)} between two FP32 runs, so runs cannot be "
                "compared. Draw random numbers from the generators of torch, NumPy or random, and "
                "keep times and counters out of the outputs."
            )


def _differences(reference: Run, run: Run, name: str) -> list[_Difference]:
    found = []
    for step, (seen, expected) in enumerate(zip(run.outputs, reference.outputs, strict=False)):
        if run.token_checksums[step] != reference.token_checksums[step]:
            break  # A near tie has sent a script's generation another way.
        is_alike = name in expected and name in seen and seen[name].shape == expected[name].shape
        if name in expected and expected[name].is_optional and not is_alike:
            continue
        if name in expected and name not in seen:
            found.append(_Difference(1.0, step, 0))
        elif name in expected:
            errors = example_errors(seen[name], expected[name])
            error = errors.mean() if expected[name].is_discrete else errors.max()
            found.append(_Difference(float(error), step, int(errors.argmax())))
    return found


def _is_discrete(reference: Run, name: str) -> bool:
    return any(step[name].is_discrete for step in reference.outputs if name in step)


def _error(reference: Run, name: str, run: Run, steps: range | None = None) -> Errors:
    errors = [d.error for d in _differences(reference, run, name) if not steps or d.step in steps]
    return {name: (fmean if _is_discrete(reference, name) else max)(errors or [0.0])}


def _errors(reference: Run, run: Run) -> Errors:
    names = dict.fromkeys(name for step in reference.outputs for name in step)
    return {name: _error(reference, name, run)[name] for name in names}


def _judge(experiment: Experiment, name: str) -> tuple[str, list[Finding]]:
    """The reason for which this output fails, with its cause; or no reason, and any warnings."""
    comparison, epsilon = experiment.inference, experiment.target.mode.epsilon
    run, reference = comparison.mixed, comparison.reference
    is_discrete = _is_discrete(reference, name)
    floors = {name: (CHOICE_FLOOR if is_discrete else EXAMPLE_FLOOR) * epsilon}
    harmless = 0.0 if is_discrete else floors[name]
    differing = [each for each in _differences(reference, run, name) if not each.error <= harmless]
    if not differing:
        return "", []
    worst, errors = max(differing), partial(_error, reference, name)

    def analysis() -> Analysis:
        plan = replace(run.plan, steps=differing[-1].step + 1)
        return analysis_of(experiment, plan, differing[0].step)

    if is_discrete and analysis().decision is None and (ties := near_ties(run, analysis())):
        return "", [replace(ties, severity="warning")]
    if is_discrete and analysis().decision:
        floors = {name: 0.0}  # These are no near ties, so only the controls can excuse them.
    deviation = comparison.deviation(errors, floors)
    if not deviation.fails:
        steps = range(worst.step, worst.step + 1)
        floors = {name: floors[name] or CHOICE_FLOOR * epsilon}
        if fault := single_source(
            experiment, comparison, partial(errors, steps=steps), floors, steps
        ):
            return f"In batch {worst.step}, {fault[0]}", [fault[1]]
        return "", inconclusive(run, name, [deviation], POWERLESS)
    if not is_discrete and (ties := _only_near_ties(run, analysis(), deviation)):
        return "", [ties]
    return _reason(worst, deviation, is_discrete), [_cause(experiment, analysis(), name)]


def _only_near_ties(run: Run, analysis: Analysis, deviation: Deviation) -> Finding | None:
    """A warning, where the values are right for the choices that the mode happened to make."""
    error = {deviation.name: analysis.errors.get(deviation.name, deviation.seen)}
    if analysis.decision or worst_of(error, deviation.limits).fails:
        return None
    ties = near_ties(run, analysis)
    return ties and replace(ties, severity="warning")


def _reason(worst: _Difference, deviation: Deviation, is_discrete: bool) -> str:
    place, name = f"example {worst.example} of batch {worst.step}", deviation.name
    limit = f"{percent(deviation.allowed)} is allowed"
    if is_discrete:
        share = percent(deviation.seen)
        return f"{share} of {name} differs from FP32's, as in {place}, and {limit}."
    if worst.error == float("inf"):
        return f"In {place}, {name} is infinite or NaN, and finite in FP32."
    return f"In {place}, {name} differs from FP32's by {percent(worst.error)}, and {limit}."


def _cause(experiment: Experiment, analysis: Analysis, name: str) -> Finding:
    run = experiment.inference.mixed
    blame = analysis.tensors.get(name) or analysis.decision or analysis.first_not_finite
    # Outputs that went through NumPy or Python's numbers have left their shadows behind.
    if blame := blame or next(iter(analysis.side_values.values()), None):
        return explain_blame(experiment.target.profile, run, blame)
    return attention_mask(run) or unexplained(run, "")
