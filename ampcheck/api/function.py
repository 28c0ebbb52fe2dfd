"""`ampcheck.assert_matches_fp32`: checks one call of a function or a layer."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ampcheck.api.arguments import describe_call
from ampcheck.api.caller import as_at_top_level
from ampcheck.api.function_check import IN_FP32, CallExperiment, judge_call
from ampcheck.cases.layers import Layers
from ampcheck.cases.settings import read_layer
from ampcheck.checks._judging import tried_if_possible
from ampcheck.drivers.function import Call, CallRunner, OpenDevice
from ampcheck.errors import InputError
from ampcheck.hardware.detect import detect_gpu
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import unsupported
from ampcheck.hardware.target import Target
from ampcheck.hooks.isolation import isolated
from ampcheck.hooks.sites import call_user
from ampcheck.numerics.experiment import Experiment
from ampcheck.report.text import finding_text, printable
from ampcheck.run.precision import dtype_of
from ampcheck.run.record import Run
from ampcheck.verdict import Verdict

Notes = dict[str, None]
"""The warnings to give, in order and each once."""
DEFAULT_MODES = ("fp16", "bf16", "fp16_true", "bf16_true")
_NOTHING_IN_16_BITS = (
    "Nothing was checked: no op of the function ran in 16 bits on the GPU. Pass its inputs as "
    "floating-point tensors, so that ampcheck can move and cast them."
)


def assert_matches_fp32(
    function: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    profiles: str | Iterable[str] | None = None,
    modes: str | Iterable[str] | None = None,
    gradients: bool = True,
) -> None:
    """Asserts that `function(*args, **kwargs)` computes in half precision what it does in FP32.

        ampcheck.assert_matches_fp32(F.cross_entropy, logits, labels, kwargs={"ignore_index": 0})

    `function` is any callable, or an `nn.Module`. Its outputs are compared, and unless `gradients`
    is false, so are its gradients with respect to floating-point inputs and parameters. There is
    no tolerance to choose: the limits are calibrated on the function itself.

    By default it runs in fp16, bf16, fp16_true and bf16_true, on the detected GPU or else on a
    virtual A100. It works on copies, and leaves the arguments and the random state as they were.

    A fault raises an `AssertionError` that names the line. If nothing can be compared, as when the
    function fails in FP32 too or returns no numbers, it raises `ampcheck.InputError`.
    """
    __tracebackhide__ = True
    call = call_of("assert_matches_fp32", function, args, kwargs, gradients)
    targets = targets_of("assert_matches_fp32", profiles, modes)
    assert_no_failure(partial(_first_failure, call, targets), [call])


def call_of(caller: str, function: Any, args: Any, kwargs: Any, gradients: bool) -> Call:
    """Validates what the user has passed to the assertion that is named `caller`."""
    if not callable(function):
        raise InputError(f"{caller} needs a function or a module, not {function!r:.80}.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(f"kwargs must be a dict of keyword arguments, not {kwargs!r:.80}.")
    return replace(describe_call(function, args, dict(kwargs or {})), has_gradients=gradients)


def assert_no_failure(first_failure: Callable[[Notes], str | None], calls: list[Call]) -> None:
    """Raises the failure's message, or else warns of what went unchecked."""
    __tracebackhide__ = True
    notes: Notes = {}
    try:
        with as_at_top_level(), isolated(0):
            # `call_user` keeps the test's own lines from being blamed for an op of torch's.
            failure = call_user(first_failure, notes)
    except InputError as error:
        raise error.with_traceback(None) from error.__cause__  # Our own frames explain nothing.
    finally:
        for call in calls:
            call.rewind()
    if failure:
        raise AssertionError(failure)
    for note in notes:
        warnings.warn(note, stacklevel=3)


def targets_of(caller: str, profiles: Any, modes: Any) -> dict[Profile, list[Target]]:
    """The targets that their devices support, by profile."""
    if profiles is None:
        profiles = "detected" if detect_gpu() else "a100"
    given = {"profiles": profiles, "modes": DEFAULT_MODES if modes is None else modes}
    layers = Layers(command_line=read_layer(given, f"the call of {caller}", Path.cwd()))
    found: dict[Profile, list[Target]] = {}
    reasons = []
    for target in layers.targets(layers.settings({})):
        if target.mode.master_weights or target.mode.layer_format:
            raise InputError(f"{target.mode.name} is a way to train. Use ampcheck.check for it.")
        if reason := unsupported(target.profile, target.mode):
            reasons.append(reason)
        else:
            found.setdefault(target.profile, []).append(target)
    if not found:
        raise InputError(f"Nothing can be checked. {' '.join(reasons)}")
    return found


