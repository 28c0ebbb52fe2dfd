"""Tries out fixes: finds the fewest modules or lines to keep in FP32 so that a check passes."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ampcheck.cases.source import LiveSource, ScriptSource
from ampcheck.diagnosis.fix_file import supports_fix_file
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
    """Returns a copy of the experiment that also keeps these regions in FP32."""
    kept = dict.fromkeys([*experiment.in_fp32, *regions])
    return replace(experiment, in_fp32=tuple(each for each in kept if not _is_inside(each, kept)))


def _is_inside(region: Fp32Region, others: Iterable[Fp32Region]) -> bool:
    outer = (each.name for each in others if isinstance(each, Submodule))
    return isinstance(region, Submodule) and any(region.name.startswith(f"{n}.") for n in outer)


def outermost(modules: tuple[Submodule, ...]) -> list[str]:
    """Returns the names of the modules that are not inside another of them.

    They are sorted naturally, with layer 2 before layer 10.
    """
    names = {each.name for each in modules if not _is_inside(each, modules)}
    return sorted(
        names,
        key=lambda name: [part.rjust(9) if part.isdigit() else part for part in name.split(".")],
    )


def widen(module: Submodule, kept: tuple[Fp32Region, ...]) -> Submodule | None:
    """Returns the module itself or, if it is already in FP32, its nearest parent that is not.

    Returns None if that parent would be the whole model.
    """
    while module.name and (module in kept or _is_inside(module, kept)):
        module = Submodule(owner(module.name))
    return module if module.name else None


def can_be_cured_in_fp32(cause: Finding) -> bool:
    """Whether the fault lies in the arithmetic of a module, or in how its weights are stored."""
    return bool(cause.module) and cause.code in _FIXABLE | _MAYBE_FIXABLE


def module_at_fault(experiment: Experiment, cause: Finding) -> Submodule | None:
    """Returns the module on which `keep_fp32` could remove this fault, if there is one."""
    # It only leaves autocast, so it does nothing for code that casts by hand.
    is_fixable = experiment.mixed.uses_autocast and cause.code in _FIXABLE
    # An FSDP policy hands the module 16-bit weights, even with autocast disabled.
    if not (is_fixable and cause.module) or experiment.mixed.sharding.policy:
        return None
    return Submodule(cause.module)


def line_at_fault(cause: Finding) -> Site | None:
    """Returns the finding's line, if computing that line in FP32 could remove the fault."""
    site = Site(**{name: getattr(cause, name) for name in Site().as_fields()})
    return site if cause.code in _ROUNDINGS else None


def without(experiment: Experiment, cause: Finding) -> Experiment:
    """Returns the experiment with the faulty module in FP32 or, failing that, the faulty line.

    If neither would change anything, the same experiment is returned.
    """
    for region in module_at_fault(experiment, cause), line_at_fault(cause):
        if region and (further := keeping(experiment, [region])).in_fp32 != experiment.in_fp32:
            return further
    return experiment


def overflowing_modules(experiment: Experiment, cause: Finding) -> list[Submodule]:
    """Returns every module that overflows in the failing step. Any fix must include them all."""
    broken = experiment.mixed.not_finite
    if broken is None or cause.code != "forward-overflow":
        return []
    overflows = analysis_of_step(experiment, experiment.mixed, broken.step).overflows
    return [Submodule(blame.site.module) for blame in overflows if blame.site.module]


def tried_fix(experiment: Experiment, judge: Judge, cause: Finding) -> Finding:
    """Tries to remove a fault, and returns its finding with the edit that was tried as the fix."""
    if cause.tried:
        return cause
    trials = _Trials(experiment, judge, cause)
    by_hand = f"{cause.fix[:1].lower()}{cause.fix[1:]}"
    if modules := fewest_in_fp32(trials.next_modules, trials.passes, trials.overflowing):
        names = outermost(modules)
        call = ", ".join(["model", *(f'"{name}"' for name in names)])
        cost = cost_of(experiment, tuple(map(Submodule, names)))
        fix = (
            f"ampcheck.keep_fp32({call}) (tried: the check then passes{cost and f', and {cost}'}). "
            f"Call it once, after you build the model.\nOr by hand: {by_hand}"
        )
    elif lines := fewest_in_fp32(trials.next_line, trials.passes):
        # A line that still computes in 16 bits while the check passes was not the cause.
        in_16_bits = {each.site.plain for each in keeping(experiment, lines).mixed.ranges}
        if (suspect := line_at_fault(cause)) not in lines and suspect in in_16_bits:
            cause = trials.causes[lines[0]]
            by_hand = f"{cause.fix[:1].lower()}{cause.fix[1:]}"
        fix = (
            f"Keep every op of {_named(lines)} in float32 (tried: the check passes). One way: "
            f"{by_hand}"
        )
    elif not trials.first:
        return _with_pointer_to_fix(experiment, cause, cures_modules=False)
    elif cause.code == "precision-loss":
        # The shadows prove an overflow, but they only suggest which rounding matters.
        lead = "No run has confirmed this as the cause, but the difference first appears here:"
        cause = replace(cause, message=f"{lead} {cause.message}")
        fix = (
            f"None was found. With {_named(trials.first)} in float32 the check still fails, so "
            "look at where its inputs are rounded."
        )
    else:
        fix = (
            f"{cause.fix} (Tried: float32 for {_named(trials.first)} alone is not enough, "
            "and the check still fails.)"
        )
    return _with_pointer_to_fix(experiment, replace(cause, fix=fix, tried=True), bool(modules))


