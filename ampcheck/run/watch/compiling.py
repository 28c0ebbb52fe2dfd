"""Watches a run that `torch.compile` really compiles, on a real GPU.

No op inside a generated kernel can be watched. So such a run only gives the losses, gradients and
updates, and what needs a look at ops comes from the same steps run eagerly.
"""

from typing import Any

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, OpMode
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.torch_compile import allow_compiling
from ampcheck.run.watch import randomness
from ampcheck.run.watch.state import RunState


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
