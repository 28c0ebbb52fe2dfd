"""Tries the fix: finds the fewest modules or lines that must stay in FP32 for the check to pass."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ampcheck.cases.source import LiveSource, ScriptSource
from ampcheck.errors import InputError
from ampcheck.hardware.modes import BASELINE
from ampcheck.hooks.sites import Site
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.fp32_search import ROUNDS, fewest_in_fp32
from ampcheck.numerics.inspecting import analysis_of_step
from ampcheck.performance.estimates import Estimator
from ampcheck.performance.tracing import StepFailed
from ampcheck.report.places import relative
from ampcheck.run.distances import owner
from ampcheck.run.plan import Fp32Region, Submodule
from ampcheck.text import listed
from ampcheck.verdict import Finding, Verdict

_ROUNDINGS = {"forward-overflow", "backward-overflow", "flushed-to-zero", "precision-loss"}
_FIXABLE = _ROUNDINGS | {"constant-overflow", "missing-kernel", "dtype-mismatch", "banned-op"}
_MAYBE_FIXABLE = {"lost-updates", "gradient-underflow", "not-finite", "differs-from-fp32"}

Judge = Callable[[Experiment], Verdict]


def keeping(experiment: Experiment, regions: Iterable[Fp32Region]) -> Experiment:
    """The same experiment, with these regions in FP32 as well."""
    kept = dict.fromkeys([*experiment.in_fp32, *regions])
    return replace(experiment, in_fp32=tuple(each for each in kept if not _is_inside(each, kept)))


def _is_inside(region: Fp32Region, others: Iterable[Fp32Region]) -> bool:
    outer = (each.name for each in others if isinstance(each, Submodule))
    return isinstance(region, Submodule) and any(region.name.startswith(f"{n}.") for n in outer)


def outermost(modules: tuple[Submodule, ...]) -> list[str]:
    """The names of the modules that lie inside none of the others, with layer 2 before layer 10."""
    names = {each.name for each in modules if not _is_inside(each, modules)}
    return sorted(
        names,
        key=lambda name: [part.rjust(9) if part.isdigit() else part for part in name.split(".")],
    )


def widen(module: Submodule, kept: tuple[Fp32Region, ...]) -> Submodule | None:
    """The module or, if it is in FP32 already, the nearest around it that is not.

    None where that would be the whole model.
    """
    while module.name and (module in kept or _is_inside(module, kept)):
        module = Submodule(owner(module.name))
    return module if module.name else None


def can_be_cured_in_fp32(cause: Finding) -> bool:
    """Whether the fault lies in the arithmetic of a module, or in how its weights are stored."""
    return bool(cause.module) and cause.code in _FIXABLE | _MAYBE_FIXABLE


def module_at_fault(experiment: Experiment, cause: Finding) -> Submodule | None:
    """The module on which `keep_fp32` could remove this fault, unless it is in FP32 already."""
    is_fixable = experiment.target.mode.autocast and cause.code in _FIXABLE
    # Under an FSDP policy the weights arrive in 16 bits, whatever autocast does.
    if not (is_fixable and cause.module) or experiment.mixed.sharding.policy:
        return None
    return Submodule(cause.module)


def line_at_fault(cause: Finding) -> Site | None:
    site = Site(**{name: getattr(cause, name) for name in Site().as_fields()})
    return site if cause.code in _ROUNDINGS else None


def without(experiment: Experiment, cause: Finding) -> Experiment:
    """The experiment with the module at fault in FP32, or else the line; or else itself."""
    for region in module_at_fault(experiment, cause), line_at_fault(cause):
        if region and (further := keeping(experiment, [region])).in_fp32 != experiment.in_fp32:
            return further
    return experiment


def overflowing_modules(experiment: Experiment, cause: Finding) -> list[Submodule]:
    """Each of these holds a value that is out of range, so no fix can do without it."""
    broken = experiment.mixed.not_finite
    if broken is None or cause.code != "forward-overflow":
        return []
    overflows = analysis_of_step(experiment, experiment.mixed, broken.step).overflows
    return [Submodule(blame.site.module) for blame in overflows if blame.site.module]


def with_tried_fix(experiment: Experiment, judge: Judge, verdict: Verdict) -> Verdict:
    """The failed verdict, whose first finding now says what came of trying its fix."""
    cause = verdict.findings[0]
    if cause.tried:
        return verdict
    trials = _Trials(experiment, judge, cause)
    if modules := fewest_in_fp32(trials.next_modules, trials.passes, trials.overflowing):
        names = outermost(modules)
        call = ", ".join(["model", *(f'"{name}"' for name in names)])
        cost = cost_of(experiment, tuple(map(Submodule, names)))
        fix = (
            f"ampcheck.keep_fp32({call}) (tried: the check then passes{cost and f', and {cost}'}). "
            f"Or by hand: {cause.fix[0].lower()}{cause.fix[1:]}"
        )
    elif lines := fewest_in_fp32(trials.next_line, trials.passes):
        fix = f"{cause.fix} (Tried: with {_named(lines)} in float32, the check passes.)"
    elif trials.first:
        fix = (
            f"{cause.fix} (Tried keeping {_named(trials.first)} in float32: the check still fails.)"
        )
        # The shadows show an overflow for certain, but only suggest which rounding matters.
        if cause.code == "precision-loss":
            lead = "No run has confirmed this as the cause, but the difference first appears here:"
            cause = replace(cause, message=f"{lead} {cause.message}")
    else:
        return verdict
    return replace(verdict, findings=(replace(cause, fix=fix, tried=True), *verdict.findings[1:]))


def _named(regions: Iterable[Submodule | Site]) -> str:
    names = (each.in_full if isinstance(each, Site) else each.name for each in regions)
    return listed(list(dict.fromkeys(names)), ROUNDS)


class _Trials:
    """Runs a check with more and more in FP32. Each trial's own finding names the next suspect."""

    def __init__(self, experiment: Experiment, judge: Judge, cause: Finding) -> None:
        self._experiment, self._cause = experiment, cause
        self._verdict = cache(lambda kept: judge(keeping(experiment, kept)))
        self.overflowing: set[Submodule] = set()
        self.first: tuple[Submodule | Site, ...] = ()

    def passes(self, kept: tuple[Submodule | Site, ...]) -> bool:
        self.first = self.first or kept
        return bool(self._verdict(kept).outcome == "passed")

    def _cause_with(self, kept: tuple[Fp32Region, ...]) -> Finding | None:
        if not kept:
            return self._cause
        verdict: Verdict = self._verdict(kept)
        return verdict.findings[0] if verdict.outcome == "failed" else None

    def next_modules(self, kept: tuple[Submodule, ...]) -> list[Submodule]:
        trial, cause = keeping(self._experiment, kept), self._cause_with(kept)
        if cause is None or (module := module_at_fault(self._experiment, cause)) is None:
            return []
        if overflowing := [each for each in overflowing_modules(trial, cause) if each not in kept]:
            self.overflowing.update(overflowing)
            return overflowing
        wider = widen(module, trial.in_fp32)
        return [wider] if wider else []

    def next_line(self, kept: tuple[Site, ...]) -> list[Site]:
        """For code outside a submodule, or with casts of its own."""
        cause = self._cause_with(kept)
        line = line_at_fault(cause) if cause else None
        return [line] if line and line not in self._experiment.in_fp32 else []


