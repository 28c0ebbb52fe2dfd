"""The torch calls in a training step that several parts of ampcheck need to intercept.

Each call is patched once, for as long as it has a subscriber:

    events.BACKWARD.subscribe(patches, HookOrder.WATCHER, around)

`around(original, *args, **kwargs)` is then called in place of the function, and calls `original`.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches

Around = Callable[..., Any]


class HookOrder(Enum):
    """The order in which subscribers see a call, regardless of when they subscribed."""

    STEPS = auto()
    """Runs first, so that a script's step ends before others see work from the next step."""
    SKIPPING = auto()
    WATCHER = auto()
    MODE = auto()
    """Runs inside the watcher's hook, so the watcher sees a new scaler after the mode changed it.
    """
    DEVICE = auto()
    CAPTURE = auto()


class Event:
    """One torch function and the subscribers that wrap its calls."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._patch = Patches()
        self._subscribers: list[tuple[HookOrder, Around]] = []

    def subscribe(self, patches: Patches, turn: HookOrder, around: Around) -> None:
        """Wraps every call of the function in `around`, until `patches` is closed."""
        if not self._subscribers:
            self._patch.wrap(self._owner, self._name, self._call)
        self._subscribers.append((turn, around))
        self._subscribers.sort(key=lambda subscriber: -subscriber[0].value)
        patches.callback(self._unsubscribe, (turn, around))

    def has_subscriber(self, turn: HookOrder) -> bool:
        return any(each == turn for each, _ in self._subscribers)

    def include(self, patches: Patches, subclass: type) -> None:
        """Also patches a subclass that overrides the method without calling the inherited one."""
        patches.wrap(subclass, self._name, self._call)

    def call_in_place_of_it(self, function: Around, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that does this one's work, so that the subscribers see it as such."""
        return self._call(function, *args, **kwargs)

    def _unsubscribe(self, subscriber: tuple[HookOrder, Around]) -> None:
        self._subscribers.remove(subscriber)
        if not self._subscribers:
            self._patch.close()

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for _, around in self._subscribers:
            function = partial(around, function)
        return function(*args, **kwargs)


AUTOCAST_MADE = Event(torch.autocast, "__init__")
AUTOCAST_ENTERED = Event(torch.autocast, "__enter__")
AUTOCAST_LEFT = Event(torch.autocast, "__exit__")
BACKWARD = Event(*private.RUN_BACKWARD)
MODULE_CALLED = Event(*private.MODULE_CALL)
OPTIMIZER_MADE = Event(Optimizer, "__init__")
SCALER_MADE = Event(GradScaler, "__init__")
SCALER_STARTS = Event(*private.SCALER_FIRST_USE)
SCALER_SCALES = Event(GradScaler, "scale")
SCALER_UNSCALES = Event(*private.SCALER_UNSCALE)
SCALER_STEPS = Event(GradScaler, "step")
SCALER_UPDATES = Event(GradScaler, "update")


def include_sharded_scaler(patches: Patches) -> None:
    """Extends the scaler events to FSDP1's ShardedGradScaler, which overrides those methods."""
    if torch.distributed.is_available():
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        for event in (SCALER_SCALES, SCALER_UNSCALES, SCALER_UPDATES):
            event.include(patches, ShardedGradScaler)
