"""`torch.compile`: lets it really compile on a real GPU, with ampcheck kept out of its graphs."""

import inspect
import sys
from typing import Any

from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.gpu import active_gpu


def can_compile(profile: Profile) -> bool:
    """What Inductor makes for a CPU says nothing of a GPU, and takes minutes."""
    return profile.real and not profile.is_cpu and active_gpu() is None


def allow_compiling(patches: Patches) -> None:
    """Keeps ampcheck's own code out of the graphs, and one mode's graphs out of another's run."""
    compiler = private.compiler_parts()
    compiler.skip_package("ampcheck")
    # A mode changes what an autocast region does, which no guard and no cache key knows of.
    compiler.reset()
    patches.callback(compiler.reset)
    patches.enter_context(compiler.autograd_settings.patch(enable_autograd_cache=False))
    _hide_module_calls(patches)


def _hide_module_calls(patches: Patches) -> None:
    """Our wrapper of each module's call would break the graph there. It is off in compiled code."""
    outermost, hidden = None, Patches()

    def switch(original: Any, to: Any) -> Any:
        nonlocal outermost
        caller = sys._getframe(2)  # Dynamo switches itself on and back from the same frame.
        if outermost is None and callable(to):
            outermost = caller
            hidden.set(*private.MODULE_CALL, inspect.unwrap(getattr(*private.MODULE_CALL)))
        elif caller is outermost:
            outermost = None
            hidden.close()
        return original(to)

    patches.wrap(*private.compiler_switches()[1], switch)
