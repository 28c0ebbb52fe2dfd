"""Traces a case's step, once for each mode and for all the GPUs that would run the same ops."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any

from torch import nn

from ampcheck.cost.capture import Capture, capture, hollow_out_meta, state_of
from ampcheck.cost.hollow import HollowTensors
from ampcheck.cost.ranks import Layers, layers_of
from ampcheck.cost.scaling import ScalableTrace
from ampcheck.cost.trace import Trace
from ampcheck.errors import InputError
from ampcheck.hardware.attention import Attention
from ampcheck.hardware.modes import BASELINE, FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sites import module_names, user_site
from ampcheck.instrument.switches import tf32_switches
from ampcheck.measure.workload import Workload, copy_to, warm_up
from ampcheck.records.run import is_for_bf16
from ampcheck.training.batches import resized, tensors_of
from ampcheck.training.initial_weights import drawn_once
from ampcheck.training.precision import Regions, WrittenForCuda, precision
from ampcheck.training.trainer import Trainer
from ampcheck.virtual.arithmetic import replace_emulated_products
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.state import behave_alike

LARGEST_REAL_BATCH = 16


class Method(Enum):
    """How a step is traced. Up to `SCRIPT`, each is tried where the one before it fails."""

    UNINITIALISED = "hollow tensors, with the weights not even drawn"
    HOLLOW = "hollow tensors"
    REAL = "small real batches"
    GUESS_NO = "hollow tensors, where every test of a value comes out false"
    GUESS_YES = "hollow tensors, where every test of a value comes out true"
    SCRIPT = "a script's own steps"
    AS_GIVEN = "real steps on the data as given"

    @property
    def guess(self) -> bool | None:
        return {Method.GUESS_NO: False, Method.GUESS_YES: True}.get(self)


class StepFailed(Exception):
    """The step raised `error` while it was traced, timed or weighed."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.error = error


@contextmanager
def step_failures() -> Iterator[None]:
    """Turns what the user's code raises into `StepFailed`."""
    try:
        yield
    except (InputError, StepFailed):
        raise
    except Exception as error:
        raise StepFailed(error) from error


@dataclass(frozen=True, kw_only=True)
class Traced:
    """A step's trace, with what is needed to price it and to share it between GPUs."""

    trace: Trace
    """At the workload's batch size."""
    scalable: ScalableTrace | None
    method: Method
    tf32: tuple[bool, bool]
    """The TF32 switches as the user's code left them."""
    written_for_bf16: bool
    """Whether the step asks for bfloat16 alone and uses no scaler."""
    made_on: Profile
    profile_facts_read: frozenset[str]
    attention: dict[Attention, bool]
    layers: Layers

    def serves(self, profile: Profile) -> bool:
        same_backends = all(k.is_fused(profile) == fused for k, fused in self.attention.items())
        same_device = profile.is_cpu == self.made_on.is_cpu
        return (
            same_device
            and same_backends
            and behave_alike(self.made_on, profile, self.profile_facts_read)
        )


class SharedTraces:
    """Makes each trace once, for all the GPUs that would run the same ops."""

    def __init__(
        self, make: Callable[[Profile, Mode], Traced], progress: Callable[[str], None]
    ) -> None:
        self._make, self._progress = make, progress
        self._traced: dict[Mode, list[Traced]] = {}
        self._failed: dict[tuple[Mode, Profile], StepFailed] = {}

    def get(self, profile: Profile, mode: Mode) -> Traced:
        """Raises `StepFailed` if the step cannot be traced in any way."""
        mode = FP32 if mode.tf32_matmul else mode  # The same ops, at other prices.
        made = self._traced.setdefault(mode, [])
        if found := next((traced for traced in made if traced.serves(profile)), None):
            return found
        if (mode, profile) not in self._failed:
            self._progress(f"tracing {mode.name}")
            try:
                made.append(self._make(profile, mode))
                return made[-1]
            except StepFailed as failure:
                self._failed[mode, profile] = failure
            finally:
                gc.collect()  # Optimizers and hooks form cycles, which would hold the model.
        raise self._failed[mode, profile]


