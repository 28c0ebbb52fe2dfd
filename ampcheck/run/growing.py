"""Builds one batch of the production size from several small ones."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from ampcheck.cases.case import Case
from ampcheck.errors import InputError
from ampcheck.hooks import private
from ampcheck.hooks.patching import unobserved
from ampcheck.run.batches import (
    batch_size_of,
    drawn_anew,
    listed_examples,
    map_batch,
    memory_format_of,
    tensors_of,
    with_examples,
)

Shape = tuple[int, ...]
_FEW_VALUES = 16
"""A tensor with no more distinct values than this is a mask or a label, and cannot be blended."""


def first_shape(batch: Any) -> Shape:
    """Returns the shape of the batch's first tensor that has one, or () if there is none.

    In a batch of lists, the number of examples comes before it.
    """
    shape = next((tuple(tensor.shape) for tensor in tensors_of(batch) if tensor.dim()), ())
    examples = listed_examples(batch)
    return (len(examples), *shape) if examples and shape else shape


def grown(batch: Any, others: Iterator[Any], shape: Shape, loader_size: int | None = None) -> Any:
    """Returns a batch like `batch`, whose first tensor's shape begins with `shape`.

    Examples are joined end to end along the axes that grow. They come from `batch`, and then from
    as many of `others` as are needed. Each other tensor follows on its axes of the same length.

        grown({"ids": ones(4, 48), "mask": ones(4, 48)}, iter(loader), (16, 4096))
    """
    if examples := listed_examples(batch):
        if shape[1:] != first_shape(batch)[1 : len(shape)]:
            raise InputError("A batch of lists can only get more examples. Give its `batch_size`.")
        for other in islice(others, ceil(shape[0] / len(examples)) - 1):
            examples += listed_examples(other)
        return with_examples(batch, examples, shape[0])
    growth = _Growth(batch, shape, loader_size)
    pieces = growth.size * prod(growth.tiles)
    batches = [batch, *islice(others, ceil(pieces / growth.old_size) - 1)]
    parts = [growth.examples_of(each) for each in batches]
    pools = [torch.cat(column) for column in zip(*filter(None, parts), strict=True)]
    made = iter(growth.joined(_with_repeats(pools, pieces)))
    return map_batch(lambda tensor: next(made) if tensor.dim() else tensor, batch)


def grown_batches(case: Case, shape: Shape, seed: int) -> Iterator[Any]:
    """Yields batches of this shape from the case's data, without end."""
    while True:
        batches = drawn_anew(case, seed)
        for batch in batches:
            yield grown(batch, batches, shape)