def cost_of(experiment: Experiment, regions: tuple[Fp32Region, ...]) -> str:
    """A clause on what the fix does to the step time, or nothing where that cannot be told."""
    profile, mode = experiment.target.profile, experiment.target.mode
    if profile.is_cpu or not experiment.has_costs:
        return ""
    # A step that raises has no time of its own to compare with.
    other, name = (BASELINE, "in FP32") if experiment.mixed.crash else (mode, "without it")
    repaired = Estimator(partial(experiment.executor.trace, in_fp32=regions))
    try:
        after = repaired.estimate(profile, mode).time.step_ms
        before = experiment.estimator.estimate(profile, other).time.step_ms
    except (StepFailed, InputError):
        return ""
    batch = f" at batch {experiment.executor.size:,}" if experiment.executor.size else ""
    return f"a step takes an estimated {after / before:.2f} times as long as {name}{batch}"


def with_pointer_to_fix(experiment: Experiment, verdict: Verdict) -> Verdict:
    """The failed verdict, with the `ampcheck fix` command where that can be expected to help."""
    cause, target, source = verdict.findings[0], experiment.target, experiment.runner.source
    mode = target.mode
    if mode.autocast:
        can_help = "keep_fp32(model" in cause.fix and not mode.float8_layers
    else:
        # A weight that overflows as the model is cast belongs to no module's call.
        is_curable = can_be_cured_in_fp32(cause) or cause.code == "forward-overflow"
        can_help = mode.casts_model and not mode.master_weights and is_curable
    if not can_help or isinstance(source, LiveSource):
        return verdict
    case = relative(str(source.path), Path.cwd())
    if isinstance(source, ScriptSource):
        case = shlex.join(
            [*(["-m", source.module] if source.module else [case]), *source.arguments]
        )
    elif source.case_name:
        case = f"{case}::{source.case_name}"
    profile = (
        "detected" if target.profile.real and not target.profile.is_cpu else target.profile.name
    )
    command = shlex.join(["ampcheck", "fix", case, "--profile", profile, "--mode", mode.name])
    cause = replace(cause, fix=f"{cause.fix}\nTo get a fix that needs only torch, run: {command}")
    return replace(verdict, findings=(cause, *verdict.findings[1:]))
