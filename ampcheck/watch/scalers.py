"""Watches whichever GradScaler the step really uses."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.amp import GradScaler

from ampcheck.instrument import private
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sites import Site, user_site
from ampcheck.instrument.sketch import total
from ampcheck.records.run import ScaleChange, Scaler
from ampcheck.training.half_weights import StaticScaler

if TYPE_CHECKING:
    from ampcheck.watch.watcher import Watcher


class Scalers:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher
        self.losses: list[tuple[float, float]] = []
        """What `scale` was given and what it returned, in this step."""
        self.is_unscaling = False
        self._origins: dict[GradScaler, Site] = {}
        self._numbers: dict[GradScaler, int] = {}

    def install(self, patches: Patches) -> None:
        patches.wrap(GradScaler, "__init__", self._create)
        patches.wrap(*private.SCALER_FIRST_USE, self._start)
        patches.wrap(GradScaler, "scale", self._scale)
        patches.wrap(*private.SCALER_UNSCALE, self._unscale)
        patches.wrap(GradScaler, "step", self._step)
        patches.wrap(GradScaler, "update", self._update)

    def _create(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        watcher = self.watcher
        self._origins[scaler] = user_site()
        if not scaler.is_enabled():
            watcher.note("disabled scaler")
        elif watcher.plan.initial_scale is not None:
            private.set_initial_scale(scaler, watcher.plan.initial_scale)

    def _adopt(self, scaler: GradScaler) -> None:
        """A scaler from a module that stays imported is lent a fresh state for this run."""
        if scaler in self._origins:
            return
        self._origins[scaler] = Site()
        patches, plan = self.watcher.patches, self.watcher.plan
        patches.callback(vars(scaler).update, dict(vars(scaler)))
        if scaler.is_enabled():
            private.set_enabled(scaler, plan.mode.scales_loss)
            private.restart(scaler)
            if plan.initial_scale is not None:
                private.set_initial_scale(scaler, plan.initial_scale)

    def _start(self, original: Any, scaler: GradScaler, device: Any) -> None:
        if self.watcher.plan.growth_interval is not None:
            scaler.set_growth_interval(self.watcher.plan.growth_interval)
        original(scaler, device)

    def _number(self, scaler: GradScaler) -> int:
        if scaler not in self._numbers:
            site = self._origins.get(scaler, Site())
            self._numbers[scaler] = len(self._numbers)
            self.watcher.run.scalers.append(
                Scaler(
                    site=site,
                    first_used=user_site(),
                    backoff_factor=scaler.get_backoff_factor(),
                    growth_factor=scaler.get_growth_factor(),
                    is_static=isinstance(scaler, StaticScaler),
                )
            )
        return self._numbers[scaler]

    def _scale(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        self._adopt(scaler)
        self.watcher.before_work()
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._number(scaler)
        if isinstance(outputs, Tensor) and outputs.numel() == 1:
            self.losses.append((total(outputs), total(scaled)))
        return scaled

    def _unscale(self, original: Any, scaler: GradScaler, optimizer: Any, *args: Any) -> Any:
        self.watcher.updates.before_gradients_are_read(optimizer)
        self.is_unscaling = True
        try:
            found = original(scaler, optimizer, *args)
        finally:
            self.is_unscaling = False
        watcher = self.watcher
        if (watcher.step, watcher.updates.number(optimizer)) in watcher.plan.feigned_skips:
            for flag in found.values():
                flag.fill_(1)
        return found

    def _step(self, original: Any, scaler: GradScaler, optimizer: Any, *a: Any, **kw: Any) -> Any:
        with self.watcher.updates.watching_foreign(optimizer):
            return self._attempt(original, scaler, optimizer, *a, **kw)

    def _attempt(
        self, original: Any, scaler: GradScaler, optimizer: Any, *a: Any, **kw: Any
    ) -> Any:
        if not scaler.is_enabled() or not self.watcher.has_begun:
            return original(scaler, optimizer, *a, **kw)
        update = self.watcher.updates.begin(optimizer)
        update.scaler, update.scale = self._number(scaler), scaler.get_scale()
        result = original(scaler, optimizer, *a, **kw)
        flags = private.overflow_flags(scaler, optimizer)
        self.watcher.updates.end(optimizer, found_overflow=any(map(total, flags)))
        return result

    def _update(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kwargs)
        run = self.watcher.run
        if scaler.is_enabled():
            change = ScaleChange(
                step=self.watcher.step,
                scaler=self._number(scaler),
                after_updates=len(run.updates),
                before=before,
                after=scaler.get_scale(),
                site=user_site(),
            )
            run.scale_changes.append(change)
