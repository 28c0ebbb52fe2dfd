"""Traces a case's step once per mode, and shares the trace among GPUs that run the same ops."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from torch import nn

from ampcheck.errors import InputError
from ampcheck.hardware.attention import Attention
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE, FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site, module_names, user_site
from ampcheck.hooks.switches import tf32_switches
from ampcheck.performance.cost.capture import Capture, capture, hollow_out_meta, state_of
from ampcheck.performance.cost.hollow import HollowTensors
from ampcheck.performance.cost.memory import live_peak
from ampcheck.performance.cost.ranks import Layers, layers_of
from ampcheck.performance.cost.recorder import Recorder
from ampcheck.performance.cost.scaling import ScalableTrace
from ampcheck.performance.cost.trace import Trace
from ampcheck.performance.probe import Probe
from ampcheck.performance.workload import Stepper, Workload
from ampcheck.run.batches import tensors_of
from ampcheck.run.precision import WrittenForCuda, precision
from ampcheck.run.record import is_for_bf16
from ampcheck.run.trainer import Trainer
from ampcheck.virtual.arithmetic import replace_emulated_products
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.state import behave_alike

LARGEST_REAL_BATCH = 16


class Method(Enum):
    """A way to trace a step. The values are quoted in messages.

    The methods before `SCRIPT` are tried in order, until one succeeds.
    """

    UNINITIALISED = "tensors without values, skipping weight initialization"
    HOLLOW = "tensors without values"
    REAL = "small real batches"
    GUESS_NO = "tensors without values, assuming that every condition on a value is false"
    GUESS_YES = "tensors without values, assuming that every condition on a value is true"
    SCRIPT = "a script's own steps"
    AS_GIVEN = "real steps on the data as given"

    @property
    def guess(self) -> bool | None:
        return {Method.GUESS_NO: False, Method.GUESS_YES: True}.get(self)


class StepFailed(Exception):
    """Raised when the step raises `error` while it is traced, or its time or memory is measured."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.error = error


@contextmanager
def step_failures() -> Iterator[None]:
    """Wraps any exception from the user's code in `StepFailed`."""
    try:
        yield
    except (InputError, StepFailed):
        raise
    except Exception as error:
        raise StepFailed(error) from error


@dataclass(frozen=True, kw_only=True)
class Traced:
    """A step's trace, with what is needed to estimate its cost and to share it between GPUs."""

    trace: Trace
    """The trace at the workload's batch size."""
    scalable: ScalableTrace | None
    method: Method
    tf32: tuple[bool, bool]
    """The TF32 settings for matmul and convolution, as the user's code left them."""
    written_for_bf16: bool
    """Whether the step asks only for bfloat16 and uses no scaler."""
    made_on: Profile
    profile_facts_read: frozenset[str]
    attention: dict[Attention, bool]
    layers: Layers

    def serves(self, profile: Profile) -> bool:
        """Whether the step would run the same ops on this profile, so the trace can be reused."""
        same_backends = all(k.is_fused(profile) == fused for k, fused in self.attention.items())
        same_device = profile.is_cpu == self.made_on.is_cpu
        return (
            same_device
            and same_backends
            and behave_alike(self.made_on, profile, self.profile_facts_read)
        )


class TraceProbe(Probe[Traced]):
    """Records the ops of one update. It can be driven repeatedly, such as at another batch size."""

    is_passive = False

    def __init__(self, method: Method = Method.SCRIPT) -> None:
        super().__init__()
        self._method = method
        self._names: dict[int, str] = {}
        self._capture: Capture | None = None
        self.hollow: HollowTensors | None = None

    @property
    def recorder(self) -> Recorder:
        assert self._capture is not None
        return self._capture.recorder

    def site(self) -> Site:
        return user_site(self._names)

    def install(self, patches: Patches) -> None:
        """Starts recording. With hollow tensors, call this before the model is built."""
        if self.device.type == "cpu" and not self.hollow:
            replace_emulated_products(patches)
        self._capture = patches.enter_context(capture(self.device, self.site, self.hollow))
        patches.wrap(private.LoaderIterator, "__next__", self._load)

    def begin(self, model: nn.Module, patches: Patches) -> None:
        if self._capture is None:
            self.install(patches)
        self._layers = layers_of(model)
        self._names.update(module_names(model))
        if self.hollow:
            self.hollow.forget(model.parameters())
        self.recorder.adopt(state_of(model))

    def _load(self, original: Any, loader: Any) -> Any:
        with self.recorder.paused():
            return original(loader)

    def start(self) -> None:
        self.recorder.mark_steady()

    def stop(self, steps: int) -> Traced:
        assert self._capture is not None
        gpu = active_gpu() if self.device.type == "cuda" else None
        trace = self.recorder.trace(steps)
        return Traced(
            trace=trace,
            scalable=None,
            method=self._method,
            tf32=tf32_switches(),
            written_for_bf16=is_for_bf16(self.regions, uses_scaler(trace)),
            made_on=gpu.profile if gpu else find_profile("cpu"),
            profile_facts_read=frozenset(gpu.consulted if gpu else ()),
            attention=dict(self._capture.attention),
            layers=self._layers,
        )


_WORTH_COLLECTING = 64 * 2**20
"""The bytes of a step above which its garbage is collected at once."""


