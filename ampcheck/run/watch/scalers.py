"""Watches whichever GradScaler the step really uses."""

from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site, user_site
from ampcheck.hooks.sketch import total
from ampcheck.run.record import ScaleChange, Scaler, SiteKind
from ampcheck.run.watch.state import RunState
from ampcheck.run.watch.updates import Updates


class Scalers:
    """Records each scaler and each change of its scale, and imposes the plan's scale."""

    def __init__(self, state: RunState, updates: Updates) -> None:
        self.state, self._updates = state, updates
        self.losses: list[tuple[float, float]] = []
        """The (unscaled, scaled) loss of each call of `scale` in this step."""
        self._origins: dict[GradScaler, Site] = {}
        self._unscaled_at: Site | None = None
        self._numbers: dict[GradScaler, int] = {}

    def install(self, patches: Patches) -> None:
        events.SCALER_MADE.subscribe(patches, HookOrder.WATCHER, self._create)
        events.SCALER_STARTS.subscribe(patches, HookOrder.WATCHER, self._start)
        events.SCALER_SCALES.subscribe(patches, HookOrder.WATCHER, self._scale)
        events.SCALER_UNSCALES.subscribe(patches, HookOrder.WATCHER, self._unscale)
        events.SCALER_STEPS.subscribe(patches, HookOrder.WATCHER, self._step)
        events.SCALER_UPDATES.subscribe(patches, HookOrder.WATCHER, self._update)
        events.include_sharded_scaler(patches)

    def _create(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        state = self.state
        self._origins[scaler] = user_site()
        if not scaler.is_enabled():
            state.note(SiteKind.DISABLED_SCALER_MADE)
        elif state.initial_scale is not None:
            private.set_initial_scale(scaler, state.initial_scale)

    def _adopt(self, scaler: GradScaler) -> None:
        """Resets a scaler that predates the run, and restores its state afterwards.

        Such a scaler lives in a module that stays imported between runs.
        """
        if scaler in self._origins:
            return
        self._origins[scaler] = Site()
        patches, plan = self.state.patches, self.state.plan
        patches.callback(vars(scaler).update, dict(vars(scaler)))
        if scaler.is_enabled():
            private.set_enabled(scaler, plan.mode.scales_loss)
            private.restart(scaler)
            if self.state.initial_scale is not None:
                private.set_initial_scale(scaler, self.state.initial_scale)

    def _start(self, original: Any, scaler: GradScaler, device: Any) -> None:
        if self.state.plan.growth_interval is not None:
            scaler.set_growth_interval(self.state.plan.growth_interval)
        original(scaler, device)

    def _number(self, scaler: GradScaler) -> int:
        if scaler not in self._numbers:
            site = self._origins.get(scaler, Site())
            self._numbers[scaler] = len(self._numbers)
            self.state.run.scalers.append(
                Scaler(
                    site=site,
                    first_used=user_site(),
                    backoff_factor=scaler.get_backoff_factor(),
                    growth_factor=scaler.get_growth_factor(),
                    is_static=getattr(scaler, "is_static", False),
                    hysteresis=getattr(scaler, "hysteresis", 1),
                    lowest=getattr(scaler, "lowest", 0.0),
                )
            )
        return self._numbers[scaler]

    def _scale(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        self._adopt(scaler)
        if self._unscaled_at:
            self.state.run.unscaled_in_vain = self._unscaled_at
        scale = dict(self.state.plan.scales).get(self.state.step)
        if scale is not None and scaler.is_enabled():
            private.restart(scaler)
            private.set_initial_scale(scaler, scale)
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._number(scaler)
        if isinstance(outputs, Tensor) and outputs.numel() == 1:
            self.losses.append((total(outputs), total(scaled)))
        return scaled

    def _unscale(self, original: Any, scaler: GradScaler, optimizer: Any, *args: Any) -> Any:
        self._updates.before_gradients_are_read(optimizer)
        if self.state.update is None:
            self._unscaled_at = user_site()
        self.state.is_unscaling = True
        try:
            found = original(scaler, optimizer, *args)
        finally:
            self.state.is_unscaling = False
        state = self.state
        # A DTensor's overflow check reduces over all ranks, but that of FSDP1's shards does not.
        if state.run.sharding.is_fsdp1 and state.run.sharding.shards:
            state.run.sharding.has_local_scaler |= type(scaler).unscale_ is GradScaler.unscale_
        number = self._updates.number(optimizer)
        if (state.step, number, state.attempts_in_step(number)) in state.plan.forced_skips:
            for flag in found.values():
                flag.fill_(1)
        return found

    def _step(self, original: Any, scaler: GradScaler, optimizer: Any, *a: Any, **kw: Any) -> Any:
        with self._updates.watching_foreign(optimizer):
            return self._attempt(original, scaler, optimizer, *a, **kw)

    def _attempt(
        self, original: Any, scaler: GradScaler, optimizer: Any, *a: Any, **kw: Any
    ) -> Any:
        if not scaler.is_enabled() or not self.state.has_begun:
            return original(scaler, optimizer, *a, **kw)
        update = self._updates.begin(optimizer)
        update.scaler, update.scale = self._number(scaler), scaler.get_scale()
        result = original(scaler, optimizer, *a, **kw)
        flags = private.overflow_flags(scaler, optimizer)
        self._updates.end(optimizer, found_overflow=any(map(total, flags)))
        return result

    def _update(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        before, self._unscaled_at = scaler.get_scale(), None
        original(scaler, *args, **kwargs)
        run = self.state.run
        if scaler.is_enabled():
            change = ScaleChange(
                step=self.state.step,
                scaler=self._number(scaler),
                after_updates=len(run.updates),
                before=before,
                after=scaler.get_scale(),
                site=user_site(),
            )
            run.scale_changes.append(change)
