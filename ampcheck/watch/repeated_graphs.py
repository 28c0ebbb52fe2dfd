"""Tells the backward passes that the virtual GPU need not see op by op.

For most models it does two things there: it computes the 16-bit products in FP32, and it notes the
place of each result. The products can be replaced without a mode, and unless Python code is handed
a gradient, only the weights' own need a place. So a graph that has once gone through with no other
rule of CUDA's can from then on go past.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ampcheck.instrument import events, private
from ampcheck.instrument.events import Turn
from ampcheck.instrument.ops import in_backward
from ampcheck.instrument.patching import Patches
from ampcheck.virtual.compiled import count_regions
from ampcheck.virtual.placement import place_of
from ampcheck.virtual.rules.products import plain_product
from ampcheck.virtual.state import VirtualGpu


class _Graph(NamedTuple):
    kinds: tuple[type, ...]
    """Those of its nodes, in a fixed order."""
    leaves: list[Tensor]


class RepeatedGraphs:
    """Sets `VirtualGpu.needs_no_rules` for those passes. The products must be replaced already."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self._plain: set[int] = set()
        self._has_hooks = False
        self._regions = count_regions()

    def install(self, patches: Patches) -> None:
        events.BACKWARD.subscribe(patches, Turn.DEVICE, self._backward)
        for name in ("register_hook", "register_post_accumulate_grad_hook"):
            patches.wrap(Tensor, name, self._note_hook)

    def _note_hook(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A hook may lie idle for many steps, and then ask where its gradient is."""
        self._has_hooks = True
        return original(*args, **kwargs)

    def _backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        gpu, (_, _, makes_graph, *_) = self._gpu, args
        is_usual = kwargs.get("accumulate_grad") and not makes_graph and not in_backward()
        if not is_usual or self._has_hooks or count_regions() != self._regions:
            return original(roots, *args, **kwargs)
        graph = _graph_of(roots)
        if hash(graph.kinds) not in self._plain:
            gpu.applied_rules.clear()
            result = original(roots, *args, **kwargs)
            is_custom = any(issubclass(kind, BackwardCFunction) for kind in set(graph.kinds))
            if gpu.applied_rules <= {plain_product} and not is_custom:
                self._plain.add(hash(graph.kinds))
            return result
        gpu.needs_no_rules = True
        try:
            result = original(roots, *args, **kwargs)
        finally:
            gpu.needs_no_rules = False
        with private.no_function_modes():
            for leaf in graph.leaves:
                if leaf.grad is not None:
                    gpu.put(leaf.grad, place_of(leaf))
        return result


def _graph_of(roots: Any) -> _Graph:
    with private.no_function_modes():
        firsts = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    nodes: list[Any] = [node for node in firsts if node is not None]
    seen = set(nodes)
    for node in nodes:  # The list grows as it is walked.
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    leaves = [node.variable for node in nodes if type(node) is private.AccumulateGrad]
    return _Graph(tuple(map(type, nodes)), leaves)
