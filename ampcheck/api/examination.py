"""Produces one case's verdicts: decides which checks apply, runs them, and tries fixes."""

import traceback
import warnings
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import cached_property, partial

import torch

from ampcheck.api.accepting import Judged, judge
from ampcheck.api.not_checked import with_not_checked, with_required_coverage
from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource, ScriptSource, Source
from ampcheck.checks import REGISTRY, Check
from ampcheck.checks._endings import Blocked
from ampcheck.checks._judging import WarningsFailed, tried_if_possible
from ampcheck.diagnosis.unused_precision import explain_emulation
from ampcheck.drivers.runner import Runner
from ampcheck.errors import (
    InputError,
    NotRepeatable,
    NotTheCasesFault,
    full_temporary_folder,
    own_fault,
)
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import unsupported
from ampcheck.hardware.target import Target
from ampcheck.hooks.sites import call_user
from ampcheck.integrations.torchao import require_torchao
from ampcheck.numerics.cost_limits import with_unchecked_limits
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.measurements import Measurements
from ampcheck.report.text import first_line
from ampcheck.run.plan import Plan
from ampcheck.verdict import Finding, Verdict
from ampcheck.virtual.limits import untested_torch


class Examination:
    """Runs the checks of one case, and caches the runs that they share.

        with closing(Examination(source, settings, print)) as examination:
            verdict = examination.verdict("parity", target)

    A verdict does not depend on the order in which the checks are asked for.
    """

    def __init__(
        self,
        source: Source,
        settings: Settings,
        progress: Callable[[str], None],
        tests: Iterable[tuple[str, Target]] = (),
    ) -> None:
        """`tests` lists the checks and targets to come, so that a script's servers start early."""
        if warning := untested_torch():
            warnings.warn(warning, stacklevel=2)
        self._may_choose_dtype = (
            isinstance(source, ScriptSource) or "train_step" in source.functions
        )
        is_whole_module = isinstance(source, ModuleSource) and source.case_name is None
        is_whole = is_whole_module or isinstance(source, ScriptSource)
        self._whole_file = source.path if is_whole else None
        self._runner = Runner(source, settings, progress)
        self._measurements = Measurements(self._runner.executor)
        self._experiments: dict[Target, Experiment] = {}
        self._judged: dict[tuple[str, Target], Judged] = {}
        self._profiles = _simulated_or_cpu(tests)

    def verdict(self, name: str, target: Target, selected: Container[str] = REGISTRY) -> Verdict:
        """Returns the verdict of the check `name` on this target.

        `selected` holds the checks whose verdicts the user will see for this target. If another
        check's fault blocks this one, this one is skipped when the other is selected, and otherwise
        fails with that fault. That way, no selection of checks can hide a fault.
        """
        experiment = self.experiment(target)
        if not REGISTRY[name].is_numeric and experiment.settings.full_size_args:
            runner = self._runner.at_full_size(experiment.settings.production_shape)
            experiment = Experiment(runner, self._measurements_at_full_size, target)
        for profile in self._profiles:
            self._runner.executor.prepare(profile)
        try:
            # The caller may be the user's own file, whose lines must not be blamed for the case.
            verdict = call_user(self._verdict, REGISTRY[name], experiment, selected)
        except NotRepeatable as error:
            again = self._verdict_from_new_runs(name, target, selected)
            if again is None or again.outcome == "error":
                return _without_a_verdict(experiment, error)
            return again
        except Exception as error:
            return _without_a_verdict(experiment, error)
        if verdict.outcome == "skipped":  # Leave the traceback to the test that actually failed.
            verdict = replace(verdict, reason=first_line(verdict.reason))
        return with_unchecked_limits(name, experiment.settings, target, verdict)

    def _verdict_from_new_runs(
        self, name: str, target: Target, selected: Container[str]
    ) -> Verdict | None:
        """Starts again, if the executor has a way to give every run the same data."""
        if not self._runner.executor.try_to_repeat():
            return None
        self._runner.forget_runs()
        self._experiments.clear()
        self._judged.clear()
        return self.verdict(name, target, selected)

    @cached_property
    def _measurements_at_full_size(self) -> Measurements:
        shape = self._runner.executor.settings.production_shape
        return Measurements(self._runner.at_full_size(shape).executor)

    def close(self) -> None:
        self._runner.close()
        self._experiments.clear()
        self._judged.clear()

    def experiment(self, target: Target) -> Experiment:
        """Returns the case's experiment on this target, which is created on first use."""
        fresh = Experiment(self._runner, self._measurements, target)
        return self._experiments.setdefault(target, fresh)

    def _verdict(self, check: Check, experiment: Experiment, selected: Container[str]) -> Verdict:
        profile, mode = experiment.target.profile, experiment.target.mode
        lacking = unsupported(profile, mode)
        emulation = self._emulated_bf16(experiment) if lacking else None
        if reason := _why_not(check, experiment, None if emulation else lacking):
            return _skipped(check, experiment, reason)
        _require_gpus(profile, experiment.settings.gpus)
        if mode.layer_format == "fp8":
            require_torchao()
        verdict = self._verdict_with_prerequisite(check, experiment, selected)
        if verdict.outcome == "skipped":
            return with_required_coverage(experiment, verdict)
        tells_coverage = check.name == "runs" or (check.needs and "runs" not in selected)
        if tells_coverage and verdict.outcome == "passed":
            trained = self._judge(REGISTRY["runs"], experiment).experiment_for_dependents
            if trained is not None:
                verdict = with_not_checked(
                    trained, verdict, self._whole_file, "long_run" in selected
                )
        if emulation is None or verdict.outcome == "error":
            return verdict
        return replace(verdict, findings=(*verdict.findings, emulation))

    def _emulated_bf16(self, experiment: Experiment) -> Finding | None:
        """Returns a warning if the code chooses bf16 itself on a GPU that can only emulate it.

        Such a GPU still runs the code, slowly, so the checks are not skipped.
        """
        target = experiment.target
        if target.mode.name != "bf16" or not self._may_choose_dtype:
            return None
        try:
            run = experiment.run(Plan(mode=MODES["fp16"], steps=1), "dtype detection")
        except NotTheCasesFault:
            return None  # The GPU's fp16 tests report this error.
        if not (run.is_for_bf16 or run.dtypes == {"bfloat16"}):
            return None
        return explain_emulation(run, target.profile)

    def _verdict_with_prerequisite(
        self, check: Check, experiment: Experiment, selected: Container[str]
    ) -> Verdict:
        if check.needs:
            needed = self._judge(REGISTRY[check.needs], experiment)
            if needed.experiment_for_dependents is None:
                return _blocked(check, experiment, check.needs, needed.verdict, selected)
            experiment = needed.experiment_for_dependents
        try:
            return self._judge(check, experiment).verdict
        except Blocked as blocked:
            # The step raises. Train it to find the cause only if `runs` will run anyway, or if this
            # check would otherwise be skipped without an explanation.
            if "runs" in selected or blocked.verdict.outcome == "skipped":
                small = self.experiment(experiment.target)
                trained = self._judge(REGISTRY["runs"], small).verdict
                if trained.is_red:
                    return _blocked(check, experiment, "runs", trained, selected)
            return blocked.verdict

    def _judge(self, check: Check, experiment: Experiment) -> Judged:
        key = check.name, experiment.target
        if key not in self._judged:
            try:
                self._judged[key] = _with_fix(check, judge(check, experiment))
            except WarningsFailed as failed:
                verdict = _without_a_verdict(experiment, failed.error)
                self._judged[key] = Judged(verdict, experiment, is_complete=True)
            except NotTheCasesFault as error:
                verdict = _without_a_verdict(experiment, error)
                self._judged[key] = Judged(verdict, experiment, is_complete=False)
        return self._judged[key]


