"""Handles a script that skips `backward` when its loss is not finite."""

from collections.abc import Callable
from typing import Any

from ampcheck.hooks import events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.patching import Patches

_MOST_IN_A_ROW = 20
"""A loop that refuses this many losses will refuse them all, and would never end its step."""


class Guards:
    """Counts the losses that a script refuses in a row.

    Such a loss ends the run only if training does not go on after it.
    """

    def __init__(self, on_stuck: Callable[[], None]) -> None:
        self.refused: list[float] = []
        """What the script has looked at since its last backward pass, and found not finite."""
        self._on_stuck = on_stuck

    def install(self, patches: Patches) -> None:
        events.BACKWARD.subscribe(patches, HookOrder.STEPS, self._backward)

    def refuse(self, loss: float) -> None:
        self.refused.append(loss)
        if len(self.refused) > _MOST_IN_A_ROW:
            self._on_stuck()

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.refused.clear()
        return original(*args, **kwargs)
