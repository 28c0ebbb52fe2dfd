"""Watches a run that `torch.compile` really compiles, on a real GPU.

Ops inside a generated kernel cannot be intercepted. So such a run records only the losses,
gradients and updates. Anything that needs individual ops comes from an eager run of the same steps.
"""

from typing import Any

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, OpMode
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.torch_compile import allow_compiling
from ampcheck.run.watch import randomness
from ampcheck.run.watch.state import RunState


def install(state: RunState, patches: Patches) -> None:
    """Enables compiling, with the same random numbers as the eager run that it is compared with."""
    allow_compiling(patches)
    compiler = private.compiler_parts()
    patches.enter_context(compiler.inductor_settings.patch(fallback_random=True))
    patches.enter_context(_Draws(state))


class _Draws(OpMode):
    """Sees the ops that compiled code leaves to torch's kernels, including every random draw."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        self._state, self._graphs = state, private.compiler_parts().count_graphs
        self._graphs_before = self._graphs()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo silently compiles nothing under a dispatch mode unless this returns True."""
        return True

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self._state.run
        run.was_compiled = run.was_compiled or self._graphs() > self._graphs_before
        if randomness.is_random(op):
            return randomness.noted_draw(self._state, op, args, kwargs)
        return op(*args, **kwargs)
