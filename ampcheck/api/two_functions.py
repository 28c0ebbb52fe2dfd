"""`ampcheck.assert_equivalent`: checks one call of a function beside that of its reference."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ampcheck.api.function import (
    Notes,
    assert_no_failure,
    call_of,
    experiments_of,
    message_of,
    targets_of,
    uses_its_mode,
)
from ampcheck.api.function_check import IN_FP32, CallExperiment
from ampcheck.checks._endings import broken, broken_in_fp32
from ampcheck.checks._excerpts import how_it_ended
from ampcheck.checks._judging import failure
from ampcheck.checks._versions import questions_in_the_mode, ruling_on, table_in_fp32
from ampcheck.checks.outputs import require_comparable
from ampcheck.diagnosis.causes import explain
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.not_finite import explain_uncured
from ampcheck.drivers.function import Call, OpenDevice
from ampcheck.errors import InputError
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.target import Target
from ampcheck.hooks.sites import site_of_function
from ampcheck.judge.compare import judge
from ampcheck.judge.table import Status
from ampcheck.numerics.alignment import matched_names, same_start
from ampcheck.numerics.question import Difference
from ampcheck.numerics.versions import Versions
from ampcheck.text import listed
from ampcheck.verdict import Verdict

_TITLE = "the reference"
_SCALED = replace(IN_FP32, extra_loss_scale=2.0)
"""With a gradient of 1 for a loss, a backward pass that ignores it would be right."""


def assert_equivalent(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    profiles: str | Iterable[str] | None = None,
    modes: str | Iterable[str] | None = None,
    gradients: bool = True,
) -> None:
    """Asserts that `function` computes what `reference` does, and is no less accurate in 16 bits.

        ampcheck.assert_equivalent(chunked_loss, plain_loss, hidden, weight, labels)

    Both are called with `*args` and `**kwargs`. In FP32, their outputs, gradients and running
    statistics must agree to within what another order of summation explains. In each mode, the
    function's error against FP32 may be up to three times the reference's. Two modules must hold
    the same weights.

    The keywords, their defaults and the errors are those of `assert_matches_fp32`.
    """
    __tracebackhide__ = True
    new, old = (
        call_of("assert_equivalent", f, args, kwargs, gradients) for f in (function, reference)
    )
    targets = targets_of("assert_equivalent", profiles, modes)
    assert_no_failure(partial(_first_failure, new, old, targets), [new, old])


def _first_failure(
    new: Call, old: Call, targets: dict[Profile, list[Target]], notes: Notes
) -> str | None:
    is_ever_in_16_bits = False
    for profile, own in targets.items():
        with OpenDevice(profile) as device:
            new_in, old_in = (experiments_of(call, profile, device, notes) for call in (new, old))
            in_fp32 = replace(own[0], mode=FP32)
            exact = _versions(new_in(in_fp32), old_in(in_fp32))
            if verdict := _fault_in_fp32(exact, new, notes):
                return _told(in_fp32, verdict, "differs from its reference")
            for target in own:
                versions = _versions(new_in(target), old_in(target))
                for verdict in _faults_in_the_mode(versions, notes):
                    return _told(target, verdict, "is less accurate than its reference")
                is_ever_in_16_bits |= uses_its_mode(versions.new)
    if not is_ever_in_16_bits:
        notes["Only FP32 was compared: no op of the function ran in 16 bits on the GPU."] = None
    return None


def _versions(new: CallExperiment, old: CallExperiment) -> Versions:
    runs = new.run(IN_FP32, "FP32"), old.run(IN_FP32, "FP32")
    return Versions(new, old, matched_names(*runs, by_values_first=True), _TITLE)


def _told(target: Target, verdict: Verdict, fault: str) -> str:
    if verdict.outcome != "failed":
        raise InputError(message_of(target, verdict))
    cause = replace(verdict.findings[0], code="not-equivalent")
    return message_of(target, replace(verdict, findings=(cause,)), fault)


def _fault_in_fp32(versions: Versions, call: Call, notes: Notes) -> Verdict | None:
    new, old = versions.new_run(IN_FP32), versions.old.run(IN_FP32, "FP32")
    if old.is_broken:
        verdict = broken_in_fp32(versions.old, old)
        return replace(verdict, reason=f"The reference does not work. {verdict.reason}")
    if old.overflowed_steps:
        raise InputError("A gradient of the reference is not finite in FP32. Pass gradients=False.")
    require_comparable(versions.old)
    if new.crash and new.crash.is_bad_input:
        raise InputError(new.crash.message)
    if new.is_broken or new.overflowed_steps:
        how = how_it_ended(new) if new.is_broken else "a gradient is not finite"
        reason = f"It fails in FP32, and the reference does not: {how}."
    else:
        ruling = ruling_on(table_in_fp32(versions, _SCALED))
        if any(row.status is Status.INCONCLUSIVE for row in ruling.not_compared):
            notes["The check in FP32 is inconclusive: any rounding changes the result."] = None
        if lone := sorted(new.peak_gradients.keys() - set(versions.names.values())):
            notes[f"The gradient of {listed(lone)} was not checked: {_TITLE} lacks it."] = None
        if not ruling.faults:
            return None
        reason = ruling.faults[0].reason
    fix = "Look for a difference in a mask, a reduction, a constant or a `detach`."
    names = versions.names.items()
    if other := [name for own, name in names if not same_start(new, old, name, own)]:
        fix = f"Give both the same weights, as with load_state_dict. {listed(other)} differs."
    site = site_of_function(call.function)
    cause = finding(new, "not-equivalent", site, reason, fix)
    return failure(versions.new, reason, lambda: cause)


def _faults_in_the_mode(versions: Versions, notes: Notes) -> Iterator[Verdict]:
    experiment = versions.new
    new, old = experiment.comparison, versions.old.comparison
    runs = old.mixed, old.reference, new.reference
    if any(run.is_broken or run.overflowed_steps for run in runs):
        mode = experiment.target.mode.name
        notes[f"The accuracy in {mode} was not compared: {_TITLE} fails in it."] = None
    elif new.mixed.is_broken:
        yield broken(experiment, new.mixed)
    elif new.mixed.overflowed_steps:
        reason = "A gradient is infinite or NaN, and that of the reference is finite."
        yield failure(experiment, reason, lambda: explain_uncured(experiment, new.mixed, 0))
    else:
        for question in questions_in_the_mode(versions, new, old):
            for row in judge(question.table).faults:
                yield failure(experiment, row.reason, partial(explain, Difference(question, row)))
