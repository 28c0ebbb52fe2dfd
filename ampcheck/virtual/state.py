"""The state that the parts of one virtual GPU share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, parts_of, plain_tensors, storage_of, wraps_tensors
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.memory import Memory
from ampcheck.virtual.placement import ALLOCATION, CPU, Allocation, Context, place_of


def fact_of(profile: Profile, name: str) -> Any:
    """Returns a field of the profile, or `has_tf32`, which follows from its compute capability."""
    return profile.capability >= (8, 0) if name == "has_tf32" else getattr(profile, name)


def behave_alike(one: Profile, other: Profile, consulted: Iterable[str]) -> bool:
    """Whether code that consulted only these facts cannot tell the two GPUs apart."""
    return all(fact_of(one, name) == fact_of(other, name) for name in consulted)


class VirtualGpu:
    """One or more simulated cards of a profile: their memory, and what code has asked about them.

    Their tensors are ordinary CPU tensors whose storage is marked with a place. `Functions` shows
    that place to Python as a `cuda` device, and `Kernels` passes it on from inputs to results.
    """

    def __init__(self, profile: Profile, count: int) -> None:
        self.profile = profile
        self.is_open = True
        self.patches = Patches()
        """What is undone when it is closed."""
        self.rounds = True
        """Whether CUDA's rounding is simulated. It is not while a step is traced without values."""
        self.may_meet_real_tensors = False
        """Whether the process had tensors on a real GPU when this one was opened."""
        self.copies_of_real = WeakIdKeyDictionary()
        """For each real tensor that the code has used, the copy that takes its place here."""
        self.copies_of_generators: dict[Any, Any] = {}
        self.context = Context()
        self.memories: list[Memory] = []
        self.is_in_a_check = False
        """Whether ampcheck's own checks are using it. It then never runs out of memory, because an
        FP32 reference need not fit on the card. The `memory` check judges what must."""
        self.resize(count)
        self.consulted: set[str] = set()
        self.fused: dict[Op, Callable[..., Any]] = {}
        """What runs in place of the ops for which CUDA has a single kernel."""
        self.notice: Callable[[str], None] = lambda event: None
        """Called, from the user's line, when a kernel does something that would surprise them."""

    def resize(self, count: int) -> None:
        self.count = count
        self.memories += [Memory() for _ in range(count - len(self.memories))]

    def consult(self, name: str) -> Any:
        """Returns a fact about the GPU, and notes that the code depended on it.

        Two profiles can share a run only if they agree on all the facts that it consulted.
        """
        self.consulted.add(name)
        return fact_of(self.profile, name)

    def put(self, tensor: Tensor, place: int) -> None:
        """Marks the tensor's memory as being at `place`, without copying it."""
        for plain in plain_tensors(tensor):
            self.put_storage(storage_of(plain), place)

    def put_storage(self, storage: Any, place: int) -> None:
        before = ALLOCATION.get(storage)
        if place == (CPU if before is None else before.place):
            return
        if place == CPU:
            ALLOCATION.set(storage, None)
            return
        size = 0 if isinstance(storage, Tensor) else storage.nbytes()
        self.require_room(size, place)
        ALLOCATION.set(storage, Allocation(place, self.memories[place], size))

    def require_room(self, size: int, place: int) -> None:
        """Raises `torch.OutOfMemoryError` if `size` more bytes do not fit on that GPU."""
        memory, capacity = self.memories[place], self.profile.memory_bytes
        if not self.is_in_a_check and memory.bytes.current + size > capacity * memory.fraction:
            memory.refuse(size, place, capacity)

    def place_named(self, device: Any) -> int | None:
        """The place that a `device` argument means, or None for a device such as meta."""
        if isinstance(device, int):
            index: int | None = device
        else:
            parsed = torch.device(device)
            if parsed.type != "cuda":
                return CPU if parsed.type == "cpu" else None
            index = parsed.index
        if index is None:
            return self.context.current
        if not 0 <= index < self.count:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal. The code asks for cuda:{index}, and the "
                f"number of virtual GPUs is {self.count}. Raise the `gpus` setting for more."
            )
        return index

    @contextmanager
    def making_at(self, place: int) -> Iterator[None]:
        """Puts every tensor that is made inside the block at `place`, wherever its inputs are."""
        context = self.context
        before = context.call, context.forced
        context.call, context.forced = place, True
        try:
            yield
        finally:
            context.call, context.forced = before

    def moved(self, tensor: Tensor, place: int, **conversion: Any) -> Tensor:
        """Implements `tensor.to(place, ...)`. The gradient flows back to the original's place."""
        origin = place_of(tensor)  # `Tensor.to`, since a subclass's own `to` has had its turn.
        if origin == place and not tensor.is_meta:
            return Tensor.to(tensor, **conversion)
        with self.making_at(place):
            copy: Tensor = Tensor.to(tensor, **{**conversion, "device": "cpu", "copy": True})
        if wraps_tensors(type(copy)):
            self._move_parts(copy, place)
        if copy.grad_fn is not None:
            copy.grad_fn.register_hook(lambda gradients, _: self._returned(gradients, origin))
        return copy

    def _move_parts(self, wrapper: Tensor, place: int) -> None:
        """Moves the tensors inside a subclass. Its own `to` sees only a move from the CPU to the
        CPU, and may have skipped them.
        """
        for name, part in parts_of(wrapper).items():
            if part.numel() and place_of(part) != place:
                setattr(wrapper, name, moved := self.moved(part.detach(), place))
                if part in private.ragged_sizes:  # A nested tensor's shape is tied to its offsets.
                    private.ragged_sizes[moved] = private.ragged_sizes[part]

    def _returned(self, gradients: Any, place: int) -> Any:
        if not self.is_open or gradients[0] is None:
            return None
        with private.no_function_modes():
            return (self.moved(gradients[0], place),)
