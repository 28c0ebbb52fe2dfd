"""The executor for a training script."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.base import Executor, OnStep
from ampcheck.drivers.script.measuring import Measure, Measurement
from ampcheck.drivers.script.trials import Trials, why_it_gave_up
from ampcheck.errors import CannotCheck, InputError, RunByAnEngine
from ampcheck.hardware.modes import FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.integrations.torch_compile import can_compile
from ampcheck.performance.cost.scaling import ScalableTrace
from ampcheck.performance.cost.trace import Trace
from ampcheck.performance.probe import Figure, Probe
from ampcheck.performance.tracing import SharedTraces, StepFailed, Traced, TraceProbe
from ampcheck.run.plan import Fp32Region, Plan
from ampcheck.run.precision import WrittenForCuda
from ampcheck.run.record import Crash, Run
from ampcheck.run.refusals import Refusal, as_possible_causes
from ampcheck.virtual.limits import NotSimulated


class Script(Executor):
    """Runs a script unchanged. Every run and every measurement is a process of its own."""

    can_cast_model = can_omit_steps = False
    is_slow_to_start = measures_on_real_ranks = True

    def __init__(
        self,
        source: ScriptSource,
        settings: Settings,
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        super().__init__(settings, folder, progress)
        self.can_go_on = not settings.network
        self.trials = Trials(source, settings, folder)
        self.trials.on_new_settings = partial(setattr, self, "settings")
        self.refusals = self.trials.refusals
        self._traces = SharedTraces(self._trace, progress)
        self._can_resize, self._repeats_first_call = True, False

    def continue_from(self, other: Self) -> None:
        self.trials.continue_from(other.trials)

    def try_to_repeat(self) -> bool:
        if self.trials.is_made_repeatable:
            return False
        self.trials.make_repeatable()
        return True

    def prepare(self, profile: Profile) -> None:
        self.trials.launcher.prepare(profile)

    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        return self.trials.run(profile, plan, on_step, weights)

    def trace(self, profile: Profile, mode: Mode, in_fp32: tuple[Fp32Region, ...] = ()) -> Traced:
        if in_fp32:
            raise InputError("A script builds its own model, so it is traced only as written.")
        return self._traces.get(profile, mode)

    def drive(self, profile: Profile, mode: Mode, probe: Probe[Figure], size: int | None) -> Figure:
        figure: Figure = self._measure(profile, mode, probe, size).value
        return figure

    def loader_ms(self, profile: Profile) -> None:
        """Returns None, since a script's loading cannot be told from the rest of its work."""

    def with_settings(self, settings: Settings) -> "Script":
        other = copy(self)
        other.settings, other._traces = settings, SharedTraces(other._trace, self.progress)
        return other

    def close(self) -> None:
        self.trials.close()

    def _measure(
        self, profile: Profile, mode: Mode, probe: Probe[Any], size: int | None = None
    ) -> Measurement:
        resize = (self.data_size, size) if self.data_size and size else None
        job = Measure(self.trials.stage(profile), mode, probe, resize)
        job = replace(job, repeats_first_call=self._repeats_first_call)
        if can_compile(profile) and probe.is_passive:
            try:
                return self._carry_out(profile, replace(job, compiles=True))
            except InputError:
                pass  # Its steps may be hidden inside its compiled code.
        return self._carry_out(profile, job)

    def _carry_out(self, profile: Profile, job: Measure) -> Measurement:
        result, outcome = self.trials.measure(job, None if job.probe.is_passive else job.mode)
        found = Measurement(crash=result) if isinstance(result, Crash) else result or Measurement()
        if found.engine:
            raise StepFailed(RunByAnEngine(found.engine))
        if found.crash is not None:
            if found.crash.is_out_of_memory and "can't allocate memory" in found.crash.message:
                raise StepFailed(NotSimulated("a step that is too large for this machine's memory"))
            reason = why_it_gave_up(found.crash, outcome)
            raise CannotCheck(reason) if reason else _as_error(found.crash, outcome.refusals)
        if found.value is None and job.stage.kind == "infers" and not job.repeats_first_call:
            self._repeats_first_call = True
            return self._carry_out(profile, replace(job, repeats_first_call=True))
        if found.value is None:
            raise CannotCheck(
                "The script did not take enough updates to be measured: it ended too soon, or "
                f"its scaler skipped them all.{outcome.last_words}"
            )
        return found

    def _trace(self, profile: Profile, mode: Mode) -> Traced:
        profile = replace(profile, real=profile.is_cpu)
        if profile.is_cpu:
            crash = self.trials.run(profile, Plan(mode=FP32, steps=1), lambda step: None).crash
            if crash is not None and crash.written_for_cuda:
                raise StepFailed(WrittenForCuda())
        traced, self.data_size, *_ = self._measure(profile, mode, TraceProbe())
        scalable, trace = self._scalable(profile, mode, traced.trace), traced.trace
        if self.size and self.size != self.data_size:
            if scalable is None:
                raise InputError(
                    "batch_size is set, but ampcheck can resize only the batches that go from a "
                    "DataLoader into the model. Give the script its own argument for that size."
                )
            trace = scalable.at(self.size)
        facts = traced.profile_facts_read | self.trials.profile_facts_read
        return replace(traced, trace=trace, scalable=scalable, profile_facts_read=facts)

    def _scalable(self, profile: Profile, mode: Mode, trace: Trace) -> ScalableTrace | None:
        """Traces a second batch size, so that the trace can be scaled to any other.

        That size is smaller where possible, because the script really runs at it.
        """
        size = self.data_size
        if not size or not self._can_resize:
            return None
        other = size // 2 if size >= 4 else 2 * size
        try:
            found = self._measure(profile, mode, TraceProbe(), other)
        except (StepFailed, InputError):
            found = Measurement()  # A script may be written for its own batch size and no other.
        self._can_resize = found.batch_size == other
        return ScalableTrace(size, trace, other, found.value.trace) if self._can_resize else None


def _as_error(crash: Crash, refusals: list[Refusal]) -> Exception:
    """Rebuilds the script's exception, as far as the checks need to tell its kind."""
    if crash.written_for_cuda:
        return StepFailed(WrittenForCuda())
    if crash.unsimulated:
        return StepFailed(NotSimulated(crash.unsimulated))
    causes = f"\n{as_possible_causes(refusals)}" if refusals else ""
    kind = torch.OutOfMemoryError if crash.is_out_of_memory else RuntimeError
    return StepFailed(kind(f"The script raises at {crash.site}: {crash.headline}{causes}"))
