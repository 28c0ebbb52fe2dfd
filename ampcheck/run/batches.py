"""Draws a case's batches once, so that every run sees the same data."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ampcheck.cases.case import Case
from ampcheck.errors import InputError
from ampcheck.hooks import private
from ampcheck.hooks.isolation import derived_seed, save_random_state, seed_everything
from ampcheck.hooks.sites import call_case
from ampcheck.hooks.sketch import checksum

_PLAIN = (dict, list, OrderedDict)
HELD_BYTES = 32 * 2**20
"""Batches beyond this total are kept on disk.

Holding more in memory fragments the heap from one case to the next.
"""


def map_batch(
    change: Callable[[Any], Any],
    batch: Any,
    leaf: type = Tensor,
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """Returns a copy of a nested batch with `change` applied to each tensor.

    It descends into mappings, lists, tuples, dataclasses and packed sequences. `other` is applied
    to every other value, and `leaf` can name a type to change in place of Tensor.

        map_batch(torch.Tensor.half, {"image": image, "name": "cat"})
    """

    def inner(value: Any) -> Any:
        return map_batch(change, value, leaf, other)

    if isinstance(batch, leaf):
        return change(batch)
    if isinstance(batch, PackedSequence):  # Its batch sizes must stay on the CPU.
        return tuple.__new__(PackedSequence, (inner(batch[0]), batch[1], *map(inner, batch[2:])))
    if isinstance(batch, MutableMapping):
        copied = copy.copy(batch)
        if not isinstance(batch, dict):  # Its entries are in an attribute, which the copy shares.
            attributes = getattr(copied, "__dict__", {})
            attributes.update({n: copy.copy(v) for n, v in attributes.items() if type(v) in _PLAIN})
        for key, value in batch.items():
            copied[key] = inner(value)
        return copied
    if isinstance(batch, Mapping):
        return {key: inner(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        return getattr(batch, "_make", type(batch))([inner(value) for value in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, inner(getattr(batch, field.name)))
        return record
    return other(batch)


def copy_of_object(value: Any) -> Any:
    """Deep-copies a non-tensor in a batch, such as an array or a graph, which a step may modify."""
    if isinstance(value, str | int | float | None):
        return value
    try:
        with private.dispatch_modes_set_aside():
            return copy.deepcopy(value)
    except (TypeError, RuntimeError):
        return value  # It cannot be copied, like an open file, so it is not data to modify.


def tensors_of(batch: Any) -> list[Tensor]:
    """Returns all the tensors in a nested batch."""
    found: list[Tensor] = []
    map_batch(lambda tensor: found.append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
    return found


def cycled(case: Case, on_end: Callable[[], None] = lambda: None) -> Iterator[Any]:
    """Yields the batches of `make_data()` forever, and calls `on_end` after each full pass."""
    data = call_case(case.make_data)
    if not isinstance(data, Iterable) or isinstance(data, (Mapping, str)):
        raise InputError(
            f"make_data() returned {type(data).__name__}, which is not an iterable of batches. "
            "For a single batch, return [batch]."
        )
    while True:
        is_empty = True
        for batch in data:
            is_empty = False
            yield batch
        if is_empty:
            raise InputError("make_data() gave no batches. It must give at least one.")
        on_end()
        if isinstance(data, Iterator):
            data = call_case(case.make_data)


def drawn_anew(case: Case, seed: int) -> Iterator[Any]:
    """Yields the batches of one `make_data()` after another, each call with another seed.

    Random data is then new each time. It ends once a call gives what the one before it did.
    """
    earlier = None
    for call in count():
        seed_everything(derived_seed(seed, "data", call))
        ends: list[None] = []
        for index, batch in enumerate(cycled(case, partial(ends.append, None))):
            if ends:
                break
            if index == 0:
                sums = [checksum(tensor) for tensor in tensors_of(batch)]
                if sums == earlier:
                    return
                earlier = sums
            yield batch


@dataclasses.dataclass
class _Kept:
    """A tensor of a batch, in memory or in a file."""

    where: Tensor | Path
    requires_grad: bool

    def copy(self) -> Tensor:
        held = self.where
        tensor = held.clone() if isinstance(held, Tensor) else torch.load(held)
        return tensor.requires_grad_(self.requires_grad)


class Batches:
    """Draws a case's batches once, with their own random state, and hands out copies.

    batches = Batches(seed=0, folder=folder)
    batches.prepare(case)
    batch = batches.get(3)  # The same values in every run.
    """

    def __init__(
        self, seed: int, folder: Path, source: Callable[[Case], Iterator[Any]] | None = None
    ) -> None:
        """`source` replaces the case's own batches with an endless series of others."""
        self._other_source = source
        self._seed, self._folder = derived_seed(seed, "data"), folder
        self._drawn: list[Any] = []
        self._source: Iterator[Any] | None = None
        self._resume_random: Callable[[], None] = lambda: seed_everything(self._seed)
        self._bytes = 0
        self._sets_globals = False
        self._count: int | None = None

    def prepare(self, case: Case) -> None:
        """Draws the first batch. Call it whenever the case has been loaded again.

        If `make_data` sets global variables, it is called again so that the new module has them.
        """
        if self._drawn and self._sets_globals:
            seed_everything(self._seed)
            next(cycled(case))
        elif not self._drawn:
            names = getattr(case.make_data, "__globals__", {})
            before = _fingerprint(names)
            source = self._other_source or partial(cycled, on_end=self._note_end)
            self._source = source(case)
            self._draw()
            self._sets_globals = before != _fingerprint(names)

    def get(self, index: int) -> Any:
        """Returns a new copy of this batch on the CPU, which the step may modify."""
        while len(self._drawn) <= index:
            self._draw()
        return map_batch(_Kept.copy, self._drawn[index], _Kept, copy_of_object)

    def repeats(self, index: int) -> bool:
        """Whether this index is past the end of the data, so that its batch is a repeat."""
        while len(self._drawn) <= index:
            self._draw()
        return self._count is not None and index >= self._count

    def close(self) -> None:
        """Frees the batches and their source now.

        Both are in reference cycles, and the garbage collector may not run for many cases.
        """
        self._drawn.clear()
        self._source = None

    def _note_end(self) -> None:
        self._count = self._count or len(self._drawn)

    def _draw(self) -> None:
        assert self._source is not None
        restore = save_random_state()
        self._resume_random()
        try:
            batch = call_case(next, self._source)
            self._resume_random = save_random_state()
        except BaseException:
            self._restart()
            raise
        finally:
            restore()
        self._drawn.append(map_batch(self._keep, batch, other=copy_of_object))

    def _restart(self) -> None:
        """Forgets all batches.

        A generator that raised is exhausted, so the next run starts over.
        """
        self._drawn.clear()
        self._resume_random = lambda: seed_everything(self._seed)

    def _keep(self, tensor: Tensor) -> _Kept:
        kept = tensor.detach().to("cpu", copy=True)
        self._bytes += kept.numel() * kept.element_size()
        if self._bytes <= HELD_BYTES:
            return _Kept(kept, tensor.requires_grad)
        path = self._folder / f"batch-{uuid4()}.pt"
        torch.save(kept, path)
        return _Kept(path, tensor.requires_grad)


