"""`Watcher`, which applies a plan to training code that a driver runs, and records the run."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from time import process_time
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch import Tensor, nn

from ampcheck.errors import InputError
from ampcheck.hooks import events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.isolation import derived_seed, seed_everything
from ampcheck.hooks.ops import in_backward, outside_transforms, storage_of
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site, module_names, users_frames
from ampcheck.hooks.sketch import checksum, norms, total
from ampcheck.integrations import fsdp
from ampcheck.integrations.fsdp import BUFFERS
from ampcheck.integrations.stand_ins.usage import USAGE
from ampcheck.run import weights
from ampcheck.run.keep import keep_regions
from ampcheck.run.observations import Key, Kind, named_tensors, observe, observe_number
from ampcheck.run.plan import Plan
from ampcheck.run.precision import Regions, apply_tf32
from ampcheck.run.record import Crash, NotFinite, Run, SiteKind
from ampcheck.run.watch import compiling, interventions, plain_updates, randomness, threads
from ampcheck.run.watch.caught_errors import CaughtErrors
from ampcheck.run.watch.constants import Constants
from ampcheck.run.watch.crash import crash_of
from ampcheck.run.watch.draws import GivenDraws
from ampcheck.run.watch.engines import Engines
from ampcheck.run.watch.imposing import impose_mode
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.ops import OpRecorder
from ampcheck.run.watch.reach import Reach
from ampcheck.run.watch.reads import Reads
from ampcheck.run.watch.scalers import Scalers
from ampcheck.run.watch.state import RunState
from ampcheck.run.watch.state_tensors import StateTensors
from ampcheck.run.watch.updates import Updates
from ampcheck.virtual.attention import EMPTY_ROWS, MISREAD_MASK
from ampcheck.virtual.autocast import cache_keeps_gradients
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.libraries import engine_of
from ampcheck.virtual.placement import is_on_gpu

_NOTICES = {
    EMPTY_ROWS: SiteKind.EMPTY_ATTENTION_ROWS,
    MISREAD_MASK: SiteKind.MISREAD_ATTENTION_MASK,
}


class LongerRun(NamedTuple):
    """What a run that goes through a whole training loop has set up, for a watcher inside it."""

    regions: Regions
    engines: Engines


class Watcher:
    """Installs the hooks that record a run, and tells them when each step begins and ends.

        with watcher.watching():
            watcher.begin(model)
            while not watcher.is_done:
                watcher.end_step(train_one_step())

    The record is then in `watcher.run`. A model module's loop and a script differ only in who calls
    `begin` and `end_step`.
    """

    def __init__(
        self,
        plan: Plan,
        seed: int,
        device: torch.device,
        folder: Path,
        weights: Path | None = None,
        inside: LongerRun | None = None,
    ) -> None:
        """The plan's snapshot is saved in `folder`. `weights` is a snapshot to start from.

        `inside` is given by a longer run, which has imposed the mode and does its own seeding.
        """
        self._seed, self._folder, self._weights, self._inside = seed, folder, weights, inside
        self.run = Run(plan=plan)
        self.state = RunState(self.run, device, initial_scale=plan.initial_scale)
        self._updates = Updates(self.state)
        self._engines = inside.engines if inside else Engines(self.state)
        self._scalers = Scalers(self.state, self._updates)
        self._state_tensors, self._caught_errors = (
            StateTensors(self.state),
            CaughtErrors(self.state),
        )
        self.reads, self.reach = Reads(self.state), Reach(self.state)
        self.reads.on_read, self._updates.on_gradients = self._show_read, self._show_gradients
        # A script that runs as written has no reference to compare its reads with.
        self._compared_reads = self.reads if plan.has_reference else None
        self._constants = Constants(self.state, self._show_to_inspector)
        self._ops = OpRecorder(
            self.state, self._compared_reads, self._constants if plan.has_reference else None
        )
        self._inspector: Inspector | None = None
        if plan.inspection:
            self._inspector = resolve_name(plan.inspection.inspector)(self.state)
        self._model = nn.Module()
        self._roots: list[float] = []
        """The values on which backward was called in this step."""
        self._finite: list[str] = []
        """The names of the tensors that started finite. A mask may hold infinities on purpose."""
        self._state_observed_at: int | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches the code inside, and records any exception from it as the run's crash.

        Enter it after the device has been opened.
        """
        state = self.state
        with state.patches:
            self._install()
            installed = state.patches.pop_all()
        try:
            with state.patches:
                state.patches.push(installed)
                yield
        except (Exception, SystemExit) as error:
            self.run.crash = self.run.crash or self.crash_from(error)
        self.finish()

    def crash_from(self, error: BaseException) -> Crash:
        state = self.state
        step = state.step if state.has_begun else None
        return crash_of(error, state.device, step, state.module_names, self._ops.failed)

    def _install(self) -> None:
        state, plan, patches = self.state, self.state.plan, self.state.patches
        if self._inside is None:
            regions = self._regions = impose_mode(plan, state.device, patches)
            self._engines.install(patches)
        else:
            regions = self._regions = self._inside.regions
            patches.set(self._engines, "state", state)
        if not plan.really_compiles:
            patches.wrap(torch, "compile", self._compile)
        self.run.regions, self.run.sharding = regions.seen, regions.sharding
        patches.set(USAGE, "libraries", self.run.stand_ins)
        if not plan.is_watched:
            return
        self._scalers.install(patches)
        self._updates.install(patches)
        if state.device.type == "cuda" and not active_gpu():
            randomness.unfuse_dropout(patches)
        events.BACKWARD.subscribe(patches, HookOrder.WATCHER, self._backward)
        if plan.is_judged:
            self.reach.install(patches)
        if plan.really_compiles:
            compiling.install(state, patches)
        else:
            self._watch_ops(regions)

    def _watch_ops(self, regions: Regions) -> None:
        state, plan, patches = self.state, self.state.plan, self.state.patches
        patches.wrap(nn.Module, "__init__", self._note_engine)
        if self._inside is None:
            plain_updates.install(patches, self._is_update_inspected)
        threads.install(state, regions, patches)
        if plan.has_reference:
            self.reads.install(patches)
            self._caught_errors.watch_numpy(patches)
        patches.enter_context(self._ops)
        patches.in_new_threads(lambda: OpRecorder(state, self._compared_reads))
        if gpu := active_gpu():
            patches.set(gpu, "notice", lambda notice: state.note(_NOTICES[notice]))
        if plan.lines_in_fp32 or plan.casts_in_fp32:
            patches.enter_context(interventions.KeepSites(state))
        if plan.draws:
            patches.enter_context(GivenDraws(state))
        if self._inspector is not None:
            self._inspector.install(patches)

    def _is_update_inspected(self, tensors: list[Tensor]) -> bool:
        inspector = self._inspector
        return bool(inspector and inspector.is_active and inspector.wants_update(tensors))

    def _show_gradients(self) -> None:
        if self._inspector and self._inspector.is_active:
            self._inspector.before_update()

    def _show_read(self, site: Site, tensor: Tensor) -> None:
        self._constants.note_read(tensor)
        self._show_to_inspector(site, tensor)

    def _show_to_inspector(self, site: Site, tensor: Tensor) -> None:
        if self._inspector and self._inspector.is_active:
            self._inspector.after_read(site, tensor)

    def _note_engine(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if (engine := engine_of(module)) and engine not in self.run.engines:
            self.run.engines[engine] = self.state.site()
        original(module, *args, **kwargs)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.state.compile_site = self.state.site()
        return original(*args, **kwargs)

    def follow(self, model: nn.Module) -> None:
        """Makes this the watched model, and applies the plan's FP32 regions and overflows to it."""
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise InputError(
                "The model has lazy layers, whose weights do not exist until it is first called. "
                "Call it once before make_model() returns."
            )
        state = self.state
        self._model = keep_regions(model, state.plan.in_fp32)
        state.module_names = {k: fsdp.plain_name(name) for k, name in module_names(model).items()}
        state.shards = fsdp.find_shards(model)
        self.run.sharding.shards = {n for n, shard in state.shards.items() if not shard.is_whole}
        self.run.sharding.is_fsdp1 = any(fsdp.fsdp1_wrappers(model))
        state.tensors = weights.of(model)
        # As with a shard, the gradient of a weight's copy is not set by autograd.
        copies, whole = self._engines.copies, fsdp.Shard(is_whole=True, has_first_element=True)
        state.shards |= {name: whole for name, each in state.tensors.items() if id(each) in copies}
        state.tensor_names = {id(tensor): name for name, tensor in state.tensors.items()}
        self._updates.injector.hook()

    def begin(self, model: nn.Module, functions: Iterable[Any] = ()) -> None:
        """Starts the first step. Call it before that step's forward pass.

        `functions` are the model module's, with what they made. They are searched for state.
        """
        if self.state.plan.is_watched:
            self._watch_the_model(model, functions)
        self.state.has_begun = True
        self._begin_step()

    def limit_to(self, seconds: float) -> None:
        """Ends the run after this much processor time, unless it is only made for diagnosis."""
        if not (self.state.plan.needs_ops or self.state.plan.compiles):
            self._ops.deadline = process_time() + seconds

    def _watch_the_model(self, model: nn.Module, functions: Iterable[Any]) -> None:
        self._engines.read_weights()
        self.follow(model)
        run, tensors = self.run, self.state.tensors
        rank = self.state.rank if run.sharding.shards else 0
        if given := run.plan.given_weights:
            wanted = {saved: tensors[name] for name, saved in given.names if name in tensors}
            weights.load(wanted, weights.path_of_rank(given.path, rank))
        if self._weights is not None:
            weights.load(tensors, weights.path_of_rank(self._weights, rank))
        buffers = tensors.keys() - weights.parameters(model).keys()
        interventions.prepare(model, self.state, self._seed, buffers)
        has_changed_weights = self._weights or given or run.plan.perturbation
        if has_changed_weights:
            self._engines.write_weights()
        # A script may already be inside autocast, with cached casts of the weights from before they
        # were changed. But if cached casts have no gradient, that is the script's own fault, and
        # clearing the cache would hide it.
        if has_changed_weights and cache_keeps_gradients():
            torch.clear_autocast_cache()
        self._state_tensors.roots = [model, *users_frames(), *functions]
        self.reach.begin()
        self._state_tensors.begin(buffers)
        if run.plan.has_reference and not run.plan.compiles:
            self._caught_errors.watch_exceptions(self.state.patches, self._state_tensors.files)
        self._finite = [
            n
            for n, size in zip(tensors, norms(tensors.values()), strict=True)
            if math.isfinite(size)
        ]
        self.reads.end_step()
        with unobserved():
            trained = [tensor for name, tensor in tensors.items() if name not in buffers]
            stored = *trained, *model.parameters()
            self.state.weight_storages = {id(storage_of(tensor)) for tensor in stored}
            if self.state.device.type == "cpu" or not trained or any(map(is_on_gpu, trained)):
                self.state.note(SiteKind.ON_THE_DEVICE)
        self._save_snapshot()

    def _save_snapshot(self) -> None:
        state = self.state
        has_own_weights = state.rank == 0 or self.run.sharding.shards
        if state.step == state.plan.snapshot_after and has_own_weights:
            self.run.snapshot = weights.save(state.tensors, self._folder / f"{uuid4()}.pt")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends recording between two steps, while the model and its optimizers are rebuilt."""
        self.state.has_begun = False
        self.state.optimizers.clear()  # The new optimizers reuse the old ones' indices.
        yield
        self.state.has_begun = True
        self._begin_step()

    def _begin_step(self) -> None:
        state = self.state
        if state.plan.has_reference and self._inside is None:
            seed_everything(derived_seed(self._seed, f"rank {state.rank} step", state.step))
        apply_tf32(state.plan.mode)
        self._roots.clear()
        self._scalers.losses.clear()
        state.idle_weights.clear()

    def _backward(self, original: Any, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        state = self.state
        if not (state.has_begun and kwargs.get("accumulate_grad") and not in_backward()):
            return original(roots, seeds, *args, **kwargs)
        state.note(SiteKind.BACKWARD)
        self.run.passes["backward", state.step] += 1
        self._update_pieces()
        self._updates.injector.forget_what_was_cleared()
        if self._follows_an_overflow() and not math.isfinite(sum(norms(self._gradients()))):
            state.note(SiteKind.BACKWARD_ONTO_OVERFLOW)
        tensors = [root for root in roots if isinstance(root, Tensor)]
        self._roots += [total(root) for root in tensors if root.numel() == 1]
        if state.plan.extra_loss_scale != 1:
            seeds = tuple(seed * state.plan.extra_loss_scale for seed in seeds)
        inspector = self._inspector if self._inspector and self._inspector.is_active else None
        if inspector:
            inspector.before_backward(tensors)
        interventions.scale_sharded_gradients(state, state.plan.extra_loss_scale)
        result = original(roots, seeds, *args, **kwargs)
        self._update_pieces()
        interventions.scale_sharded_gradients(state, 1 / state.plan.extra_loss_scale)
        self._updates.injector.inject_in_shards()
        if inspector:
            inspector.after_backward()
        # Later, the step's own code may have cleared the gradients or made them finite. The update
        # cannot tell either, since a forced skip looks like an overflow there.
        state.note_overflow(self._gradients())
        return result

    def _update_pieces(self) -> None:
        """Refreshes the per-weight views after FSDP1 has given a flat parameter a new gradient."""
        if self.run.sharding.is_fsdp1:
            weights.parameters(self._model)

    def _follows_an_overflow(self) -> bool:
        """Whether this is the first backward pass since a step that overflowed."""
        is_first = self.run.passes["backward", self.state.step] == 1
        skipped = (not update.taken for update in self.state.latest_updates.values())
        return is_first and (any(skipped) or self.state.step - 1 in self.run.overflowed_steps[-1:])

    def _gradients(self) -> list[Tensor]:
        with unobserved():
            tensors = self.state.tensors.values()
            return [t.grad for t in tensors if t.is_leaf and t.grad is not None]

    def end_inference(self, outputs: Any, inputs: Any = None) -> None:
        """Ends a step that only computed these outputs. Only a script passes `inputs`."""
        run, step = self.run, self.state.step
        if not run.plan.is_watched:
            return self._next_step()
        for name, tensor in named_tensors(inputs):
            if not tensor.is_floating_point():
                run.observed[Key(Kind.TOKENS, name, step)] = observe_number(
                    checksum(outside_transforms(tensor))
                )
        named = named_tensors(outputs, enters_objects=run.is_call)
        tensors = {name: outside_transforms(tensor) for name, tensor in named}
        if self._inspector and self._inspector.is_active:
            self._inspector.after_outputs(tensors)
        for name, tensor in tensors.items():
            seen = run.observed[Key(Kind.OUTPUT, name, step)] = observe(tensor)
            if seen.has_nan and run.not_finite is None:
                run.not_finite = NotFinite(step=step, what=name, value=math.nan)
        self._next_step()

    def add_later_output(self, site: Site, tensor: Tensor) -> None:
        """Records a tensor that a script derived from the latest outputs and read at this site."""
        key = Key(Kind.OUTPUT, f"the tensor read at {site}", self.run.steps - 1)
        if self.run.steps and key not in self.run.observed and tensor.numel() > 1:
            if self._inspector and self._inspector.is_active:
                self._inspector.after_outputs({key.name: tensor})
            self.run.observed[key] = replace(observe(tensor), is_optional=True)

    def end_step(self, loss: Any = None) -> None:
        """Ends a training step. Its loss defaults to the sum of what backward was called on."""
        state, scaled = self.state, self._scalers.losses
        if not state.plan.is_watched:
            return self._next_step()
        seen = [plain for plain, _ in scaled] or self._roots
        if loss is None:
            value = sum(seen)
        else:
            value = total(loss) if isinstance(loss, Tensor) else float(loss)
            # A step may return the scaled loss.
            value = next((plain for plain, result in scaled if result == value), value)
        self.run.observed[Key(Kind.LOSS, step=state.step)] = observe_number(value)
        state.tensors |= weights.of(self._model)  # A module may assign a new tensor to a buffer.
        if state.step == 0 and (site := self.run.sharding.casts.get(BUFFERS)):
            self._state_tensors.note_dtypes()
            self.run.sites.setdefault(SiteKind.CAST_TO_16_BITS, site)
        values = [("loss", each) for each in (value, *seen)]
        values += zip(
            self._finite, norms(map(state.tensors.__getitem__, self._finite)), strict=True
        )
        for what, each in values:
            if not math.isfinite(each):
                self.run.not_finite = NotFinite(step=state.step, what=what, value=each)
                break
        self._next_step()

    def _next_step(self) -> None:
        state = self.state
        if site := self._regions.block_scaling:
            self.run.sites.setdefault(SiteKind.CAST_TO_FLOAT8, site)
        self.reads.end_step()
        self._ops.end_step()
        self.run.steps = state.step = state.step + 1
        self._state_tensors.before_step()
        self.reach.end_step()
        self._save_snapshot()
        self._begin_step()

    @property
    def is_done(self) -> bool:
        """Whether the run has done what its plan asks, or has hit a value that is not finite."""
        run, plan = self.run, self.run.plan
        if self.state.step >= plan.steps or run.not_finite is not None:
            return True
        latest = self.state.latest_updates.values()
        has_updated = bool(latest) and all(update.taken for update in latest)
        began_with_a_skip = any(not update.taken for update in self._updates.first.values())
        is_settling = plan.restarts_after_skips and began_with_a_skip and run.scale_fell
        return has_updated and (plan.until_first_update or is_settling)

    def observe_last_state(self) -> None:
        """Call it after an update that may be the last, before a script casts or swaps weights."""
        self.state.tensors |= weights.of(self._model)
        self._state_observed_at = self.state.step + 1
        self._state_tensors.finish(self._state_observed_at)

    def finish(self) -> None:
        """Completes the record. `watching` calls it, unless the process exits inside that block."""
        run = self.run
        if run.crash is None:
            if self._state_observed_at != run.steps:
                self._state_tensors.finish(run.steps)
            self.reach.finish(self._model)
            self.reads.end_step()  # A script may validate after its last update.
        if self._inspector is not None:
            run.inspection = self._inspector.result()
        if gpu := active_gpu():
            run.profile_facts_read = set(gpu.consulted)
        # Hooks form cycles with this object, which would keep the model alive until the next GC.
        self._inspector, self._model, self.state.tensors = None, nn.Module(), {}
        self.state.optimizers.clear()
        self.state.variables.clear()
        self._state_tensors.roots.clear()
