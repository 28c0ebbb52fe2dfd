"""Lets `torch.compile` really compile in a run on a real GPU.

No op inside a generated kernel can be watched. So such a run only gives the losses, gradients and
updates, and what needs a look at ops comes from the same steps run eagerly.
"""

import inspect
import sys
from typing import Any

from ampcheck.hardware.profile import Profile
from ampcheck.instrument import private
from ampcheck.instrument.ops import Op, OpMode
from ampcheck.instrument.patching import Patches
from ampcheck.virtual.gpu import active_gpu
from ampcheck.watch import randomness
from ampcheck.watch.state import RunState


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


def install(state: RunState, patches: Patches) -> None:
    """For a run that is compared with an eager one, and so must draw the same random numbers."""
    allow_compiling(patches)
    compiler = private.compiler_parts()
    patches.enter_context(compiler.inductor_settings.patch(fallback_random=True))
    patches.enter_context(_Draws(state))


class _Draws(OpMode):
    """Sees what compiled code leaves to torch's own kernels, which now includes each draw."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        self._state, self._graphs = state, private.compiler_parts().count_graphs
        self._graphs_before = self._graphs()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, Dynamo silently compiles nothing."""
        return True

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self._state.run
        run.was_compiled = run.was_compiled or self._graphs() > self._graphs_before
        if randomness.is_random(op):
            return randomness.noted_draw(self._state, op, args, kwargs)
        return op(*args, **kwargs)