def _fingerprint(names: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    return {
        name: (id(value), len(value) if isinstance(value, (list, dict, set)) else 0)
        for name, value in names.items()
        if not name.startswith("__")
    }


def batch_size_of(batch: Any, loader_size: int | None = None) -> int | None:
    """Returns the number of examples in a batch, or None if that is unclear.

    `loader_size` is the DataLoader's own batch size, which also resolves time-major data.
    """
    shapes = [tensor.shape for tensor in tensors_of(batch) if tensor.dim()]
    if not shapes:
        return None
    if examples := listed_examples(batch):
        return len(examples)
    if loader_size and all(s[0] == loader_size or s.count(loader_size) == 1 for s in shapes):
        return loader_size
    leading = {shape[0] for shape in shapes}
    return leading.pop() or None if len(leading) == 1 else None


def listed_examples(batch: Any) -> list[tuple[Any, ...]]:
    """Returns the examples of a batch that is made of lists, or [] for a batch of any other kind.

    A detector's is `([image, ...], [{"boxes": ...}, ...])`, since its examples cannot be stacked.
    """
    if type(batch) is tuple and list(map(type, batch)) == [tuple, dict]:
        batch = *batch[0], *batch[1].values()  # These are the arguments of a call.
    columns = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(columns, list | tuple) or not all(type(c) in (list, tuple) for c in columns):
        return []
    has_records = any(isinstance(item, Mapping) for column in columns for item in column)
    is_ragged = len({len(tensor) for tensor in tensors_of(batch) if tensor.dim()}) > 1
    is_listed = len(set(map(len, columns))) == 1 and (has_records or is_ragged)
    return list(zip(*columns, strict=True)) if is_listed else []


def with_examples(batch: Any, examples: list[tuple[Any, ...]], size: int) -> Any:
    """Returns a batch of lists like this one, with `size` copies of these examples in turn."""
    chosen = [map_batch(Tensor.clone, examples[n % len(examples)]) for n in range(size)]
    columns = [list(column) for column in zip(*chosen, strict=True)]
    return dict(zip(batch, columns, strict=True)) if isinstance(batch, Mapping) else tuple(columns)


def unclear_batch_message(batch: Any) -> str:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_of(batch)[:6])
    return (
        f"batch_size is set, but the batch dimension is unclear: the batch holds "
        f"{f'tensors of shapes {shapes}' if shapes else 'no tensors'}. Put the batch first in "
        "every tensor, or drop batch_size and let make_data() give batches of the size to estimate."
    )


def resized(batch: Any, size: int, new_size: int) -> Any:
    """Repeats or cuts the batch's examples to `new_size`, keeping the memory format."""

    def resize(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        rows = torch.arange(new_size, device=tensor.device) % size
        result = tensor.detach().index_select(tensor.shape.index(size), rows)
        return result.contiguous(memory_format=memory_format_of(tensor)).requires_grad_(
            tensor.requires_grad
        )

    if new_size == size:
        return batch
    examples = listed_examples(batch)
    return with_examples(batch, examples, new_size) if examples else map_batch(resize, batch)


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if last and tensor.is_contiguous(memory_format=last) and not tensor.is_contiguous():
        return last
    return torch.contiguous_format