def _named(regions: Iterable[Submodule | Site]) -> str:
    names = (
        each.in_full if isinstance(each, Site) else f"module `{each.name}`" for each in regions
    )
    return listed(list(dict.fromkeys(names)), ROUNDS)


class _Trials:
    """Reruns a check with more and more regions in FP32.

    The finding of each failed trial names the next region to try.
    """

    def __init__(self, experiment: Experiment, judge: Judge, cause: Finding) -> None:
        self._experiment, self._cause = experiment, cause
        self._verdict = cache(lambda kept: judge(keeping(experiment, kept)))
        self.overflowing: set[Submodule] = set()
        self.first: tuple[Submodule | Site, ...] = ()
        self.causes: dict[Site, Finding] = {}
        """The finding that named each line."""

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
        """Returns the next line to try, for code outside a submodule or with explicit casts."""
        cause = self._cause_with(kept)
        if cause is None or (line := line_at_fault(cause)) is None:
            return []
        self.causes.setdefault(line, cause)
        return [] if line in self._experiment.in_fp32 else [line]


def cost_of(experiment: Experiment, regions: tuple[Fp32Region, ...]) -> str:
    """Returns a clause that gives the fix's effect on the step time, or "" if it is unknown."""
    profile, mode = experiment.target.profile, experiment.target.mode
    if profile.is_cpu or not experiment.has_costs:
        return ""
    # A step that raises cannot be timed, so compare with FP32 instead.
    other, name = (BASELINE, "in FP32") if experiment.mixed.crash else (mode, "without the fix")
    repaired = Estimator(partial(experiment.executor.trace, in_fp32=regions))
    try:
        after = repaired.estimate(profile, mode)
        before = experiment.estimator.estimate(profile, other)
    except (StepFailed, InputError):
        return ""
    batch = f" at batch {experiment.executor.size:,}" if experiment.executor.size else ""
    ratio = after.time.step_ms / before.time.step_ms
    if abs(ratio - 1) <= after.speedup_error(before):
        return f"a step takes as long as {name}{batch}, to within the estimate's error"
    return f"a step takes an estimated {ratio:.2f} times as long as {name}{batch}"


def _with_pointer_to_fix(experiment: Experiment, cause: Finding, cures_modules: bool) -> Finding:
    """Adds the `ampcheck fix` command to the finding's fix, if it is likely to help."""
    if experiment.mixed.is_call:
        return cause
    target, source, mode = experiment.target, experiment.runner.source, experiment.target.mode
    if mode.autocast:
        can_help = cures_modules
    else:
        # A weight that overflows while the model is cast has no module in its finding.
        can_help = can_be_cured_in_fp32(cause) or cause.code == "forward-overflow"
    if not (can_help and supports_fix_file(mode)) or isinstance(source, LiveSource):
        return cause
    case = relative(str(source.path), Path.cwd())
    if isinstance(source, ScriptSource):
        script = ["-m", source.module] if source.module else [case]
        case = shlex.join(source.command or [*script, *source.arguments])
    elif source.case_name:
        case = f"{case}::{source.case_name}"
    profile = target.profile.name
    if target.profile.real and not target.profile.is_cpu:
        profile = "detected"
    elif target.profile.file:
        profile = relative(target.profile.file, Path.cwd())
    words = ["ampcheck", "fix", "--profile", profile, "--mode", mode.name]
    words += ["--network"] * experiment.settings.network
    if more := experiment.settings.full_size_args:
        words.append(f"--full-size-args={shlex.join(more)}")
    # argparse would take a command that begins with "-m" for an option.
    command = shlex.join(
        [*words, "--", case] if case.startswith("-") else [*words[:2], case, *words[2:]]
    )
    return replace(cause, fix=f"{cause.fix}\nTo get a fix that needs only torch, run: {command}")
