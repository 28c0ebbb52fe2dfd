"""Gives one case's verdicts: decides which checks apply, runs them, and tries fixes."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource, Source
from ampcheck.checks.fix_cost import cost_of_keeping
from ampcheck.checks.outcomes import verdict
from ampcheck.checks.trains import runs as check_runs
from ampcheck.compare.experiment import Runs
from ampcheck.diagnosis.repair import Check, with_tried_fix
from ampcheck.errors import InputError
from ampcheck.executors.runner import Runner
from ampcheck.hardware.support import unsupported
from ampcheck.hardware.target import Target
from ampcheck.records.run import Run
from ampcheck.verdict import Verdict
from ampcheck.virtual.limits import untested_torch

NUMERIC = ("runs", "parity", "gradients", "scaler")


class Examination:
    def __init__(self, source: Source, settings: Settings, progress: Callable[[str], None]) -> None:
        if warning := untested_torch():
            warnings.warn(warning, stacklevel=2)
        self._runner = Runner(source, settings, progress)
        self._memo: dict[Hashable, Any] = {}
        self._runs: dict[Target, Runs] = {}
        self._run_verdicts: dict[Target, Verdict] = {}

    def verdict(self, check: str, target: Target, benchmark: Any = None) -> Verdict:
        runs = self._runs.setdefault(target, Runs(self._runner, target, memo=self._memo))
        runs.benchmark = benchmark
        try:
            if skipped := self._skipped(check, runs):
                return skipped
            result = self._run_verdicts[target] if check == "runs" else _check(check)(runs)
        except InputError as error:
            return verdict(runs, "error", str(error))
        result = _without_ignored(result, runs)
        if result.outcome == "failed" and check in NUMERIC:
            cost = partial(cost_of_keeping, runs)
            return with_tried_fix(runs, partial(_after_runs, _check(check)), result, cost)
        return result

    def close(self) -> None:
        self._runner.close()
        self._memo.clear()
        self._runs.clear()

    def _skipped(self, check: str, runs: Runs) -> Verdict | None:
        reason = self._reason_to_skip(check, runs)
        if reason is None:
            return None
        is_estimated = check not in NUMERIC and not runs.target.profile.real
        evidence = "estimated" if is_estimated else runs.evidence
        return Verdict(outcome="skipped", reason=reason, evidence=evidence)

    def _reason_to_skip(self, check: str, runs: Runs) -> str | None:
        target = runs.target
        if reason := unsupported(target.profile, target.mode):
            return reason
        if target.mode.casts_model and isinstance(runs.source, ScriptSource):
            return f"{target.mode.name} casts the model, and a script builds its own."
        if check == "scaler" and not target.mode.scales_loss:
            return f"{target.mode.name} uses no loss scaling."
        if check not in NUMERIC and target not in self._run_verdicts:
            return None  # Nothing trains for a check that needs no numerics.
        if target not in self._run_verdicts:
            self._run_verdicts[target] = _first_look(runs)
        first = self._run_verdicts[target]
        if first.outcome == "skipped":
            return first.reason
        if check == "runs" or first.outcome == "passed" or _is_out_of_memory(runs.mixed, check):
            return None
        ended = "failed" if first.outcome == "failed" else "met an error"
        return f"`runs` already {ended}: {first.reason}"


def _check(name: str) -> Check:
    check: Check = getattr(
        import_module(f"ampcheck.checks.{'trains' if name == 'runs' else name}"), name
    )
    return check


def _first_look(runs: Runs) -> Verdict:
    run, target = runs.mixed, runs.target
    if run.crash is not None and run.crash.written_for_cuda:
        return verdict(runs, "skipped", "The step is written for CUDA.")
    asked = {region.dtype for region in run.regions if region.enabled and region.outermost}
    is_for_bf16 = asked == {"bfloat16"} and not run.uses_scaler
    if target.mode.name == "fp16" and is_for_bf16 and not target.mode_named:
        return verdict(runs, "skipped", "The step asks for bfloat16 and uses no enabled scaler.")
    return check_runs(runs)


def _is_out_of_memory(run: Run, check: str) -> bool:
    """Memory and speed can still be told when the numerics do not fit."""
    return check not in NUMERIC and run.crash is not None and run.crash.is_out_of_memory


def _after_runs(check: Check, runs: Runs) -> Verdict:
    first = check_runs(runs)
    return check(runs) if first.outcome == "passed" and check is not check_runs else first


def _without_ignored(result: Verdict, runs: Runs) -> Verdict:
    reasons = [runs.settings.ignored(finding, runs.target) for finding in result.findings]
    if not any(reasons):
        return result
    findings = [
        replace(f, severity="info", message=f"{f.message} Accepted: {reason}") if reason else f
        for f, reason in zip(result.findings, reasons, strict=True)
    ]
    findings.sort(key=lambda finding: finding.severity != "error")
    if result.outcome == "failed" and findings[0].severity != "error":
        accepted = f"{result.reason} Accepted: {next(filter(None, reasons))}"
        return replace(result, outcome="passed", reason=accepted, findings=tuple(findings))
    return replace(result, findings=tuple(findings))
