"""Tries the fix: finds the fewest modules that must stay in FP32, and runs the check again."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import listed
from ampcheck.diagnosis.numerics import analysis_of_step
from ampcheck.errors import InputError
from ampcheck.hardware.modes import BASELINE
from ampcheck.instrument.sites import Site
from ampcheck.measure.estimates import Estimator
from ampcheck.measure.tracing import StepFailed
from ampcheck.records.differences import owner
from ampcheck.verdict import Finding, Verdict

_ROUNDINGS = {"forward-overflow", "backward-overflow", "flushed-to-zero", "precision-loss"}
_FIXABLE = _ROUNDINGS | {"constant-overflow", "missing-kernel", "dtype-mismatch", "banned-op"}
_ROUNDS = 4
"""Each round costs a whole check, and adds a module or goes one level outwards."""

Judge = Callable[[Experiment], Verdict]
Modules = tuple[str, ...]


def _is_in_a_module(experiment: Experiment, cause: Finding) -> bool:
    """Whether `keep_fp32` on the module at fault could remove this fault."""
    is_fixable = experiment.target.mode.autocast and cause.code in _FIXABLE and bool(cause.module)
    # Under an FSDP policy the weights arrive in 16 bits, whatever autocast does.
    return is_fixable and not experiment.mixed.sharding.policy


def without(experiment: Experiment, cause: Finding) -> Experiment:
    """The experiment with the module at fault in FP32, or else the line; or else itself."""
    if (
        _is_in_a_module(experiment, cause)
        and _outside(cause.module or "", experiment.keep_fp32) == cause.module
    ):
        return keeping(experiment, [cause.module or ""])
    return _with_line_kept(experiment, cause)


def _with_line_kept(experiment: Experiment, cause: Finding) -> Experiment:
    site = Site(**{name: getattr(cause, name) for name in Site().as_fields()})
    if cause.code not in _ROUNDINGS or site in experiment.keep_sites:
        return experiment
    return replace(experiment, keep_sites=(*experiment.keep_sites, site))


def keeping(experiment: Experiment, modules: Iterable[str]) -> Experiment:
    """The same experiment, with these modules in FP32 as well."""
    return replace(experiment, keep_fp32=_outermost({*experiment.keep_fp32, *modules}))


def with_tried_fix(experiment: Experiment, judge: Judge, verdict: Verdict) -> Verdict:
    """The failed verdict, whose first finding now says what came of trying its fix."""
    cause = verdict.findings[0]
    if cause.tried:
        return verdict
    kept, passes = (
        _search(experiment, judge, cause) if _is_in_a_module(experiment, cause) else ((), False)
    )
    if passes:
        call = ", ".join(["model", *(f'"{name}"' for name in kept)])
        fix = (
            f"ampcheck.keep_fp32({call}) (tried: the check then passes{_cost(experiment, kept)}). "
            f"Or by hand: {cause.fix[0].lower()}{cause.fix[1:]}"
        )
    elif lines := _search_lines(experiment, judge, cause):
        fix = f"{cause.fix} (Tried: with {listed(lines, _ROUNDS)} in float32, the check passes.)"
    elif kept:
        fix = f"{cause.fix} (Tried keeping {listed(list(kept))} in float32: the check still fails.)"
    else:
        return verdict
    return replace(verdict, findings=(replace(cause, fix=fix, tried=True), *verdict.findings[1:]))


def _search_lines(experiment: Experiment, judge: Judge, cause: Finding) -> list[str]:
    """The lines that make the check pass in FP32, for code outside a submodule or with casts."""
    trial = experiment
    for _ in range(_ROUNDS):
        if (further := _with_line_kept(trial, cause)) is trial:
            break
        verdict = judge(trial := further)
        if verdict.outcome == "passed":
            return list(dict.fromkeys(map(str, trial.keep_sites[len(experiment.keep_sites) :])))
        if verdict.outcome != "failed":
            break
        cause = verdict.findings[0]
    return []


def _cost(experiment: Experiment, kept: Modules) -> str:
    """A clause on what the fix does to the step time, or nothing where that cannot be told."""
    profile, mode = experiment.target.profile, experiment.target.mode
    if profile.is_cpu:
        return ""
    # A step that raises has no time of its own to compare with.
    other, name = (BASELINE, "in FP32") if experiment.mixed.crash else (mode, "without it")
    repaired = Estimator(partial(experiment.executor.trace, keep_fp32=kept))
    try:
        after = repaired.estimate(profile, mode).time.step_ms
        before = experiment.estimator.estimate(profile, other).time.step_ms
    except (StepFailed, InputError):
        return ""
    return f", and a step takes an estimated {after / before:.2f} times as long as {name}"


def _search(experiment: Experiment, judge: Judge, cause: Finding) -> tuple[Modules, bool]:
    needed: set[str] = set()
    kept: Modules = ()
    trial = experiment
    for _ in range(_ROUNDS):
        overflowing = overflowing_modules(trial, cause)
        suspect = _outside(cause.module or "", kept)
        if not (overflowing - set(kept) or suspect):
            break
        needed |= overflowing
        kept = _outermost({*kept, *(overflowing - set(kept) or [suspect])})
        trial = keeping(experiment, kept)
        verdict = judge(trial)
        if verdict.outcome == "passed":
            return _without_spares(experiment, judge, kept, needed), True
        if not verdict.findings or (cause := verdict.findings[0]).code not in _FIXABLE:
            break
    return kept, False


def overflowing_modules(experiment: Experiment, cause: Finding) -> set[str]:
    """Each of these holds a value that is out of range, so no fix can do without it."""
    broken = experiment.mixed.not_finite
    if broken is None or cause.code != "forward-overflow":
        return set()
    overflows = analysis_of_step(experiment, experiment.mixed, broken.step).overflows
    return {blame.site.module for blame in overflows if blame.site.module}


def _outside(module: str, kept: Modules) -> str:
    """The module itself, or the nearest one around it where it is in FP32 already."""
    while module and any(module == name or module.startswith(f"{name}.") for name in kept):
        module = owner(module)
    return module


def _outermost(modules: set[str]) -> Modules:
    inner = {name for name in modules for other in modules if name.startswith(f"{other}.")}
    return tuple(sorted(modules - inner))


def _without_spares(
    experiment: Experiment, judge: Judge, kept: Modules, needed: set[str]
) -> Modules:
    for name in sorted(set(kept) - needed):
        fewer = tuple(other for other in kept if other != name)
        if fewer and judge(keeping(experiment, fewer)).outcome == "passed":
            kept = fewer
    return kept