class Tracer:
    """Traces a model module's step, by the cheapest method that can follow it."""

    def __init__(self, workload: Workload, progress: Callable[[str], None]) -> None:
        self.workload = workload
        self.is_meta: bool | None = None
        """Whether the model is built on the meta device; None until it has been built."""
        self.traced = SharedTraces(self._by_any_method, progress).get
        self.as_given = SharedTraces(self._as_given, progress).get
        """The trace of steps that really run. It cannot be scaled to other batch sizes."""
        self._useless: set[Method] = set()

    def _as_given(self, profile: Profile, mode: Mode) -> Traced:
        with step_failures(), self._session(profile, mode, Method.AS_GIVEN) as session:
            return session.traced(session.trace(self.workload.data_size), profile, Method.AS_GIVEN)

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
            # The first build is a full one, so that whatever `make_model` caches has true values.
            return self.is_meta is False
        return method is Method.HOLLOW or bool(self.is_meta) == (method is not Method.REAL)

    def _by(self, method: Method, profile: Profile, mode: Mode) -> Traced:
        with self._session(profile, mode, method) as session:
            size = first = self.workload.size
            if method is Method.REAL and size:
                first = min(size, LARGEST_REAL_BATCH)
            trace, scalable = session.trace(first), None
            if first:
                # A step may be written for its own batch size and no other.
                with suppress(Exception):
                    scalable = session.scalable(first, trace)
            if size and size != first:
                trace = scalable.at(size) if scalable else session.trace(size)
            return replace(session.traced(trace, profile, method), scalable=scalable)

    @contextmanager
    def _session(self, profile: Profile, mode: Mode, method: Method) -> Iterator["_Session"]:
        names: dict[int, str] = {}
        hollow = None
        if method not in (Method.REAL, Method.AS_GIVEN):
            hollow = HollowTensors(lambda: user_site(names).module is not None, method.guess)
            hollow.skips_initialisation = method is Method.UNINITIALISED

        with Patches() as stack:
            device = stack.enter_context(self.workload.on(replace(profile, real=profile.is_cpu)))
            regions = stack.enter_context(precision(mode, device.type))
            if profile.is_cpu and not hollow:
                replace_emulated_products(stack)
            case = self.workload.load()
            case = replace(case, make_model=self._watching_meta(case.make_model, hollow))
            captured = stack.enter_context(capture(device, partial(user_site, names), hollow))
            folder = None if method is Method.UNINITIALISED else self.workload.folder
            with captured.recorder.paused(), drawn_once(folder):
                trainer = Trainer(case, mode, device, self.workload.settings.loss_scale)
            stack.callback(trainer.model.zero_grad)  # Parts of the model may outlive the trace.
            names.update(module_names(trainer.model))
            if hollow:
                hollow.forget(trainer.model.parameters())
            captured.recorder.adopt(state_of(trainer.model))
            yield _Session(self.workload, trainer, captured, regions)

    def _watching_meta(self, make_model: Any, hollow: HollowTensors | None) -> Any:
        def make() -> Any:
            model = make_model()
            if not isinstance(model, nn.Module):
                return model
            self.is_meta = any(tensor.is_meta for tensor in state_of(model))
            return hollow_out_meta(model, hollow) if hollow and self.is_meta else model

        return make


class _Session:
    """One trainer under the recorder, which can be given batches of any size."""

    def __init__(
        self, workload: Workload, trainer: Trainer, captured: Capture, regions: Regions
    ) -> None:
        self.regions, self.layers = regions, layers_of(trainer.model)
        self._workload, self._trainer, self.capture = workload, trainer, captured
        self._cycle: Callable[[], int] | None = None
        self._size: int | None = None
        self._tf32: tuple[bool, bool] | None = None

    def trace(self, size: int | None) -> Trace:
        self._size = size
        self._cycle = self._cycle or warm_up(self._trainer, self._next_batch)
        self.capture.recorder.mark_steady()
        trace = self.capture.recorder.trace(steps=self._cycle())
        self._tf32 = self._tf32 or tf32_switches()  # Before a step at another size can fail midway.
        return trace

    def traced(self, trace: Trace, profile: Profile, method: Method) -> Traced:
        """One of this session's traces, with all else that the session has shown."""
        assert self._tf32 is not None
        gpu = active_gpu()
        return Traced(
            trace=trace,
            scalable=None,
            method=method,
            tf32=self._tf32,
            written_for_bf16=is_for_bf16(self.regions.seen, uses_scaler(trace)),
            made_on=profile,
            profile_facts_read=frozenset(gpu.consulted if gpu else ()),
            attention=self.capture.attention,
            layers=self.layers,
        )

    def scalable(self, size: int, trace: Trace) -> ScalableTrace:
        """Doubling repeats each example, so that sizes which depend on the data double too."""
        if size == 1:  # With one example, reshapes that otherwise copy are views.
            size, trace = 2, self.trace(2)
        return ScalableTrace(size, trace, 2 * size, self.trace(2 * size))

    def _next_batch(self) -> Any:
        """Loading is no part of the step's time, but the batch is part of its memory."""
        workload, recorder = self._workload, self.capture.recorder
        with recorder.paused():
            batch = workload.batch
            if self._size and workload.data_size:
                batch = resized(batch, workload.data_size, self._size)
            batch = copy_to(self._trainer.device, batch)
        recorder.record("empty", [], tensors_of(batch), {}, with_line=False)
        return batch


def uses_scaler(trace: Trace) -> bool:
    return trace.runs("_amp_")


def priced_as(mode: Mode, traced: Traced) -> Mode:
    """The mode with the TF32 switches that the step really ran under."""
    if not mode.is_16_bit and mode != BASELINE:
        return mode
    return replace(mode, tf32_matmul=traced.tf32[0], tf32_convolution=traced.tf32[1])
