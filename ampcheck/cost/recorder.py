"""Writes down each op that a step runs, and when each tensor's storage comes and goes."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ampcheck.cost.trace import Block, Call, Operand, Trace
from ampcheck.instrument import private
from ampcheck.instrument.ops import (
    Op,
    OpMode,
    by_name,
    current_node,
    is_pointwise,
    is_view,
    last_node_number,
    mutates,
    op_name,
    outputs_of,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.instrument.private import node_number
from ampcheck.instrument.sites import Site
from ampcheck.virtual.limits import refuse_nested

# The arguments, other than tensors, that the rules in `rules.py` read.
_OPTIONS = {
    **dict.fromkeys(["convolution", "_convolution"], ("stride", "groups", "transposed")),
    "convolution_backward": ("stride", "groups", "transposed", "output_mask"),
    **dict.fromkeys(["copy_", "_to_copy"], ("non_blocking",)),
}
_VIEW = Call("view")


class Recorder(OpMode):
    """Works on real and on hollow tensors. Enter it after the virtual GPU.

    `on_device` tells the device's tensors from the host's; `locate` gives the running module and
    the user's line, which costs a walk up the stack.
    """

    def __init__(
        self,
        on_device: Callable[[Tensor], bool] = lambda tensor: True,
        locate: Callable[[], Site] = Site,
    ) -> None:
        super().__init__()
        self._on_device, self._locate = on_device, locate
        self._calls: dict[Call, int] = {}
        self._ops: list[int] = []
        self._places: list[Site] = []
        self._forward_places: dict[int, Site] = {}
        self._blocks: list[Block] = []
        self._earlier: list[int] = []
        self._events: list[int] = []
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._steady = (0, 0)
        self._paused = False

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Counts tensors that were there before the recording, such as the weights."""
        with private.no_function_modes():
            for tensor in tensors:
                self._track(tensor, op=-1, slot=len(self._earlier))

    def mark_steady(self) -> None:
        self._steady = (len(self._ops), len(self._events))

    def trace(self, steps: int = 1) -> Trace:
        """All that was recorded so far; `steps` says how many followed `mark_steady`."""
        return Trace(
            calls=tuple(self._calls),
            ops=tuple(self._ops),
            places=tuple(self._places),
            blocks=tuple(self._blocks),
            events=(*self._earlier, *self._events),
            steady_op=self._steady[0],
            steady_event=len(self._earlier) + self._steady[1],
            steps=steps,
        )

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def record(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        options: Mapping[str, Any],
        with_line: bool = True,
    ) -> None:
        if self._paused:
            return
        with private.no_function_modes():
            self.adopt(inputs)
            for slot, tensor in enumerate(outputs):
                self._track(tensor, len(self._ops), slot)
            operands = (tuple(map(self._operand, side)) for side in (inputs, outputs))
            call = Call(name, next(operands), next(operands), tuple(options.items()))
        self._append(call, self._place(with_line))

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_nested(tensors_in(args))
        result = op(*args, **kwargs)
        if self._paused or op.namespace == "profiler":
            return result
        name = op_name(op)
        if is_view(op):
            # Autograd detaches what it saves only because a dispatch mode is on.
            if name != "detach":
                self._append(_VIEW, Site())
            return result
        inputs = tensors_in((*args, *kwargs.values()))
        outputs = outputs_of(result) or (written(op, args, kwargs) if mutates(op) else [])
        # Findings are never about pointwise ops or casts, which are most of a step.
        with_line = not is_pointwise(op) and name != "_to_copy"
        self.record(name, inputs, outputs, _options(op, args, kwargs), with_line)
        return result

    def _append(self, call: Call, place: Site) -> None:
        self._ops.append(self._calls.setdefault(call, len(self._calls)))
        self._places.append(place)

    def _place(self, with_line: bool) -> Site:
        node = current_node()
        if node is not None and not torch.is_grad_enabled():
            return self._forward_places.get(node_number(node), Site())
        place = self._locate() if with_line else Site()
        self._forward_places.setdefault(last_node_number(), place)
        return place

    def _operand(self, tensor: Tensor) -> Operand:
        strides = tensor.stride() if tensor.layout == torch.strided else None
        return _operand(tensor.shape, strides, tensor.dtype, not self._on_device(tensor))

    def _track(self, tensor: Tensor, op: int, slot: int) -> None:
        if tensor.layout != torch.strided:
            return
        storage = storage_of(tensor)
        key, size = id(storage), storage.nbytes()
        if key in self._live or not size or not self._on_device(tensor):
            return
        fills = size == tensor.numel() * tensor.itemsize
        shape, itemsize = (tuple(tensor.shape), tensor.itemsize) if fills else ((size,), 1)
        number = len(self._blocks)
        self._blocks.append(Block(shape, itemsize, op, slot))
        (self._earlier if op < 0 else self._events).append(number)
        live, events = self._live, self._events  # Not `self`: that would be a reference cycle.
        live[key] = number, weakref.ref(storage, lambda _: events.append(~live.pop(key)[0]))


@lru_cache(maxsize=20_000)
def _operand(
    size: torch.Size, strides: tuple[int, ...] | None, dtype: torch.dtype, on_host: bool
) -> Operand:
    shape, name = tuple(size), str(dtype).removeprefix("torch.")
    if strides is None:
        return Operand(shape, name, dtype.itemsize, on_host=on_host)
    spread = sorted((strides[dim], dim) for dim in range(len(shape)) if shape[dim] > 1)
    expected, dense = 1, True
    for stride, dim in spread:
        dense, expected = dense and stride == expected, expected * shape[dim]
    moving = [dim for stride, dim in spread if stride]
    inner = moving[0] if moving and moving[0] != max(moving) else -1
    broadcast = tuple(dim for stride, dim in spread if not stride)
    return Operand(shape, name, dtype.itemsize, inner, dense, broadcast, on_host)


def _options(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if is_pointwise(op):
        return {"pointwise": True}
    names = _OPTIONS.get(op_name(op), ())
    values = by_name(op, args, kwargs) if names else {}
    found = {name: values.get(name) for name in names}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in found.items()}
