"""Typed notes that ampcheck attaches to a tensor's storage, or to a parameter.

A note on a storage is shared by all views of it, and is freed with the memory. It must not lead
back to a tensor on that storage: the garbage collector cannot see such a cycle, and never frees it.

    PINNED = Tag[bool]("pinned")
    PINNED.set(storage_of(tensor), True)
    PINNED.get(storage_of(tensor[0]))  # True
"""

from typing import Generic, TypeVar

T = TypeVar("T")


class Tag(Generic[T]):
    """A typed attribute that can be set on any storage or parameter, and is None until then.

    Each tag is defined in the module that gives it its meaning.
    """

    def __init__(self, name: str) -> None:
        self._attribute = f"_ampcheck_{name}"

    def get(self, owner: object) -> T | None:
        return getattr(owner, self._attribute, None)

    def set(self, owner: object, value: T | None) -> None:
        setattr(owner, self._attribute, value)
