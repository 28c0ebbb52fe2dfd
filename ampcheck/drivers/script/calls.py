"""Finds the steps of a script that only runs a model, where each call is one step."""

import os
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ampcheck.drivers.script.model import Modules, as_one_model, unwrapped
from ampcheck.drivers.script.steps import Inputs
from ampcheck.hooks import events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site


class Calls:
    """Calls back at the start and the end of each step, as `Steps` does for a script that trains.

    A step is a call of a module that has weights, from outside any other such call. So each token
    of a `generate` is a step.
    """

    was_skipped = False

    def __init__(self, modules: Modules | None = None) -> None:
        self.on_begin: Callable[[nn.Module, Inputs], Inputs] = lambda model, inputs: inputs
        self.on_start: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self.has_begun = False
        self.repeats_first = False
        """Makes the first call again and again, until `on_end` ends the process."""
        self.model_site = Site()
        self.count = 0
        self.inputs: Any = None
        self.outputs: Any = None
        """Those of the call that is ending, while `on_end` runs."""
        self._modules = modules or Modules()
        self._process = os.getpid()
        self._busy = threading.Lock()

    def install(self, patches: Patches) -> None:
        self._modules.install(patches)
        events.MODULE_CALLED.subscribe(patches, HookOrder.STEPS, self._call)

    @property
    def is_inside(self) -> bool:
        return self._busy.locked()

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_inner = self.is_inside or os.getpid() != self._process
        if is_inner or next(module.parameters(), None) is None or _is_symbolic(args):
            return original(module, *args, **kwargs)
        while self.repeats_first:
            self._step(original, module, args, kwargs)
        return self._step(original, module, args, kwargs)

    def _step(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with self._busy:
            if not self.has_begun:
                args, kwargs = self._begin(module, (args, kwargs))
            self.on_start()
            result = original(module, *args, **kwargs)
        self.inputs, self.outputs = (args, kwargs), result
        self.count += 1
        self.on_end()
        self.inputs = self.outputs = None
        return result

    def _begin(self, module: nn.Module, inputs: Inputs) -> Inputs:
        roots = self._modules.roots(set(map(id, module.parameters())), module)
        self.model_site = self._modules.site_of(unwrapped(roots[0]))
        self._modules.stop()
        self.has_begun = True
        return self.on_begin(as_one_model(roots), inputs)

    def end_last(self) -> None:
        """Does nothing, since a call's step has ended when the call returns."""


def _is_symbolic(arguments: tuple[Any, ...]) -> bool:
    """Whether a module is only given shapes, as when Keras builds a model. That is no step."""

    def is_shape(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.is_meta
        sizes = value if isinstance(value, tuple) else getattr(value, "shape", None)
        if not isinstance(sizes, tuple) or not all(isinstance(n, int | None) for n in sizes):
            return False
        return sizes is value or None in sizes

    return bool(arguments) and all(map(is_shape, arguments))