class _Growth:
    """Says for each axis of each tensor which axis of the first tensor it follows."""

    def __init__(self, batch: Any, shape: Shape, loader_size: int | None) -> None:
        self._tensors = [tensor for tensor in tensors_of(batch) if tensor.dim()]
        old, size = first_shape(batch), batch_size_of(batch, loader_size)
        if size is None or len(shape) > len(old):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in self._tensors[:6])
            raise InputError(
                f"A batch with tensors of shapes {shapes or 'none'} cannot be brought to {shape}. "
                "Put the batch first in every tensor, and give the shape of the first one."
            )
        self._batch_axis = old.index(size)
        self._old, self._new = old, (*shape, *old[len(shape) :])
        if len(shape) == 1:  # It is the number of examples, on whichever axis they are.
            self._new = (*old[: self._batch_axis], shape[0], *old[self._batch_axis + 1 :])
        self.old_size, self.size = size, self._new[self._batch_axis]
        self._grown = [
            axis
            for axis in range(len(old))
            if axis != self._batch_axis and self._new[axis] != old[axis]
        ]
        self.tiles = [ceil(self._new[axis] / old[axis]) for axis in self._grown]

    def _followed(self, tensor: Tensor) -> list[int | None]:
        """Returns what each axis follows, once the examples have been moved to the front."""
        lengths = list(tensor.shape)
        del lengths[lengths.index(self.old_size)]
        axes = [axis for axis in range(len(self._old)) if axis != self._batch_axis]
        # A mask lines up with an image's last axes, and labels with a sequence's first ones.
        alignments = dict(enumerate(axes)), dict(enumerate(axes, len(lengths) - len(axes)))
        matches = [
            {
                at: each[at]
                for at, n in enumerate(lengths)
                if at in each and n == self._old[each[at]]
            }
            for each in alignments
        ]
        aligned = max(matches, key=len)
        followed = []
        for position, length in enumerate(lengths):
            alike = (axis for axis in self._grown if self._old[axis] == length)
            followed.append(aligned.get(position, next(alike, None)))
        return followed

    def examples_of(self, batch: Any) -> list[Tensor]:
        """Returns the batch's tensors with the examples first, in the first batch's lengths.

        The list is empty for a batch of another kind.
        """
        tensors = [tensor.detach() for tensor in tensors_of(batch) if tensor.dim()]
        if [t.dim() for t in tensors] != [t.dim() for t in self._tensors]:
            return []
        fitted = []
        for tensor, first in zip(tensors, self._tensors, strict=True):
            examples = first.shape.index(self.old_size)
            for axis, length in enumerate(first.shape):
                if axis != examples and tensor.shape[axis] != length:
                    tensor = _cycled(tensor, axis, length)
            fitted.append(tensor.movedim(examples, 0))
        return fitted if len({len(tensor) for tensor in fitted}) == 1 else []

    def joined(self, pools: Sequence[Tensor]) -> Iterator[Tensor]:
        for pool, first in zip(pools, self._tensors, strict=True):
            tensor = self._joined(pool, self._followed(first))
            tensor = tensor.movedim(0, first.shape.index(self.old_size))
            tensor = tensor.contiguous(memory_format=memory_format_of(first))
            yield tensor.requires_grad_(first.requires_grad)

    def _joined(self, pool: Tensor, followed: list[int | None]) -> Tensor:
        for axis, count in zip(self._grown, self.tiles, strict=True):
            own = [position + 1 for position, each in enumerate(followed) if each == axis]
            groups, length = pool.unflatten(0, (-1, count)), self._new[axis]
            pool = groups[:, 0]
            if len(own) > 1:  # It relates positions to each other, as a causal mask does.
                for position in own:
                    places = torch.arange(length, device=pool.device) * self._old[axis] // length
                    pool = pool.index_select(position, places)
            elif own and _counts_up(pool, own[0]):
                pool = _counted_on(pool, own[0], length)
            elif own:
                pool = groups.movedim(1, own[0]).flatten(own[0], own[0] + 1)
                pool = pool.narrow(own[0], 0, length)
        return pool


def _cycled(tensor: Tensor, axis: int, length: int) -> Tensor:
    places = torch.arange(length, device=tensor.device) % max(tensor.shape[axis], 1)
    return tensor.index_select(axis, places)


def _counts_up(tensor: Tensor, axis: int) -> bool:
    """Whether the tensor holds positions, which go up by one along the axis."""
    is_long_enough = tensor.shape[axis] > 2 and tensor.dtype != torch.bool
    return is_long_enough and bool((tensor.diff(dim=axis) == 1).all())


def _counted_on(tensor: Tensor, axis: int, length: int) -> Tensor:
    start = tensor.movedim(axis, -1)[..., :1]
    return (start + torch.arange(length, device=tensor.device).to(tensor.dtype)).movedim(-1, axis)


def _with_repeats(pools: list[Tensor], count: int) -> list[Tensor]:
    """Returns `count` examples. All distinct ones come first, and each repeat is a blend of two.

    Exact copies would give ties, and distances of zero, that the real data does not have.
    """
    generator = private.Generator().manual_seed(0)
    first_seen: dict[tuple[float, ...], int] = {}
    for index, key in enumerate(zip(*(_fingerprints(pool) for pool in pools), strict=True)):
        first_seen.setdefault(key, index)
    distinct = torch.tensor(list(first_seen.values())[:count])
    missing = count - len(distinct)
    one, other = distinct[torch.randint(len(distinct), (2, missing), generator=generator)]
    shares = torch.rand(missing, generator=generator) / 2
    result = []
    for pool in pools:
        repeats = pool[one]
        if missing and pool.is_floating_point() and len(pool.unique()) > _FEW_VALUES:
            weights = shares.to(pool).view(-1, *[1] * (pool.dim() - 1))
            blends = repeats.lerp(pool[other], weights)
            repeats = blends.where(blends.isfinite(), repeats)
        result.append(torch.cat([pool[distinct], repeats]))
    return result


def _fingerprints(pool: Tensor) -> list[float]:
    """Returns a number for each example, which is the same only for equal examples."""
    with unobserved():
        rows = pool.reshape(len(pool), -1).real
        weights = torch.arange(1, rows.shape[1] + 1, device=pool.device, dtype=torch.float64).sin()
        return [float((row.double().nan_to_num(0, 1, -1) * weights).sum()) for row in rows]
