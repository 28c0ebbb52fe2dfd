"""For a model that is too large to save, keeps the inputs of the block that first gave a NaN.

That block's weights and inputs are all that a replay needs. Nothing waits for the device: each
block's inputs are copied into a buffer there, unless an earlier block's output was not finite.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.recorder.models import named_modules
from ampcheck.recorder.shards import Part, inside, whole_bytes
from ampcheck.recorder.tape import Call, Context, Pass, Tape
from ampcheck.recorder.values import Copier, Slot, tensors_by_path

_MOST_CALLS = 20_000
"""In one step. A loop over time steps may make far more, and each needs a little memory."""


def blocks_of(model: nn.Module, parts: dict[str, Part], most_bytes: int) -> dict[int, str]:
    """Returns the largest modules that can be saved, as their names by their ids."""
    return {id(module): name for name, module in _blocks(model, parts, most_bytes)}


def _blocks(
    model: nn.Module, parts: dict[str, Part], most_bytes: int
) -> Iterator[tuple[str, nn.Module]]:
    block: str | None = None
    for name, module in named_modules(model):
        if block is not None and f"{name}.".startswith(f"{block}."):
            continue
        has_forward = type(module).forward is not nn.Module.forward
        if name and has_forward and whole_bytes(inside(parts, name)) <= most_bytes:
            yield (block := name), module


class _Input(NamedTuple):
    buffer: tuple[Any, ...]
    shape: torch.Size


class BlockCall(NamedTuple):
    """One call of a block, without its tensors."""

    key: str
    name: str
    call: Call
    inputs: dict[int, _Input]
    is_finite: Tensor
    """Whether this block's output, and that of each block before it, was finite."""


class BlockWatch:
    """Watches the blocks of the models during one step."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._latest: dict[tuple[Any, ...], tuple[weakref.ref[Tensor], int]] = {}
        """What each buffer was last given. A mask that all blocks share is copied only once."""
        self._calls: list[BlockCall] = []
        self._is_full = False

    def begin(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Call, dict[int, _Input]]:
        inputs: dict[int, _Input] = {}

        def keep(tensor: Tensor) -> Slot:
            inputs[len(inputs)] = self._keep(tensor, len(inputs))
            return Slot(len(inputs) - 1)

        context = Context.now()
        with unobserved():
            described = _WithoutObjects(keep, enters_objects=False).copy((args, kwargs))
        call = Call(
            callee=weakref.ref(module),
            inputs=described,
            reads=list(inputs),
            site=Site(),
            context=context,
            random=None,
        )
        return call, inputs

    def _keep(self, tensor: Tensor, position: int) -> _Input:
        key = position, tensor.dtype, tensor.device
        latest, version = self._latest.get(key, (None, 0))
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        self._is_full |= not is_plain or tensor.nbytes > self._most_bytes
        now = 0 if tensor.is_inference() else private.version_of(tensor)
        if self._is_full or (latest is not None and latest() is tensor and version == now):
            return _Input(key, tensor.shape)
        self._latest[key] = weakref.ref(tensor), now
        buffer = self._buffers.get(key, tensor.new_empty(0))
        if len(buffer) < tensor.numel():
            buffer = self._buffers[key] = torch.cat(
                [buffer, tensor.new_empty(tensor.numel() - len(buffer))]
            )
        kept = buffer[: tensor.numel()].view(tensor.shape)
        if not self._calls or (tensor.is_cpu and not self._calls[-1].is_finite.is_cpu):
            kept.copy_(tensor)  # Asking the device would wait for it.
        else:
            torch.where(self._calls[-1].is_finite.to(tensor.device), tensor, kept, out=kept)
        return _Input(key, tensor.shape)

    def end(self, key: str, name: str, begun: tuple[Call, dict[int, _Input]], result: Any) -> None:
        outputs = tensors_by_path(result, enters_objects=False).values()
        output = next((each for each in outputs if each.is_floating_point() and each.numel()), None)
        self._is_full |= len(self._calls) >= _MOST_CALLS or type(output) not in (Tensor, type(None))
        if self._is_full or output is None:
            return
        with unobserved():
            is_finite = output.amax() < math.inf  # A -inf may be a mask.
            if self._calls:
                is_finite &= self._calls[-1].is_finite.to(output.device)
        self._calls.append(BlockCall(key, name, *begun, is_finite))

    def first_faulty(self, site: Site) -> tuple[BlockCall, Pass] | None:
        """Returns the first block whose output was not finite, and a pass of its call alone."""
        with unobserved():
            faulty = next((each for each in self._calls if not each.is_finite), None)
            if faulty is None:
                return None
            tape = Tape()
            for number, (buffer, shape) in faulty.inputs.items():
                values = self._buffers.get(buffer, torch.empty(0))
                tape.given[number] = values[: shape.numel()].view(shape)
        tape.calls.append(replace(faulty.call, site=site))
        return faulty, Pass(tape=tape, slot=None, loss=torch.tensor(math.nan), site=site)


class _WithoutObjects(Copier):
    def other(self, value: Any) -> Any:
        """An object such as a cache would hold the step's activations."""
        return None
