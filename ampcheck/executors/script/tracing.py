"""Traces, times and weighs a script's step inside the script's own process."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ampcheck.cases.settings import Settings
from ampcheck.cost.capture import capture, state_of
from ampcheck.cost.scaling import ScalableTrace
from ampcheck.cost.trace import Trace
from ampcheck.errors import InputError
from ampcheck.executors.script.executor import Script, why_it_gave_up
from ampcheck.executors.script.measuring import Measure, Measurement, MemoryGauge, Probe, Stopwatch
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE, FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.instrument import private
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.private import cpu_has_bf16
from ampcheck.instrument.sites import module_names, user_site
from ampcheck.instrument.switches import tf32_switches
from ampcheck.measure.footprint import Footprint, measure_footprint
from ampcheck.measure.timing import FEWEST_ROUNDS, Timing, time_steps
from ampcheck.measure.tracing import Method, StepFailed, Traced, Tracer
from ampcheck.measure.workload import Workload
from ampcheck.records.plan import Plan
from ampcheck.records.run import Crash
from ampcheck.training.precision import WrittenForCuda
from ampcheck.virtual.arithmetic import FastCpuHalf
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.limits import NotSimulated

_STEPS_A_PROCESS = 3


class TraceProbe(Probe):
    def begin(self, model: nn.Module, patches: Patches) -> None:
        locate = partial(user_site, module_names(model))
        if self.device.type == "cpu" and not cpu_has_bf16():
            patches.enter_context(FastCpuHalf())
        self._capture = patches.enter_context(capture(self.device, locate))
        self._capture.recorder.adopt(state_of(model))
        patches.wrap(private.LoaderIterator, "__next__", self._load)

    def _load(self, original: Any, loader: Any) -> Any:
        with self._capture.recorder.paused():
            return original(loader)

    def start(self) -> None:
        self._capture.recorder.mark_steady()

    def stop(self) -> Traced:
        gpu = active_gpu() if self.device.type == "cuda" else None
        trace = self._capture.recorder.trace()
        asked = {region.dtype for region in self.regions if region.enabled and region.outermost}
        uses_scaler = any(call.name.startswith("_amp_") for call in trace.calls)
        return Traced(
            trace=trace,
            written_for_bf16=asked == {"bfloat16"} and not uses_scaler,
            scalable=None,
            method=Method.SCRIPT,
            tf32=tf32_switches(),
            made_on=gpu.profile if gpu else find_profile("cpu"),
            consulted=frozenset(gpu.consulted if gpu else ()),
            attention=dict(self._capture.attention),
        )


class ScriptWorkload(Workload):
    def __init__(self, script: Script, settings: Settings) -> None:
        self.script, self.settings = script, settings
        self.data_size = None

    def loader_ms(self) -> None:
        """Unknown: the script's loading cannot be told from the rest of what it does."""

    def measure(
        self, profile: Profile, mode: Mode, probe: Callable[..., Probe], size: int | None = None
    ) -> Measurement:
        """Raises what the script raised, as far as the checks need to tell it apart."""
        resize = (self.data_size, size) if self.data_size and size else None
        job = Measure(self.script.stage(profile), mode, probe, resize)
        outcome = self.script.launch(profile, job, lambda step: None)[0]
        found: Measurement = outcome.result or Measurement()
        if found.crash is not None:
            reason = why_it_gave_up(found.crash, outcome)
            raise InputError(reason) if reason else _as_error(found.crash)
        if found.value is None:
            raise InputError(
                "The script did not take enough updates to be measured: it ended too soon, or "
                f"its scaler skipped them all.{outcome.last_words}"
            )
        return found


def _as_error(crash: Crash) -> Exception:
    if crash.is_bad_input:
        return InputError(crash.message)
    if crash.written_for_cuda:
        return WrittenForCuda()
    if crash.unsimulated:
        return NotSimulated(crash.unsimulated)
    kind = torch.OutOfMemoryError if crash.is_out_of_memory else RuntimeError
    return kind(f"The script raises at {crash.site}: {crash.headline}")


class ScriptTracer(Tracer):
    workload: ScriptWorkload

    def __init__(self, script: Script, settings: Settings, progress: Callable[[str], None]) -> None:
        super().__init__(ScriptWorkload(script, settings), progress)
        self.is_meta = False
        self._can_resize = True

    def real_trace(self, profile: Profile, mode: Mode) -> Trace:
        return self.traced(profile, mode).trace

    def _by_any_method(self, profile: Profile, mode: Mode) -> Traced:
        workload, profile = self.workload, replace(profile, real=profile.is_cpu)
        try:
            self._require_device(profile)
            traced, workload.data_size, _ = workload.measure(profile, mode, TraceProbe)
        except RuntimeError as error:
            raise StepFailed(error) from error
        scalable, trace = self._scalable(profile, mode, traced.trace), traced.trace
        if workload.size and workload.size != workload.data_size:
            if scalable is None:
                raise InputError(
                    "batch_size is set, but ampcheck can resize only the batches that go from a "
                    "DataLoader into the model. Give the script its own argument for that size."
                )
            trace = scalable.at(workload.size)
        consulted = traced.consulted | workload.script.consulted
        result: Traced = replace(traced, trace=trace, scalable=scalable, consulted=consulted)
        return result

    def _require_device(self, profile: Profile) -> None:
        if profile.is_cpu:
            run = self.workload.script.execute(profile, Plan(mode=FP32, steps=1), lambda step: None)
            if run.crash is not None and run.crash.written_for_cuda:
                raise WrittenForCuda

    def _scalable(self, profile: Profile, mode: Mode, trace: Trace) -> ScalableTrace | None:
        """From a second trace, at a smaller batch where there is one, since it really runs."""
        size = self.workload.data_size
        if not size or not self._can_resize:
            return None
        other = size // 2 if size >= 4 else 2 * size
        try:
            found = self.workload.measure(profile, mode, TraceProbe, other)
        except (RuntimeError, InputError):
            found = Measurement()  # A script may be written for its own batch size and no other.
        self._can_resize = found.batch_size == other
        return ScalableTrace(size, trace, other, found.value.trace) if self._can_resize else None


@measure_footprint.register
def _footprint(workload: ScriptWorkload, profile: Profile, mode: Mode) -> Footprint | None:
    try:
        found: Footprint = workload.measure(profile, mode, MemoryGauge, workload.size).value
    except torch.OutOfMemoryError:
        return None
    return found


@time_steps.register
def _timing(
    workload: ScriptWorkload,
    profile: Profile,
    mode: Mode,
    size: int | None,
    benchmark: Any = None,
    fewest_rounds: int = FEWEST_ROUNDS,
) -> Timing:
    """Each mode needs a process of its own, so the two take turns of a few steps."""
    timing = Timing(step_ms=[], baseline_ms=[])
    stopwatch = partial(Stopwatch, steps=min(fewest_rounds, _STEPS_A_PROCESS))
    while len(timing.step_ms) < fewest_rounds:
        timing.baseline_ms.extend(workload.measure(profile, BASELINE, stopwatch, size).value)
        timing.step_ms.extend(workload.measure(profile, mode, stopwatch, size).value)
    return timing
