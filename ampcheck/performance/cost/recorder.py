"""Records each op that a step runs, and when each storage is allocated and freed."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    Op,
    OpMode,
    by_name,
    current_node,
    dtype_name,
    is_composite,
    is_pointwise,
    is_view,
    last_node_number,
    mutates,
    op_name,
    outputs_of,
    pass_on,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.hooks.private import node_number
from ampcheck.hooks.sites import Site
from ampcheck.hooks.tags import Tag
from ampcheck.performance.cost.compiled.graph import Access
from ampcheck.performance.cost.compiled.rewrite import as_compiled
from ampcheck.performance.cost.trace import Block, Call, Operand, Role, Trace
from ampcheck.virtual.compiled import compiled_region
from ampcheck.virtual.limits import refuse_nested

_RESIZED = Tag[bool]("resized")
# The arguments, other than tensors, that the rules read.
_OPTIONS = frozenset(
    """dim stride dilation groups transposed output_mask kernel_size normalized_shape
    training train accumulate non_blocking""".split()  # noqa: SIM905
)
_NOWHERE, _NO_ACCESS = Site(), Access()
_VIEW, _COMPILED_VIEW = Call("view"), Call("compiled")


class Recorder(OpMode):
    """A dispatch mode that records a `Trace`, on real or hollow tensors.

        with Recorder() as recorder:
            model(batch).sum().backward()
        trace = recorder.trace()

    Enter it after the virtual GPU. `on_device` says whether a tensor is on the device or the host.
    `locate` returns the running module and the user's line, which costs a stack walk. `take_apart`
    runs a composite op's decomposition.
    """

    def __init__(
        self,
        on_device: Callable[[Tensor], bool] = lambda tensor: True,
        locate: Callable[[], Site] = Site,
        take_apart: Callable[..., Any] = private.decomposed,
    ) -> None:
        super().__init__()
        self._on_device, self._locate, self._take_apart = on_device, locate, take_apart
        self._calls: dict[Call, int] = {}
        self._ops: list[int] = []
        self._places: list[Site] = []
        self._forward_places: dict[int, Site] = {}
        self._blocks: list[Block] = []
        self._earlier: list[int] = []
        self._events: list[int] = []
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._accesses: list[Access] = []
        self._freed: dict[int, int] = {}
        # If this were a method, each storage's callback would put the recorder in a reference
        # cycle.
        self._free = partial(_note_freed, self._live, self._events, self._freed, self._ops)
        self._steady = (0, 0)
        self._role = Role.ACTIVATIONS
        self._paused = self._recomputes = False
        self._labels: dict[str, Any] = {}
        self._node_labels: dict[int, dict[str, Any]] = {}

    def adopt(self, tensors: Iterable[Tensor], role: Role = Role.WEIGHTS) -> None:
        """Assigns a role to these tensors, and starts to track any that predate the recording."""
        with private.no_function_modes():
            for number in self._numbers(tensors, op=-1):
                if self._blocks[number].role is not role:
                    self._blocks[number] = self._blocks[number]._replace(role=role)

    def resize(self, original: Any, storage: torch.UntypedStorage, size: int) -> Any:
        """Wraps a storage's `resize_`, which FSDP uses to free and refill a layer."""
        result, key = original(storage, size), id(storage)
        if key in self._live:
            self._free(key)
        elif not _RESIZED.get(storage):
            return result  # It is not on the device, or no op has touched it yet.
        _RESIZED.set(storage, True)
        if size:
            self._allocate(storage, Block((size,), 1, len(self._ops), 0, Role.WEIGHT_COPIES))
        self._append(_VIEW, _NOWHERE, _NO_ACCESS)
        return result

    def mark_steady(self) -> None:
        """Marks the end of the warm-up. Only later ops count towards the step's time and peak."""
        self._steady = (len(self._ops), len(self._events))

    def trace(self, steps: int = 1) -> Trace:
        """Returns the trace so far. `steps` is the number of steps since `mark_steady`."""
        trace = Trace(
            calls=tuple(self._calls),
            ops=tuple(self._ops),
            places=tuple(self._places),
            blocks=tuple(self._blocks),
            events=(*self._earlier, *self._events),
            steady_op=self._steady[0],
            steady_event=len(self._earlier) + self._steady[1],
            steps=steps,
            trains=any(access.backward for access in self._accesses),
            recomputes=self._recomputes,
        )
        is_compiled = any(call.option("compiled") for call in trace.calls)
        return as_compiled(trace, self._accesses, self._freed) if is_compiled else trace

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Labels the weights and gradients, and counts later allocations as the optimizer's."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.adopt(weights)
        self.adopt((weight.grad for weight in weights if weight.grad is not None), Role.GRADIENTS)
        self._role = Role.OPTIMIZER

    def after_update(self, *_: Any) -> None:
        self._role = Role.ACTIVATIONS

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextmanager
    def labelled(self, name: str, value: Any) -> Iterator[None]:
        """Adds an option to each op that runs in this context, and later to its backward ops."""
        before, first = self._labels, last_node_number() + 1
        self._labels = {**before, name: value}
        try:
            yield
        finally:
            for number in range(first, last_node_number() + 1):
                self._node_labels.setdefault(number, self._labels)
            self._labels = before

    def record(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        options: Mapping[str, Any],
        with_line: bool = True,
    ) -> None:
        """Appends one op to the trace, unless the recorder is paused."""
        if self._paused:
            return
        with private.no_function_modes():
            access = Access(
                reads=self._numbers(inputs, op=-1),
                writes=self._numbers(outputs, op=len(self._ops)),
                backward=current_node() is not None,
            )
            self._recomputes |= access.backward and torch.is_grad_enabled()
            if name == "_to_copy" and access.reads and self._is_weight(access.reads[0]):
                self.adopt(outputs, Role.WEIGHT_COPIES)
            taken, made = tuple(map(self._operand, inputs)), tuple(map(self._operand, outputs))
            options = {**options, **self._current_labels()}
            if compiled_region() is not None:
                options["compiled"] = True
            call = Call(name, taken, made, tuple(options.items()))
        self._append(call, self._place(with_line), access)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_nested(tensors_in(args))
        if not self._paused and is_composite(op):  # Autograd has usually decomposed these already.
            with self:
                return self._take_apart(op, *args, **kwargs)
        result = pass_on(op, args, kwargs)
        if self._paused or op.namespace == "profiler":
            return result
        name = op_name(op)
        if is_view(op):
            # Autograd detaches what it saves only because a dispatch mode is on.
            if name != "detach":
                view = _VIEW if compiled_region() is None else _COMPILED_VIEW
                self._append(view, _NOWHERE, _NO_ACCESS)
            return result
        inputs = tensors_in((*args, *kwargs.values()))
        outputs = outputs_of(result) or (written(op, args, kwargs) if mutates(op) else [])
        self.record(name, inputs, outputs, _options(op, args, kwargs))
        return result

    def _append(self, call: Call, place: Site, access: Access) -> None:
        self._accesses.append(access)
        self._ops.append(self._calls.setdefault(call, len(self._calls)))
        self._places.append(place)

    def _current_labels(self) -> dict[str, Any]:
        node = current_node() if self._node_labels else None
        if node is None or torch.is_grad_enabled():  # Checkpointing reruns forward ops in backward.
            return self._labels
        return self._node_labels.get(node_number(node), {})

    def _place(self, with_line: bool) -> Site:
        node = current_node()
        if node is not None and not torch.is_grad_enabled():
            return self._forward_places.get(node_number(node), _NOWHERE)
        place = self._locate() if with_line else _NOWHERE
        self._forward_places.setdefault(last_node_number(), place)
        return place

    def _operand(self, tensor: Tensor) -> Operand:
        strides = tensor.stride() if tensor.layout == torch.strided else None
        return _operand(tensor.shape, strides, tensor.dtype, not self._on_device(tensor))

    def _is_weight(self, number: int) -> bool:
        return self._blocks[number].role is Role.WEIGHTS

    def _numbers(self, tensors: Iterable[Tensor], op: int) -> tuple[int, ...]:
        """Returns the block numbers of the tensors on the device.

        New blocks are credited to `op`.
        """
        found = [self._track(tensor, op, slot) for slot, tensor in enumerate(tensors)]
        return tuple([number for number in found if number is not None])

    def _track(self, tensor: Tensor, op: int, slot: int) -> int | None:
        if tensor.layout != torch.strided:
            return None
        storage = storage_of(tensor)
        if live := self._live.get(id(storage)):
            return live[0]
        size = storage.nbytes()
        if not size or not self._on_device(tensor):
            return None
        fills = size == tensor.numel() * tensor.itemsize
        shape, itemsize = (tuple(tensor.shape), tensor.itemsize) if fills else ((size,), 1)
        slot = len(self._earlier) if op < 0 else slot
        return self._allocate(storage, Block(shape, itemsize, op, slot, self._role))

    def _allocate(self, storage: torch.UntypedStorage, block: Block) -> int:
        number, key, free = len(self._blocks), id(storage), self._free
        self._blocks.append(block)
        (self._earlier if block.op < 0 else self._events).append(number)
        self._live[key] = number, weakref.ref(storage, lambda _: free(key))
        return number


def _note_freed(
    live: dict[int, Any], events: list[int], freed: dict[int, int], ops: list[int], key: int
) -> None:
    number = live.pop(key)[0]
    events.append(~number)
    freed[number] = len(ops) - 1


@lru_cache(maxsize=20_000)
def _operand(
    size: torch.Size, strides: tuple[int, ...] | None, dtype: torch.dtype, on_host: bool
) -> Operand:
    shape, name = tuple(size), dtype_name(dtype)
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
    if "c10d" in op.namespace:
        return {"collective": True}
    if is_pointwise(op):
        return {"pointwise": True}
    found = {name: v for name, v in by_name(op, args, kwargs).items() if name in _OPTIONS}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in found.items()}