def _first_failure(call: Call, targets: dict[Profile, list[Target]], notes: Notes) -> str | None:
    """Returns the message for the first target that fails. Adds to `notes` what went unchecked."""
    is_ever_in_16_bits = False
    for profile, own in targets.items():
        with OpenDevice(profile) as device:
            experiment_in = experiments_of(call, profile, device, notes)
            for target in own:
                experiment = experiment_in(target)
                verdict = judge_call(experiment)
                if verdict.outcome == "failed":
                    return message_of(target, tried_if_possible(experiment, judge_call, verdict))
                if verdict.outcome == "error":
                    raise InputError(message_of(target, verdict))
                if any(finding.code == "inconclusive" for finding in verdict.findings):
                    notes[_inconclusive(target)] = None
                is_ever_in_16_bits |= uses_its_mode(experiment)
    if not is_ever_in_16_bits:
        notes[_NOTHING_IN_16_BITS] = None
    return None


def uses_its_mode(experiment: Experiment) -> bool:
    """False if the mode has 16 bits and no op or tensor of the call has."""
    mixed = experiment.mixed
    return bool(mixed.dtypes or mixed.half_tensors) or not experiment.target.mode.is_16_bit


def experiments_of(
    call: Call, profile: Profile, device: OpenDevice, notes: Notes
) -> Callable[[Target], CallExperiment]:
    """Returns a function that gives a target's experiment. Those with equal inputs share runs."""

    @cache
    def runner_with(inputs: torch.dtype) -> CallRunner:
        return _runner_for(call.with_inputs_rounded_to(inputs), profile, device, notes)

    def experiment_in(target: Target) -> CallExperiment:
        inputs = dtype_of(target.mode) if target.mode.casts_model else torch.float32
        return CallExperiment.of(runner_with(inputs), target)

    return experiment_in


def _runner_for(call: Call, profile: Profile, device: OpenDevice, notes: Notes) -> CallRunner:
    """Leaves out the gradients that do not exist in FP32 either, such as that of class weights.

    An input that the user has marked with `requires_grad` is never left out.
    """

    def reference(runner: CallRunner) -> Run:
        return runner.run(profile, IN_FP32, "FP32 reference")

    def works(run: Run) -> bool:
        return not (run.is_broken or run.overflowed_steps)

    def without(names: Iterable[str]) -> CallRunner:
        return CallRunner(replace(call, constants=frozenset(names)), device)

    runner = without([])
    if works(reference(runner)) or not call.has_gradients:
        return runner
    optional = {name for name in call.inputs if not call.tensors[name].requires_grad}
    if not works(reference(without(optional))):
        return runner  # The inputs' gradients are not the cause.
    trials = {name: reference(without(optional - {name})) for name in sorted(optional)}
    for name, trial in trials.items():
        if trial.overflowed_steps:
            notes[f"The gradient of {name} was not checked: it is not finite in FP32 either."] = (
                None
            )
        elif trial.crash and trial.crash.in_backward:
            reason = f"backward raises in FP32 too. {trial.crash.headline}"
            notes[f"The gradient of {name} was not checked: {reason}"] = None
    return without(name for name, trial in trials.items() if not works(trial))


def _inconclusive(target: Target) -> str:
    return (
        f"The check in {target.mode.name} is inconclusive. At these inputs the function is so "
        "flat, or so sensitive to rounding, that a fault could go unnoticed."
    )


def message_of(target: Target, verdict: Verdict, fault: str = "does not match FP32") -> str:
    problem = fault if verdict.outcome == "failed" else "cannot be checked"
    where = f"in {target.mode.name} on {target.profile.name} ({verdict.evidence})"
    reason = verdict.reason
    blocks = [f"The function {problem} {where}.\n{reason[:1].upper()}{reason[1:]}"]
    for cause in verdict.findings[:1]:
        blocks.append(finding_text(cause, Path.cwd(), told=reason))
        blocks.append(f"Fix: {cause.fix}\nFinding: {cause.code}")
    return printable("\n\n".join(blocks))
