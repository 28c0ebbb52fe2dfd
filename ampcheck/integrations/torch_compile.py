"""Lets `torch.compile` really compile on a real GPU, and keeps ampcheck out of its graphs."""

import inspect
import sys
from typing import Any

from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.gpu import active_gpu


def can_compile(profile: Profile) -> bool:
    """Whether to really compile on this device, which is only so on a real GPU.

    Inductor's CPU code says nothing about its GPU code, and takes minutes to compile.
    """
    return profile.real and not profile.is_cpu and active_gpu() is None


def allow_compiling(patches: Patches) -> None:
    """Keeps ampcheck's code out of compiled graphs, and stops modes from sharing graphs."""
    compiler = private.compiler_parts()
    compiler.skip_package("ampcheck")
    # A mode changes what an autocast region does, which Dynamo's guards and cache keys cannot see.
    compiler.reset()
    patches.callback(compiler.reset)
    patches.enter_context(compiler.autograd_settings.patch(enable_autograd_cache=False))
    _hide_module_calls(patches)


def _hide_module_calls(patches: Patches) -> None:
    """Unwraps module calls while compiled code runs, since our wrapper would break the graph."""
    outermost, hidden = None, Patches()

    def switch(original: Any, to: Any) -> Any:
        nonlocal outermost
        caller = sys._getframe(2)  # Dynamo turns itself on and off from the same frame.
        if outermost is None and callable(to):
            outermost = caller
            hidden.set(*private.MODULE_CALL, inspect.unwrap(getattr(*private.MODULE_CALL)))
        elif caller is outermost:
            outermost = None
            hidden.close()
        return original(to)

    patches.wrap(*private.compiler_switches()[1], switch)
