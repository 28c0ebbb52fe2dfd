"""Stores shadows: the values that each tensor would hold if nothing were rounded to 16 bits."""

from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor

from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks import private
from ampcheck.hooks.float8 import FLOAT8, saturated_format
from ampcheck.hooks.ops import HALF, Op, aten, overloads, storage_of, widened
from ampcheck.hooks.tags import Tag
from ampcheck.numerics.shadows.blame import MASKED, Blame
from ampcheck.run.observations import is_mask, row_errors

MOVING = overloads(
    "_to_copy copy_ clone cat stack index index_select gather repeat neg flip roll where "
    "masked_fill masked_fill_ _unsafe_view constant_pad_nd"
)
"""Ops that copy or select values without computing new ones."""
_JOINING = overloads("cat stack")
_SMALLEST_NORM = 1e-12
"""The smallest norm that can be trusted in FP32.

Squares underflow for elements below 1e-19, and such elements are negligible beside this norm.
"""


@dataclass
class Shadow:
    """A storage's values in FP32 arithmetic, with the real values' error and its cause."""

    owner: object
    dtype: torch.dtype
    values: Tensor
    """The FP32 values, laid out like the tensor's whole storage."""
    error: float = 0.0
    size: float = 0.0
    """The norm of the FP32 values, by which the relative `error` becomes an absolute one."""
    cause: Blame | None = None
    rounded_by: Blame | None = None
    flushed_by: Blame | None = None
    grown_by: Blame | None = None
    """The last 16-bit op whose own rounding accounted for most of its output's error."""
    weight: tuple[str, int] | None = None
    """If this is a weight's 16-bit copy, the weight's name and its checksum when it was cast."""

    def view(self, tensor: Tensor) -> Tensor:
        """Returns the part of the shadow that corresponds to this view of the storage."""
        return self.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


_SHADOW = Tag[Shadow]("shadow")


def is_tracked(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in (torch.float32, *HALF, *FLOAT8)


def disagreement(actual: Tensor, exact: Tensor, by_example: bool = False) -> float:
    """Returns the relative error of `actual`.

    With `by_example`, it returns the worst example's error, which the norm of the whole batch would
    hide.
    """
    actual = actual.float() if actual.dtype in FLOAT8 else widened(actual)
    error = norm_of(actual - exact)
    if not error < inf:
        lost = exact.isfinite() & ~actual.isfinite()
        if lost.any():
            return MASKED if bool((actual[lost] == -inf).all()) else inf
        finite = exact.isfinite()
        actual, exact = actual.where(finite, 0), exact.where(finite, 0)
        error = norm_of(actual - exact)
    if (size := norm_of(exact)) >= FLOAT16.largest:  # A mask would hide the errors beside it.
        is_kept = ~is_mask(exact, torch.float32)
        actual, exact = actual.where(is_kept, 0), exact.where(is_kept, 0)
        error, size = norm_of(actual - exact), norm_of(exact)
    if by_example and error and exact.dim():
        rows = [each.reshape(len(exact), -1) for each in (actual, exact)]
        return min(float(row_errors(*rows).max()), MASKED / 2)
    return min(error / size, MASKED / 2) if size else float(error > 0)


def norm_of(values: Tensor) -> float:
    """Returns the norm, using the much slower float64 only if squares leave FP32's range."""
    size = float(torch.linalg.vector_norm(values))
    if _SMALLEST_NORM < size < inf:
        return size
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def flushed_values(actual: Tensor, exact: Tensor) -> Tensor:
    """Returns the elements of `exact` that are non-zero, but zero in `actual`."""
    if actual.abs().amin() > 0:  # Most tensors have no zeros, and this test is five times as fast.
        return exact.new_empty(0)
    values = exact.masked_select(actual.logical_not())
    return values[values != 0]


def largest_of(values: Tensor) -> float:
    """Returns the largest finite magnitude."""
    low, high = map(float, torch.aminmax(values))
    if isfinite(low) and isfinite(high):
        return max(-low, high)
    return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


@dataclass
class ShadowedCall:
    """One call of an op, with the shadows of its inputs."""

    op: Op
    args: Any
    kwargs: Any
    inputs: list[Shadow] = field(default_factory=list)

    @property
    def float8_format(self) -> torch.dtype | None:
        """The FP8 format that this call casts or clamps to."""
        if self.op is aten._to_copy.default and self.kwargs.get("dtype") in FLOAT8:
            dtype: torch.dtype = self.kwargs["dtype"]
            return dtype
        return saturated_format(self.op, self.args, self.kwargs)

    @property
    def rounded_by(self) -> Blame | None:
        """The last op that rounded the input which is furthest from FP32."""
        worst = self.furthest([shadow for shadow in self.inputs if shadow.rounded_by])
        return worst.rounded_by if worst else None

    def furthest(self, shadows: list[Shadow]) -> Shadow | None:
        """Returns the input whose error matters most. An op that joins them keeps their sizes."""
        if self.op in _JOINING:
            return max(shadows, key=lambda shadow: shadow.error * shadow.size, default=None)
        return max(shadows, key=lambda shadow: shadow.error, default=None)

    @property
    def flushed_by(self) -> Blame | None:
        """The op that flushed an input to zero.

        An op in the forward pass is preferred, because a low loss scale flushes gradients anyway.
        """
        blames = (shadow.flushed_by for shadow in self.inputs if shadow.flushed_by)
        return min(blames, key=lambda blame: blame.in_backward, default=None)


class Store:
    """Keeps each shadow on its tensor's storage, so that views share it and it dies with them."""

    def of(self, tensor: Tensor) -> Shadow | None:
        with private.no_function_modes():
            shadow = _SHADOW.get(storage_of(tensor))
            return (
                shadow if shadow and (shadow.owner, shadow.dtype) == (self, tensor.dtype) else None
            )

    def attach(self, tensor: Tensor) -> Shadow:
        """Gives the tensor's storage a new shadow, which starts as an FP32 copy of it."""
        storage = storage_of(tensor)
        whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
        shadow = Shadow(self, tensor.dtype, whole.to(torch.float32, copy=True))
        _SHADOW.set(storage, shadow)
        return shadow

    def exact(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's shadow values, or the tensor itself in FP32 if it has no shadow."""
        shadow = self.of(tensor)
        return shadow.view(tensor) if shadow else widened(tensor)

    def forget(self, tensor: Tensor) -> None:
        _SHADOW.set(storage_of(tensor), None)
