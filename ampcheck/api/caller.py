"""Isolates the checks from the state of the code that calls `ampcheck.check`.

The caller's grad mode and autocast region must not change a verdict, and the checks must not change
the caller's data loaders and random generators.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.data import DataLoader

from ampcheck.hardware.modes import Mode
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_users
from ampcheck.run.precision import precision

Restore = Callable[[], None]
_AUTOCAST_DEFAULTS = {"cuda": torch.float16, "cpu": torch.bfloat16}
_OPAQUE = (ModuleType, type, CodeType, FrameType, torch.Tensor, str, bytes, int, float)
_MOST_ITEMS, _MOST_OBJECTS = 1000, 100_000
"""Limits on the search for random generators. A longer container is taken to hold a dataset."""


class CallersMode:
    """The precision mode that the `ampcheck` marker imposes on a test.

    A check that the test starts has modes of its own, so this one is lifted while it runs.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._current: tuple[Mode, str] | None = None

    @contextmanager
    def imposed(self, mode: Mode, device_type: str) -> Iterator[None]:
        self._change_to((mode, device_type))
        try:
            yield
        finally:
            self._change_to(None)

    def lift(self, until_closed: ExitStack) -> None:
        until_closed.callback(self._change_to, self._current)
        self._change_to(None)

    def _change_to(self, wanted: tuple[Mode, str] | None) -> None:
        self._stack.close()
        self._current = wanted
        if wanted:
            self._stack.enter_context(precision(*wanted))


CALLERS_MODE = CallersMode()


@contextmanager
def as_at_top_level() -> Iterator[None]:
    """Enables gradients and disables autocast, as they are at the start of a training script."""
    with ExitStack() as stack:
        CALLERS_MODE.lift(stack)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # An inner `torch.autocast("cuda")` takes its dtype from the region around it.
        for device, dtype in _AUTOCAST_DEFAULTS.items():
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, False)
            torch.set_autocast_dtype(device, dtype)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(True)
        # Autocast clears its weight cache only when the outermost region exits. If that were the
        # caller's region, every step would use the first step's weights.
        while torch.autocast_decrement_nesting() >= 0:
            stack.callback(torch.autocast_increment_nesting)
        torch.autocast_increment_nesting()
        yield


@contextmanager
def loaders_with_own_workers() -> Iterator[None]:
    """Gives each pass over a `DataLoader` new workers, and shuts them all down on exit.

    Otherwise a loader with `persistent_workers` would keep the workers that ampcheck started, or
    would restart the epoch that its own workers are in.
    """
    iterators: WeakSet[Any] = WeakSet()

    def iterate(original: Any, loader: DataLoader[Any]) -> Any:
        iterators.add(iterator := private.new_iterator(loader))
        return iterator

    with Patches() as patches:
        patches.wrap(DataLoader, "__iter__", iterate)
        try:
            yield
        finally:
            for iterator in list(iterators):
                private.end_workers(iterator)


def save_generators(*roots: Any) -> Restore:
    """Saves every random generator that these objects refer to, and returns a restore function."""
    return _all_of(map(_saved_generator, reachable(roots)))


def save_attributes(data: Any) -> Restore:
    """Saves what iterating changes in a loader, its sampler and its dataset.

    Examples are the epoch number and the order of a list of indices. Returns a function that
    restores them.
    """

    def saved(owner: Any) -> Restore | None:
        is_data = isinstance(owner, Iterable) or hasattr(type(owner), "__getitem__")
        if not is_data or isinstance(owner, Iterator | nn.Module) or not hasattr(owner, "__dict__"):
            return None
        lists = [(each, list(each)) for each in vars(owner).values() if type(each) is list]
        return partial(_put_back, vars(owner), dict(vars(owner)), lists)

    return _all_of(map(saved, reachable([data])))


def _put_back(attributes: dict[str, Any], before: dict[str, Any], lists: list[Any]) -> None:
    """Restores only numbers and lists of numbers, so that open files and caches stay valid."""
    attributes.update({name: value for name, value in before.items() if _is_number(value)})
    for values, original in lists:
        if len(values) == len(original) and all(map(_is_number, original)):
            values[:] = original


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _all_of(restores: Iterable[Restore | None]) -> Restore:
    found = list(filter(None, restores))

    def restore_all() -> None:
        for restore in found:
            restore()

    return restore_all


def _saved_generator(value: Any) -> Restore | None:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, private.Generator):
        return partial(value.set_state, value.get_state())
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if numpy and issubclass(kind, numpy.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if numpy and issubclass(kind, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def reachable(
    roots: Iterable[Any], is_leaf: Callable[[Any], bool] = lambda value: False
) -> Iterator[Any]:
    """Yields the objects that the roots refer to, breadth first, without looking inside a leaf."""
    pending = deque(roots)
    seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being reused.
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if id(value) not in seen and (is_leaf(value) or not issubclass(type(value), _OPAQUE)):
            seen[id(value)] = value
            yield value
            if not is_leaf(value):
                pending += _held_by(value)


def _names_in(code: CodeType) -> list[str]:
    """Returns the names that the code uses, including those in its lambdas and comprehensions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _held_by(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        code = value.__code__
        if not is_users(code.co_filename):
            return list(value.__closure__ or ())
        used = [value.__globals__.get(name) for name in _names_in(code)]
        return [*used, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if type(value) in (list, tuple, dict, set) and len(value) > _MOST_ITEMS:
        return []
    # A dataset's methods may use a generator that is a global in the user's file.
    methods = [each for each in vars(type(value)).values() if type(each) is FunctionType]
    return [*gc.get_referents(value), *methods]
