"""Prepares a case for the memory and speed checks, which repeat steps on one typical batch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ampcheck.cases.case import Case
from ampcheck.cases.settings import Settings
from ampcheck.cases.source import CaseSource
from ampcheck.errors import InputError
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.isolation import isolated, seed_everything
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import call_user
from ampcheck.hooks.switches import set_tf32, tf32_switches
from ampcheck.integrations.torch_compile import allow_compiling, can_compile
from ampcheck.performance.probe import Figure, Probe
from ampcheck.run.batches import (
    Batches,
    batch_size_of,
    copy_of_object,
    map_batch,
    resized,
    tensors_of,
    unclear_batch_message,
)
from ampcheck.run.growing import grown
from ampcheck.run.keep import with_regions
from ampcheck.run.loading import load_case
from ampcheck.run.plan import Fp32Region
from ampcheck.run.trainer import Trainer
from ampcheck.virtual.gpu import active_gpu, open_device

MOST_STEPS_PER_UPDATE = 64
_BATCHES_COMPARED = 8
_BYTES_COMPARED = 16 * 2**20
_LOADER_SECONDS, _LOADER_PASSES = 2.0, 5


class Workload:
    """Loads a model module for measuring, and keeps one batch that represents its data.

    with workload.on(profile) as device, precision(mode, device.type):
        stepper = workload.stepper(mode, device, workload.size)
        times = stepper.drive(Stopwatch(rounds=5))
    """

    def __init__(
        self, source: CaseSource, settings: Settings, kept: tuple[Fp32Region, ...] = ()
    ) -> None:
        """`kept` lists the modules that stay in FP32."""
        self.source, self.settings, self._kept = source, settings, kept
        self.batch: Any = None
        """The typical batch, on the CPU.

        It is the largest of the first few, as lengths may vary.
        """
        self.data_size: int | None = None
        """The batch size of the user's data, or None if it is unclear."""
        self._batches: Batches | None = None
        self._loader_size: int | None = None

    @property
    def size(self) -> int | None:
        """The batch size to estimate or measure at."""
        return self.settings.batch_size or self.data_size

    @contextmanager
    def on(self, profile: Profile) -> Iterator[torch.device]:
        """Opens the profile's device with seeded generators, and yields it."""
        with (
            warnings.catch_warnings(action="ignore"),
            open_device(profile, self.settings.gpus) as device,
            isolated(self.settings.seed),
            Patches() as patches,
        ):
            if can_compile(profile):
                allow_compiling(patches)
            else:
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            yield device

    def load(self) -> Case:
        """Reloads the module and seeds for `make_model`. Call it inside `on` and `precision`."""
        seed_everything(self.settings.seed)
        case = load_case(self.source)
        if self._batches is None:
            self._draw(case)
        else:
            self._batches.prepare(case)
        if self.settings.batch_size and self.data_size is None:
            raise InputError(unclear_batch_message(self.batch))
        seed_everything(self.settings.seed)
        return with_regions(case, self._kept)

    def stepper(self, mode: Mode, device: torch.device, size: int | None) -> "Stepper":
        """Builds a model and keeps one batch on the device. Call it inside `on` and `precision`."""
        trainer = Trainer(self.load(), mode, device, self.settings.loss_scale)
        batch = self.batch_on(device, size)
        return Stepper(trainer, lambda: batch)

    def batch_on(self, device: torch.device, size: int | None) -> Any:
        """Returns the typical batch at this size. It is a copy, since a step may modify it."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

        batch = self.batch
        if size and self.data_size:
            batch = resized(batch, self.data_size, size)
        return map_batch(copy, batch, other=copy_of_object)

    def close(self) -> None:
        """Frees the batches. A later `load` draws them again."""
        if self._batches is not None:
            self._batches.close()
        self.batch = self._batches = None

    def _draw(self, case: Case) -> None:
        with TemporaryDirectory(prefix="ampcheck-") as folder:
            batches = Batches(self.settings.seed, Path(folder))
            batches.prepare(replace(case, make_data=_Spied(case.make_data, self._note_loader)))
            self.batch = batches.get(0)
            for index in range(1, min(_BATCHES_COMPARED, _BYTES_COMPARED // _bytes(self.batch))):
                self.batch = max(self.batch, batches.get(index), key=_bytes)
        self.data_size = batch_size_of(self.batch, self._loader_size)
        self._batches = batches
        if self.data_size and (shape := self.settings.batch_shape):
            lengths = self.data_size, *shape[1:]  # `batch_on` sets the number of examples.
            self.batch = grown(self.batch, iter(()), lengths, self._loader_size)

    def _note_loader(self, data: Any) -> None:
        size = getattr(data, "batch_size", None)
        self._loader_size = size if isinstance(size, int) else None

    def loader_ms(self) -> float | None:
        """Returns the milliseconds per batch that `make_data()` takes once it has started.

        The result is None if there is only one batch, or if the loader cannot be timed here. Other
        load on the machine only ever adds time, so the fastest of several passes counts.
        """
        data = call_user(self.load().make_data)
        if isinstance(data, (list, tuple)):
            return 0.0 if len(data) > 1 else None  # The batches are already in memory.
        if active_gpu() is None:
            return _fastest_pass_ms(data)
        # The virtual GPU makes each small op many times slower, so time the loader without it.
        with unobserved(), Patches() as patches:
            patches.set(torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor)
            try:
                return _fastest_pass_ms(data)
            except (AssertionError, RuntimeError):
                return None  # The loader itself uses CUDA, whose time cannot be measured here.


def _fastest_pass_ms(data: Any) -> float | None:
    deadline, passes = perf_counter() + _LOADER_SECONDS, list[float]()
    for _ in range(_LOADER_PASSES):
        passes += _seconds_a_batch(data, deadline)
        if perf_counter() > deadline:
            break
    return min(passes) * 1e3 if passes else None


def _seconds_a_batch(data: Any, deadline: float) -> list[float]:
    """Times one short pass. Returns [mean seconds per batch], or [] with under two batches."""
    # Workers deliver in bursts, so draw several batches per worker.
    wanted = _BATCHES_COMPARED * max(1, getattr(data, "num_workers", 0))
    arrivals = []
    for _ in data:
        arrivals.append(perf_counter())
        if len(arrivals) > wanted or (len(arrivals) > 1 and arrivals[-1] > deadline):
            break
    intervals = len(arrivals) - 1
    return [(arrivals[-1] - arrivals[0]) / intervals] if intervals > 0 else []


class _Spied:
    """Wraps `make_data` and passes its result to `see`. It keeps `__globals__` for `Batches`."""

    def __init__(self, make_data: Callable[[], Any], see: Callable[[Any], None]) -> None:
        self._make_data, self._see = make_data, see
        self.__globals__ = getattr(make_data, "__globals__", {})

    def __call__(self) -> Any:
        self._see(data := call_user(self._make_data))
        return data


def _bytes(batch: Any) -> int:
    return max(1, sum(tensor.numel() * tensor.itemsize for tensor in tensors_of(batch)))


class Stepper:
    """Runs a model module's steps for a series of probes, keeping the model warm between them."""

    def __init__(self, trainer: Trainer, next_batch: Callable[[], Any]) -> None:
        self.model = trainer.model
        self._trainer, self._next_batch = trainer, next_batch
        self._most_steps = MOST_STEPS_PER_UPDATE if trainer.case.trains else 1
        self._updates = 0
        self._tf32 = tf32_switches()

    def drive(self, probe: Probe[Figure]) -> Figure:
        """Runs steps until the probe returns its figure. Call it inside `on` and `precision`."""
        probe.warm_ups -= self._updates
        # Restore what the user's code set in this model's last turn.
        if self._tf32 != tf32_switches():
            set_tf32(*self._tf32)
        while True:
            probe.before_step()
            figure = probe.after_step(was_skipped=False, steps=self._update())
            if figure is not None:
                self._tf32 = tf32_switches()
                return figure

    def _update(self) -> int:
        """Runs steps until the weights are updated, and returns how many steps that took."""
        is_first, self._updates = self._updates == 0, self._updates + 1
        updates = []
        weights = list(self.model.parameters())
        versions = [private.version_of(weight) for weight in weights]
        with register_optimizer_step_post_hook(lambda *_: updates.append(True)):
            for steps in range(1, self._most_steps + 1):
                self._trainer.step(self._next_batch())
                if updates or versions != [private.version_of(weight) for weight in weights]:
                    return steps
        if is_first:
            self._most_steps = 1  # The step never updates, so measure each step on its own.
        return steps
