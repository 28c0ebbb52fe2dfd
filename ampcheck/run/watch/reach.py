"""Records how far a run reaches: the user's lines, the model's modules and the optimizers."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ampcheck.hooks import events, line_events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import storage_of
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, user_site, users_frames
from ampcheck.integrations.trained import IS_MANAGED
from ampcheck.run.coverage import Coverage, Line, unreached
from ampcheck.run.watch.state import RunState

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NEVER_CALLED = (nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule)


class Lines:
    """Collects the user's lines as they run. A script starts it before it has a watcher."""

    def __init__(self) -> None:
        self.seen: set[Line] = set()
        self._tracing = Patches()
        line_events.subscribe(self._tracing, "line", self._note)

    def _note(self, frame: FrameType, details: Any) -> None:
        self.seen.add((frame.f_code.co_filename, frame.f_lineno))

    def stop(self) -> None:
        self._tracing.close()


class Reach:
    """Fills `Run.coverage`, if the plan asks for it."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.lines: Lines | None = None
        self._called: set[int] = set()
        self._optimizers: list[tuple[weakref.ref[Optimizer], Site]] = []
        self._kept: list[tuple[Optimizer, Site]] = []
        """The optimizers that were alive after the latest step."""

    @property
    def _coverage(self) -> Coverage:
        return self._state.run.coverage

    def install(self, patches: Patches) -> None:
        self.lines = self.lines or Lines()
        patches.callback(self.lines.stop)
        events.MODULE_CALLED.subscribe(patches, HookOrder.WATCHER, self._call)
        events.OPTIMIZER_MADE.subscribe(patches, HookOrder.WATCHER, self._create)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._called.add(id(module))
        return original(module, *args, **kwargs)

    def _create(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.append((weakref.ref(optimizer), user_site()))

    def begin(self) -> None:
        if self.lines is None:
            return
        coverage, frames = self._coverage, users_frames()
        coverage.lines, self.lines.seen = self.lines.seen, coverage.training_lines
        coverage.training_lines |= {(frame.f_code.co_filename, frame.f_lineno) for frame in frames}
        for name in self._state.module_names.values():
            coverage.module_names.add(name.rpartition(".")[2])
        for frame in frames:
            variables = frame.f_locals.items()
            coverage.module_names |= {n for n, v in variables if nn.Module in type(v).__mro__}
        coverage.module_names.discard("")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a module's `make_data`, which runs in one run and serves all the others."""
        if self.lines is None:
            yield
            return
        seen, self.lines.seen = self.lines.seen, set()
        try:
            yield
        finally:
            self.lines.seen = seen

    def end_step(self) -> None:
        """Tracing is slow, so it ends if all tensor code has run. The looks get ever rarer."""
        self._kept = [(each, site) for ref, site in self._optimizers if (each := ref()) is not None]
        is_due = self._state.step.bit_count() == 1
        if self.lines is not None and is_due and not unreached([self._coverage]):
            self.lines.stop()

    def finish(self, model: nn.Module) -> None:
        if self.lines is None or not self._state.has_begun:
            return
        state = self._state
        updated = {name for update in state.run.updates for name in update.parameters}
        trained = {id(state.tensors[name]) for name in updated & state.tensors.keys()}
        with unobserved():
            used = (t for t in state.tensors.values() if id(storage_of(t)) in state.used_storages)
            trained |= set(map(id, used))  # A chunked loss uses a frozen head's weight directly.
        # A wrapper, such as Accelerate's or Lookahead, steps the same parameters in another's name.
        stepped = {id(each) for known in state.optimizers for each in _parameters(known)}
        kept, self._kept = self._kept, []
        for optimizer, site in kept:
            if not IS_MANAGED.get(optimizer) and stepped.isdisjoint(
                map(id, _parameters(optimizer))
            ):
                self._coverage.idle_optimizers.append(site)
        if not state.shards:  # FSDP1 hides which module holds a weight.
            self._coverage.uncalled_modules = list(self._uncalled(model, trained))

    def _uncalled(self, parent: nn.Module, trained: set[int]) -> Iterator[str]:
        """A module whose weights are used directly, as attention's `out_proj`, is no omission."""
        is_torchs = (
            type(parent).__module__.startswith("torch.nn.") and type(parent) is not nn.Module
        )
        if is_torchs and not isinstance(parent, _CONTAINERS):
            return
        for module in parent.children():
            weights = set(map(id, module.parameters()))
            if not weights or isinstance(module, _NEVER_CALLED):
                continue
            if weights & trained or not self._called.isdisjoint(map(id, module.modules())):
                yield from self._uncalled(module, trained)
            elif name := self._state.module_names.get(id(module)):
                yield name


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
