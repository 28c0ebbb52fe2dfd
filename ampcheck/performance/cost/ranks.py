"""Estimates one rank's memory in distributed training from the trace of a single-GPU step.

Under DDP a rank holds everything, plus a second copy of the gradients in its buckets. Under FSDP it
holds its shard of the weights, the gradients and the optimizer's state, plus unsharded copies of
the few layers that are in use.
"""

from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from torch import nn

from ampcheck.hardware.modes import Mode
from ampcheck.performance.cost.trace import Role, Trace

_GATHERED_LAYERS = 3
"""FSDP holds the running layer, the prefetched one, and the buffer that receives the prefetch."""
_REDUCED_LAYERS = 2
"""FSDP2 keeps the buffer of one reduce-scatter until it starts the next, so two are alive."""


class Layers(NamedTuple):
    """How FSDP would divide a model, in numbers of parameters."""

    largest: int = 0
    """The size of the largest repeated layer. Each of those is gathered only while it runs."""
    rest: int = 0
    """The size of everything else, such as the embedding, which stays gathered for the whole step.
    """


def layers_of(model: nn.Module) -> Layers:
    """Counts the parameters in and outside the model's repeated layers.

    The repeated layers are the items of its outermost ModuleLists and Sequentials.
    """
    sizes = [sum(w.numel() for w in layer.parameters()) for layer in _repeated(model)]
    total = sum(weight.numel() for weight in model.parameters())
    return Layers(largest=max(sizes, default=0), rest=max(total - sum(sizes), 0))


def _repeated(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        return list(module)
    return [layer for child in module.children() for layer in _repeated(child)]


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """How many GPUs train the model together, and whether FSDP shards it across them."""

    count: int = 1
    sharded: bool = False
    layers: Layers = field(default_factory=Layers)

    def own_sizes(self, trace: Trace, sizes: list[int]) -> list[int]:
        """Converts each block's bytes on a single GPU to the bytes that one rank holds."""
        if not self.sharded or self.count == 1:
            return sizes
        # The mixed-precision policy gathers the weights in 16 bits, so autocast makes no copies.
        shares = dict.fromkeys([Role.WEIGHTS, Role.GRADIENTS, Role.OPTIMIZER], 1 / self.count)
        shares |= {Role.WEIGHT_COPIES: 0, Role.ACTIVATIONS: 1}
        pairs = zip(trace.blocks, sizes, strict=True)
        return [ceil(size * shares[block.role]) for block, size in pairs]

    def buffer_bytes(self, trace: Trace, mode: Mode) -> int:
        """Returns the bytes of communication buffers, which count as held for the whole step."""
        if self.count == 1:
            return 0
        gradients = trace.most_bytes(Role.GRADIENTS)
        if not self.sharded:
            return gradients
        itemsize, (layer, rest) = 2 if mode.is_16_bit else 4, self.layers
        whole_weights = (rest + _GATHERED_LAYERS * layer) * itemsize
        whole_gradients = (rest + layer) * itemsize + _REDUCED_LAYERS * layer * 4
        trained = min(1.0, gradients / max(trace.most_bytes(Role.WEIGHTS), 1))
        return round(whole_weights + trained * whole_gradients)


ALONE = Ranks()
