"""Spares the backward passes after the first step the modes that would have nothing to do in them.

Two thirds of a step's ops are in backward. torch's own formulas draw no random numbers and make no
16-bit tensor out of FP32 ones, so most modes have work there only if Python code runs: a hook, a
custom `Function`, or a checkpoint's second forward pass. Without any mode, no op of the pass goes
through Python at all.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from ampcheck.instrument import events, private
from ampcheck.instrument.events import Turn
from ampcheck.instrument.ops import OpMode, in_backward, next_mode
from ampcheck.instrument.patching import Patches


class QuickBackward(TorchFunctionMode):
    """Lifts the idle modes off for each backward pass, until Python code runs in one.

    As a function mode it is called by Python code alone, and puts them back for that call.
    """

    def __init__(self, is_first_step: Callable[[], bool]) -> None:
        super().__init__()
        self._is_first_step = is_first_step
        self._thread = threading.get_ident()
        self._runs_python = False
        self._lifted: list[OpMode] = []

    def install(self, patches: Patches) -> None:
        events.BACKWARD.subscribe(patches, Turn.OPS, self._backward)

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._runs_python or in_backward() or threading.get_ident() != self._thread:
            return original(*args, **kwargs)
        while not self._is_first_step() and (mode := next_mode()) and not mode.acts_on_formulas:
            self._lifted.insert(0, private.pop_dispatch_mode())
        try:
            with self:
                return original(*args, **kwargs)
        finally:
            self._put_back()
            self._lifted = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._runs_python = True
        self._put_back()
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for _ in self._lifted:
                private.pop_dispatch_mode()

    def _put_back(self) -> None:
        for mode in self._lifted:
            private.push_dispatch_mode(mode)