def _simulated_or_cpu(tests: Iterable[tuple[str, Target]]) -> list[Profile]:
    """Returns the profiles whose numeric checks will run without a real GPU."""
    training = (
        target.profile
        for name, target in tests
        if REGISTRY[name].is_numeric and not unsupported(target.profile, target.mode)
    )
    return [profile for profile in training if profile.is_cpu or not profile.real]


def _why_not(check: Check, experiment: Experiment, lacking: str | None) -> str | None:
    mode = experiment.target.mode
    if not lacking and mode.casts_model and not experiment.executor.can_cast_model:
        return f"The mode {mode.name} needs to cast the model, but a script builds its own."
    try:
        return lacking or check.why_not(experiment)
    except NotTheCasesFault:
        return None  # The check that this one depends on reports this error.


def _without_a_verdict(experiment: Experiment, error: Exception) -> Verdict:
    """Returns the error verdict for bad input, or for an exception in ampcheck itself.

    Exceptions from the user's code never get here, because a run records them as its crash.
    """
    if isinstance(error, InputError | NotTheCasesFault):
        reason = "\n".join([str(error), *getattr(error, "__notes__", [])])
    else:
        headline = f"{type(error).__name__}: {error}"
        details = "".join(traceback.format_exception(error))
        reason = full_temporary_folder(headline) or own_fault(headline, details)
    return Verdict(outcome="error", reason=reason, evidence=experiment.evidence)


def _require_gpus(profile: Profile, gpus: int) -> None:
    if profile.real and not profile.is_cpu and (count := torch.cuda.device_count()) < gpus:
        raise InputError(
            f"The setting gpus is {gpus}, but this machine has {count}. Lower it, or choose a "
            "simulated profile."
        )


def _skipped(check: Check, experiment: Experiment, reason: str) -> Verdict:
    is_estimated = not check.is_numeric and not experiment.target.profile.real
    evidence = "estimated" if is_estimated else experiment.evidence
    return Verdict(outcome="skipped", reason=reason, evidence=evidence)


def _blocked(
    check: Check, experiment: Experiment, by: str, other: Verdict, selected: Container[str]
) -> Verdict:
    """Returns the verdict of a check that cannot run because the check `by` did not pass."""
    if other.outcome == "skipped":
        return _skipped(check, experiment, other.reason)
    if other.is_red and by not in selected:
        return replace(
            other,
            reason=f"{other.reason}\nSo the `{check.name}` check stopped before its comparison.",
        )
    ended = "met an error" if other.outcome == "error" else "failed"
    return _skipped(check, experiment, f"`{by}` already {ended}: {other.reason}")


def _with_fix(check: Check, judged: Judged) -> Judged:
    if judged.verdict.outcome != "failed" or not check.has_fixes:
        return judged
    verdict = tried_if_possible(judged.experiment, partial(_from_the_start, check), judged.verdict)
    return replace(judged, verdict=verdict)


def _from_the_start(check: Check, experiment: Experiment) -> Verdict:
    """Runs the check together with its prerequisite, since a fix must pass both."""
    if (
        check.needs
        and (needed := judge(REGISTRY[check.needs], experiment)).experiment_for_dependents is None
    ):
        return needed.verdict
    return judge(check, experiment).verdict