class SharedTraces:
    """Caches traces, so that all the GPUs that would run the same ops share one."""

    def __init__(
        self, make: Callable[[Profile, Mode], Traced], progress: Callable[[str], None]
    ) -> None:
        self._make, self._progress = make, progress
        self._traced: dict[Mode, list[Traced]] = {}
        self._failed: dict[tuple[Mode, Profile], StepFailed] = {}

    def get(self, profile: Profile, mode: Mode) -> Traced:
        """Returns the trace for this profile and mode. Raises `StepFailed` if tracing fails."""
        mode = FP32 if mode.tf32_matmul else mode  # TF32 runs the same ops as FP32.
        made = self._traced.setdefault(mode, [])
        if found := next((traced for traced in made if traced.serves(profile)), None):
            return found
        if (mode, profile) not in self._failed:
            self._progress(f"tracing {mode.name}")
            try:
                made.append(self._make(profile, mode))
            except StepFailed as failure:
                self._failed[mode, profile] = failure
                gc.collect()
            else:
                # Optimizers and hooks form cycles that keep the model alive. A full collection
                # takes longer than a small model's whole trace.
                if live_peak(made[-1].trace) > _WORTH_COLLECTING:
                    gc.collect()
                return made[-1]
        raise self._failed[mode, profile]


class Tracer:
    """Traces a model module's step by the cheapest `Method` that works for it.

    `tracer.traced(profile, mode)` returns a cached `Traced`, or raises `StepFailed`.
    """

    def __init__(self, workload: Workload, progress: Callable[[str], None]) -> None:
        self.workload = workload
        self.is_meta: bool | None = None
        """Whether the model is built on the meta device; None until it has been built."""
        self.traced = SharedTraces(self._by_any_method, progress).get
        self.as_given = SharedTraces(self._as_given, progress).get
        """Like `traced`, but really runs the steps. The trace cannot be scaled to other batches."""
        self._useless: set[Method] = set()

    def _as_given(self, profile: Profile, mode: Mode) -> Traced:
        with step_failures(), self._session(profile, mode, Method.AS_GIVEN) as trace_at:
            return trace_at(self.workload.data_size)

    def _by_any_method(self, profile: Profile, mode: Mode) -> Traced:
        failures: dict[Method, Exception] = {}
        for method in filter(self._applies, Method):
            try:
                traced = self._by(method, profile, mode)
            except InputError:
                raise
            except WrittenForCuda as error:
                raise StepFailed(error) from error
            except Exception as error:
                failures[method] = error
            else:
                self._useless.update(failures)
                return traced
        raise StepFailed(failures.get(Method.REAL) or next(iter(failures.values())))

    def _applies(self, method: Method) -> bool:
        if method in self._useless or method in (Method.SCRIPT, Method.AS_GIVEN):
            return False
        if method is Method.UNINITIALISED:
            # Initialize fully in the first build, so that anything `make_model` caches has real
            # values.
            return self.is_meta is False
        return method is Method.HOLLOW or bool(self.is_meta) == (method is not Method.REAL)

    def _by(self, method: Method, profile: Profile, mode: Mode) -> Traced:
        with self._session(profile, mode, method) as trace_at:
            size = first = self.workload.size
            if method is Method.REAL and size:
                first = min(size, LARGEST_REAL_BATCH)
            traced, scalable = trace_at(first), None
            trace = traced.trace
            if first:
                # A step may work only at its own batch size, and is then not scalable.
                with suppress(Exception):
                    # Avoid extrapolating from batch 1, where reshapes that normally copy are views.
                    small, at_small = (2, trace_at(2).trace) if first == 1 else (first, trace)
                    # Doubling repeats each example, so sizes that depend on the data double too.
                    traced = trace_at(2 * small)
                    scalable = ScalableTrace(small, at_small, 2 * small, traced.trace)
            if size and size != first:
                trace = scalable.at(size) if scalable else trace_at(size).trace
            return replace(traced, trace=trace, scalable=scalable)

    @contextmanager
    def _session(
        self, profile: Profile, mode: Mode, method: Method
    ) -> Iterator[Callable[[int | None], Traced]]:
        """Builds the model under the recorder, and yields a function that traces a batch size."""
        workload, probe = self.workload, TraceProbe(method)
        if method not in (Method.REAL, Method.AS_GIVEN):
            probe.hollow = HollowTensors(lambda: probe.site().module is not None, method.guess)
            probe.hollow.skips_initialisation = method is Method.UNINITIALISED
        sizes: list[int | None] = []

        def next_batch() -> Any:
            """Loads a batch, which counts towards the step's memory but not its time."""
            with probe.recorder.paused():
                batch = workload.batch_on(device, sizes[-1])
            probe.recorder.record("empty", [], tensors_of(batch), {}, with_line=False)
            return batch

        def trace_at(size: int | None) -> Traced:
            sizes.append(size)
            return stepper.drive(probe)

        with Patches() as patches:
            device = patches.enter_context(workload.on(replace(profile, real=profile.is_cpu)))
            probe.open(device, patches.enter_context(precision(mode, device.type)).seen)
            case = workload.load()
            case = replace(case, make_model=self._watching_meta(case.make_model, probe.hollow))
            probe.install(patches)
            with probe.recorder.paused():
                trainer = Trainer(case, mode, device, workload.settings.loss_scale)
            patches.callback(trainer.model.zero_grad)  # Parts of the model may outlive the trace.
            probe.begin(trainer.model, patches)
            stepper = Stepper(trainer, next_batch)
            yield trace_at

    def _watching_meta(self, make_model: Any, hollow: HollowTensors | None) -> Any:
        def make() -> Any:
            model = make_model()
            if not isinstance(model, nn.Module):
                return model
            self.is_meta = any(tensor.is_meta for tensor in state_of(model))
            return hollow_out_meta(model, hollow) if hollow and self.is_meta else model

        return make


def uses_scaler(trace: Trace) -> bool:
    return trace.runs("_amp_")


def priced_as(mode: Mode, traced: Traced) -> Mode:
    """Returns the mode with the TF32 settings that the step really ran under."""
    if not mode.is_16_bit and mode != BASELINE:
        return mode
    return replace(mode, tf32_matmul=traced.tf32[0], tf32_convolution=traced.tf32[1])
