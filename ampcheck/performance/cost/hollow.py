"""Runs a step without its arithmetic or its memory.

A hollow tensor is an ordinary CPU tensor whose storage lies in one shared mapping that nothing
writes to. Views, autograd, optimizers and the virtual GPU treat it as any other, which
`FakeTensor` does not allow, and an op costs a dictionary look-up. Small results of known inputs
(masks, lengths, step counts, the loss scale) are still computed, so code can branch on them.
"""

import mmap
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    Op,
    OpMode,
    aten,
    is_view,
    mutates,
    returns_only_arguments,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.performance.cost.shapes import Layout, map_layouts, result_layouts

LARGEST_COMPUTED = 8 * 2**20
_INITIALISERS = (aten.normal_.default, aten.uniform_.default)
_LOSSES = (aten.mse_loss.default, aten.smooth_l1_loss.default)
_FEW = 2**16
MOST_READS = 20_000
"""The most placeholder values to return.

A step that reads more is probably in a loop that waits for one of them to change.
"""


class DataDependent(Exception):
    """Raised when the step's control flow or shapes depend on the values of a hollow tensor."""


class HollowTensors(OpMode):
    """A dispatch mode that skips ops on hollow tensors, and returns hollow results of the right
    shape.

    Enter it before the virtual GPU, so that it takes the place of the kernels. If `guess` is given,
    a test of an unknown value returns that answer instead of raising `DataDependent`.
    """

    def __init__(self, in_forward: Callable[[], bool], guess: bool | None = None) -> None:
        super().__init__()
        self._in_forward, self._guess = in_forward, guess
        self._unknown: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._largest_computed = float("inf")
        self._mapping = mmap.mmap(-1, 1)
        self._made = self._reads = 0
        self.skips_initialisation = False
        """Whether to skip random initialization, which takes longer than tracing a large model."""

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Treats these tensors' values as unknown from now on, and makes large results hollow."""
        self._unknown.update(map(storage_of, tensors))
        self._largest_computed = LARGEST_COMPUTED
        self.skips_initialisation = False

    def is_unknown(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._unknown

    def empty(self, layout: Layout) -> Tensor:
        """Returns a new hollow tensor with this layout."""
        size = layout.storage_bytes
        # Each gets its own address, since libraries compare addresses to find tied weights.
        self._made += 1
        offset = self._made % 2**20 * 64
        if len(self._mapping) < offset + size:
            self._mapping = _reserve(2 * size + 2**26)
        with private.no_function_modes(), private.no_dispatch_modes():
            tensor = torch.empty(0 if size else layout.shape, dtype=layout.dtype, device="cpu")
            if size:
                flat = torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=offset)
                tensor.set_(flat.untyped_storage(), 0, layout.shape, layout.strides)
            self._unknown.add(tensor.untyped_storage())
        return tensor

    def read(self, tensor: Tensor) -> float:
        """Returns a placeholder for a hollow tensor's value, as long as it can only be for logging.

        An integer, a bool or a read in the forward pass may steer the model, so it raises
        `DataDependent` unless there is a `guess`.
        """
        self._reads += 1
        decides = not tensor.is_floating_point() or self._in_forward()
        if self._reads > MOST_READS or (decides and self._guess is None):
            raise DataDependent("it reads a tensor's value")
        if tensor.dtype == torch.bool:
            return bool(self._guess)
        return 1.0 if tensor.is_floating_point() else 1

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_view(op) or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return None  # Estimate a step that does not overflow.
        if self.skips_initialisation and op in _INITIALISERS and args[0].numel() > _FEW:
            return self._skip(op, args, kwargs)
        unknown = any(map(self.is_unknown, tensors_in((*args, *kwargs.values()))))
        if unknown or self._is_large(op, args, kwargs):
            return self._skip(op, args, kwargs)
        return op(*args, **kwargs)

    def _is_large(self, op: Op, args: Any, kwargs: Any) -> bool:
        if self._largest_computed == float("inf") or mutates(op):
            return False
        try:
            layouts = result_layouts(op, args, kwargs)
        except Exception:
            return False  # Its result's shape depends on its inputs' values, which are known here.
        sizes: list[int] = []
        map_layouts(lambda layout: sizes.append(layout.storage_bytes), layouts)
        return sum(sizes) > self._largest_computed

    def _skip(self, op: Op, args: Any, kwargs: Any) -> Any:
        if op is aten._local_scalar_dense.default:
            return self.read(args[0])
        if op is aten.index.Tensor:
            args = (args[0], self._positions(args[1]))
        if mutates(op):
            targets = written(op, args, kwargs)
            if kwargs.get("out") is targets[0] and not targets[0].numel():
                targets[0].set_(self.empty(result_layouts(op, args, kwargs)))
            self._unknown.update(map(storage_of, targets))
            if returns_only_arguments(op):
                returned = targets[: len(private.schema_of(op).returns)]
                return returned[0] if len(returned) == 1 else tuple(returned) or None
        if op is aten.nonzero.default and self._guess is not None:
            return self.empty(Layout.contiguous((args[0].numel(), args[0].dim()), torch.int64))
        if op in _LOSSES and _reduces_in_place(op) and not result_layouts(op, args, kwargs).shape:
            return self._first_of(result_layouts(op, args[:2], {"reduction": 0}))
        try:
            return map_layouts(self.empty, result_layouts(op, args, kwargs))
        except NotImplementedError as error:
            raise DataDependent(f"the result of {op} has no shape without values") from error

    def _first_of(self, layout: Layout) -> Tensor:
        """Returns a scalar that keeps alive the storage of a whole tensor with this layout."""
        tensor = self.empty(layout)
        with private.no_function_modes(), private.no_dispatch_modes():
            return tensor.set_(tensor.untyped_storage(), 0, (), ())

    def _positions(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """Converts boolean masks to integer indices, which determine the shape of the result."""
        positions: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                positions.append(index)
            elif self.is_unknown(index):
                positions += self._skip(aten.nonzero.default, (index,), {}).unbind(1)
            else:
                positions += index.nonzero().unbind(1)
        return positions


@cache
def _reduces_in_place(op: Op) -> bool:
    """Whether this loss writes its mean over the per-element losses, which then stay allocated.

    This varies between torch releases. The CPU shares that code with CUDA (Loss.cpp), so running
    the op on the CPU gives the answer.
    """
    with private.no_function_modes(), private.no_dispatch_modes():
        values = torch.zeros(8, device="cpu")
        return op(values, values).untyped_storage().nbytes() == values.nbytes


def _reserve(size: int) -> mmap.mmap:
    """Reserves address space, which takes no memory until it is written to."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
