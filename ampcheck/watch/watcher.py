"""Carries out a plan on training code that it does not drive, and records the run.

A model module's loop and a script differ only in who calls `begin` and `end_step`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from ampcheck.errors import InputError
from ampcheck.instrument import private, weights
from ampcheck.instrument.isolation import derived_seed, seed_everything
from ampcheck.instrument.ops import HALF, Op, in_backward
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.private import cpu_has_bf16
from ampcheck.instrument.sites import Site, module_names, site_of_error, user_site
from ampcheck.instrument.sketch import sketch, total
from ampcheck.records.plan import Plan
from ampcheck.records.run import Crash, NotFinite, Range, Run
from ampcheck.training.keep import keep_fp32
from ampcheck.training.precision import apply_tf32, precision, written_for_cuda
from ampcheck.virtual.arithmetic import FastCpuHalf
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.limits import unsimulated_feature
from ampcheck.watch import control, randomness, threads
from ampcheck.watch.ops import Observer
from ampcheck.watch.scalers import Scalers
from ampcheck.watch.updates import Updates


@cache
def _watched_steps(steps: int) -> frozenset[int]:
    """Enough of them to tell a trend from noise, however long the run."""
    return frozenset((steps - 1) * sixth // 6 for sixth in range(7))


class Watcher:
    def __init__(self, plan: Plan, seed: int, device: torch.device, folder: Path) -> None:
        self.plan, self.seed, self.device, self.folder = plan, seed, device, folder
        self.run = Run(plan=plan)
        self.rank = 0
        self.step = 0
        self.has_begun = False
        self.before_work: Callable[[], None] = lambda: None
        """Called before a loss is scaled or differentiated. A script ends its steps here."""
        self.tensors: dict[str, Tensor] = {}
        self.module_names: dict[int, str] = {}
        self.idle_weights: set[int] = set()
        """The storages of the weights whose update was skipped in this step."""
        self.ranges: dict[tuple[Site, Op], Range] = {}
        self.failed_op: tuple[BaseException, str, int | None] | None = None
        self.patches = Patches()
        self.scalers, self.updates = Scalers(self), Updates(self)
        inspection = plan.inspection
        self.inspector = (
            resolve_name(inspection.inspector)(self, inspection) if inspection else None
        )
        self._names: dict[int, str] = {}
        self._roots: list[float] = []
        self._finite: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it on the open device. What the code inside raises becomes the run's crash."""
        try:
            with self.patches:
                self._install()
                yield
        except Exception as error:
            self.run.crash = self.describe(error)
        self.finish()

    def _install(self) -> None:
        patches = self.patches
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.wrap(torch, "compile", self._compile)
        if self.device.type == "cpu" and self.plan.mode.is_16_bit and not cpu_has_bf16():
            patches.enter_context(FastCpuHalf())
        regions = self.regions = patches.enter_context(precision(self.plan.mode, self.device.type))
        self.run.regions = regions.seen
        self.scalers.install(patches)
        self.updates.install(patches)
        threads.install(self, regions, patches)
        if self.device.type == "cuda":
            randomness.unfuse_dropout(patches)
        patches.wrap(*private.RUN_BACKWARD, self._backward)
        patches.enter_context(Observer(self))
        patches.in_new_threads(lambda: Observer(self))
        if self.inspector is not None:
            patches.enter_context(self.inspector)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.note("compile")
        return original(*args, **kwargs)

    def site(self) -> Site:
        return user_site(self.module_names)

    def note(self, event: str) -> None:
        if event not in self.run.sites:
            self.run.sites[event] = self.site()

    def known_name(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def name_of(self, tensor: Tensor) -> str:
        """Also names what an optimizer trains outside the model."""
        if id(tensor) not in self._names:
            name = self._names[id(tensor)] = f"(parameter {len(self._names)} outside the model)"
            self.tensors[name], self.run.sizes[name] = tensor, tensor.numel()
        return self._names[id(tensor)]

    def follow(self, model: nn.Module) -> None:
        """Makes this the model that is watched."""
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise InputError("The model has lazy layers. Call it once before make_model() returns.")
        keep_fp32(model, *self.plan.keep_fp32)
        self._model = model
        self.module_names = module_names(model)
        self.tensors = weights.of(model)
        self._names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.updates.poison.hook()

    def begin(self, model: nn.Module) -> None:
        """Call it before the first step's forward pass."""
        self.follow(model)
        run, plan = self.run, self.plan
        if plan.weights is not None:
            weights.load(self.tensors, plan.weights)
        run.buffers = self.tensors.keys() - dict(model.named_parameters()).keys()
        parameters = [tensor for name, tensor in self.tensors.items() if name not in run.buffers]
        if plan.perturbation:
            seed = derived_seed(self.seed, "control", plan.repeat)
            control.perturb(parameters, plan.perturbation, seed)
            if plan.mode.epsilon < plan.perturbation:  # A retry in the mode rounds by itself.
                control.round_incoming_gradients(model, plan.perturbation, seed)
        if plan.boost != 1:
            for parameter in filter(lambda tensor: tensor.requires_grad, parameters):
                parameter.register_hook(lambda gradient: gradient / plan.boost)
        for name, tensor in self.tensors.items():
            run.sizes[name], run.start[name] = tensor.numel(), sketch(tensor)
            if tensor.dtype in HALF:
                run.half_tensors[name] = str(tensor.dtype).removeprefix("torch.")
        run.half_batch_norms = [
            name
            for name, module in model.named_modules()
            if isinstance(module, private.BatchNorm) and f"{name}.running_var" in run.half_tensors
        ]
        # A buffer may hold infinities on purpose, as a mask does.
        self._finite = [name for name, values in run.start.items() if math.isfinite(total(values))]
        self.has_begun = True
        self._begin_step()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For building the model and its optimizers again, between two steps."""
        self.has_begun = False
        self.updates.forget_optimizers()
        yield
        self.has_begun = True
        self._begin_step()

    def _seed_step(self) -> None:
        seed_everything(derived_seed(self.seed, f"rank {self.rank} step", self.step))

    def _begin_step(self) -> None:
        self._seed_step()
        apply_tf32(self.plan.mode)
        self._roots.clear()
        self.scalers.losses.clear()
        self.idle_weights.clear()

    @property
    def is_watching_ranges(self) -> bool:
        return self.plan.watch_ranges and self.step in _watched_steps(self.plan.steps)

    def _backward(self, original: Any, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.has_begun and kwargs.get("accumulate_grad") and not in_backward()):
            return original(roots, seeds, *args, **kwargs)
        self.before_work()
        self.note("backward")
        self.updates.poison.forget_what_was_cleared()
        tensors = [root for root in roots if isinstance(root, Tensor)]
        self._roots += [total(root) for root in tensors if root.numel() == 1]
        if self.plan.boost != 1:
            seeds = tuple(seed * self.plan.boost for seed in seeds)
        inspector = self.inspector if self.inspector and self.inspector.is_active else None
        if inspector:
            inspector.before_backward(tensors)
        result = original(roots, seeds, *args, **kwargs)
        if inspector:
            inspector.after_backward()
        return result

    def end_step(self, loss: Any = None) -> None:
        """Without `loss`, the step's loss is the sum of what it differentiated."""
        scaled = self.scalers.losses
        seen = [plain for plain, _ in scaled] or self._roots
        if loss is None:
            value = sum(seen)
        else:
            value = total(loss) if isinstance(loss, Tensor) else float(loss)
            value = next((plain for plain, result in scaled if result == value), value)
        self.run.losses.append(value)
        self.tensors |= weights.of(self._model)  # A module may assign a new tensor to a buffer.
        values = [("loss", each) for each in (value, *seen)]
        values += [(name, total(self.tensors[name])) for name in self._finite]
        for what, each in values:
            if not math.isfinite(each):
                self.run.not_finite = NotFinite(step=self.step, what=what, value=each)
                break
        self.step += 1
        if self.step == self.plan.snapshot_after and self.rank == 0:
            self.run.snapshot = weights.save(self.tensors, self.folder / f"{uuid4()}.pt")
        self._begin_step()

    @property
    def is_done(self) -> bool:
        run, plan = self.run, self.plan
        if self.step >= plan.steps or run.not_finite is not None:
            return True
        latest = self.updates.latest.values()
        has_updated = bool(latest) and all(update.taken for update in latest)
        began_with_a_skip = any(not update.taken for update in self.updates.first.values())
        is_settling = plan.is_subject and began_with_a_skip and run.scale_fell
        return has_updated and (plan.until_first_update or is_settling)

    def describe(self, error: Exception) -> Crash:
        failed = self.failed_op if self.failed_op and str(self.failed_op[0]) in str(error) else None
        is_virtual = active_gpu() is not None and self.device.type == "cuda"
        return Crash(
            step=self.step if self.has_begun else None,
            kind=type(error).__name__,
            message=str(error),
            site=site_of_error(error, self.module_names),
            op=failed and failed[1],
            node=failed and failed[2],
            is_bad_input=isinstance(error, InputError),
            is_out_of_memory=isinstance(error, (torch.OutOfMemoryError, MemoryError))
            or "can't allocate memory" in str(error),
            written_for_cuda=self.device.type == "cpu" and written_for_cuda(error),
            unsimulated=unsimulated_feature(error) if is_virtual else None,
        )

    def finish(self) -> None:
        """Completes the run. `watching` calls it, unless the process ends inside."""
        run = self.run
        if run.crash is None:
            run.end = {name: sketch(self.tensors[name]) for name in run.start}
        run.ranges = list(self.ranges.values())
        if self.inspector is not None:
            run.inspection = self.inspector.result()
        if gpu := active_gpu():
            run.consulted = set(gpu.consulted)
        self.failed_op = self.inspector = None
        self.tensors = {}
        self.__dict__.pop("_model", None)
        self.updates.forget_optimizers()
