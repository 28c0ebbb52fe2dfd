"""Tries the fix: finds the fewest modules that must stay in FP32, and runs the check again."""

from collections.abc import Callable
from dataclasses import replace

from ampcheck.compare.experiment import Runs
from ampcheck.diagnosis.findings import listed
from ampcheck.diagnosis.numerics import analysis_of_step
from ampcheck.records.differences import owner
from ampcheck.verdict import Finding, Verdict

_FIXABLE = {
    "forward-overflow",
    "backward-overflow",
    "flushed-to-zero",
    "precision-loss",
    "constant-overflow",
    "missing-kernel",
    "dtype-mismatch",
    "banned-op",
}
_ROUNDS = 4

Check = Callable[[Runs], Verdict]
Modules = tuple[str, ...]


def with_tried_fix(
    runs: Runs, check: Check, verdict: Verdict, cost: Callable[[Modules], str]
) -> Verdict:
    """`cost` says in words what keeping those modules in FP32 does to the step time."""
    cause = verdict.findings[0]
    if not runs.target.mode.autocast or cause.code not in _FIXABLE or not cause.module:
        return verdict
    kept, passes = _search(runs, check, cause)
    if passes:
        call = ", ".join(["model", *(f'"{name}"' for name in kept)])
        fix = (
            f"ampcheck.keep_fp32({call}) (tried: the check then passes{cost(kept)}). "
            f"Or by hand: {cause.fix[0].lower()}{cause.fix[1:]}"
        )
    else:
        fix = f"{cause.fix} (Tried keeping {listed(list(kept))} in float32: the check still fails.)"
    return replace(verdict, findings=(replace(cause, fix=fix, tried=True), *verdict.findings[1:]))


def _search(runs: Runs, check: Check, cause: Finding) -> tuple[Modules, bool]:
    needed: set[str] = set()
    kept: Modules = ()
    trial = runs
    for _ in range(_ROUNDS):
        overflowing = _overflowing(trial, cause)
        suspect = _outside(cause.module or "", kept)
        if not (overflowing - set(kept) or suspect):
            break
        needed |= overflowing
        kept = _outermost({*kept, *(overflowing - set(kept) or [suspect])})
        trial = replace(runs, keep_fp32=kept)
        verdict = check(trial)
        if verdict.outcome == "passed":
            return _without_spares(runs, check, kept, needed), True
        if not verdict.findings or (cause := verdict.findings[0]).code not in _FIXABLE:
            break
    return kept, False


def _overflowing(runs: Runs, cause: Finding) -> set[str]:
    """Each of these holds a value that is out of range, so no fix can do without it."""
    broken = runs.mixed.not_finite
    if broken is None or cause.code != "forward-overflow":
        return set()
    overflows = analysis_of_step(runs, runs.mixed, broken.step).overflows
    return {blame.site.module for blame in overflows if blame.site.module}


def _outside(module: str, kept: Modules) -> str:
    """The module itself, or the nearest one around it where it is in FP32 already."""
    while module and any(module == name or module.startswith(f"{name}.") for name in kept):
        module = owner(module)
    return module


def _outermost(modules: set[str]) -> Modules:
    inner = {name for name in modules for other in modules if name.startswith(f"{other}.")}
    return tuple(sorted(modules - inner))


def _without_spares(runs: Runs, check: Check, kept: Modules, needed: set[str]) -> Modules:
    for name in sorted(set(kept) - needed):
        fewer = tuple(other for other in kept if other != name)
        if fewer and check(replace(runs, keep_fp32=fewer)).outcome == "passed":
            kept = fewer
    return kept
