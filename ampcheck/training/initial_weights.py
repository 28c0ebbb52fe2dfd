"""Draws a case's random initial weights once, and copies them in every later build.

Each run calls `make_model()` or starts the script anew, since nothing else gives fresh hooks,
globals and counters. Most of that time goes into drawing weights, on one core. What a draw gives
depends only on its arguments and on the generator's state, so it is kept in a file under those.
"""

import ctypes
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from ampcheck.instrument.patching import Patches, unobserved

_FEWEST_KEPT = 2**16
"""Fewer elements are drawn in less time than a file takes to open."""
_DISK_SHARE = 0.25
"""The rest of the free space is left for a snapshot of the weights, and for batches."""


@contextmanager
def drawn_once(folder: Path | None) -> Iterator[None]:
    """Build a model inside. Builds that are given the same `folder` share their draws."""
    with Patches() as patches:
        if folder is not None:
            draws = _Draws(folder)
            patches.wrap(Tensor, "normal_", draws.draw)
            patches.wrap(Tensor, "uniform_", draws.draw)
        yield


class _Draws:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._room = _DISK_SHARE * shutil.disk_usage(folder).free

    def draw(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_worth_keeping(tensor, [*args, *kwargs.values()]):
            return original(tensor, *args, **kwargs)
        with unobserved():
            before = torch.get_rng_state()
            call = repr((original.__name__, tensor.shape, args, kwargs)).encode()
            file = self._folder / f"draw-{sha256(call + bytes(_memory_of(before))).hexdigest()}"
            if file.exists():
                _read(file, tensor, after := torch.empty_like(before))
                torch.set_rng_state(after)
                return tensor
        original(tensor, *args, **kwargs)
        with unobserved():
            after = torch.get_rng_state()
            # A library may switch initialisation off, and then nothing was drawn.
            if tensor.nbytes < self._room and not after.equal(before):
                self._room -= tensor.nbytes
                _write(file, tensor, after)
        return tensor


def _memory_of(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes, for as long as it lives. `torch.load` is much slower."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _write(file: Path, *tensors: Tensor) -> None:
    unfinished = file.with_name(str(uuid4()))
    with unfinished.open("wb") as stream:
        stream.writelines(map(_memory_of, tensors))
    unfinished.replace(file)  # Another rank may look for it at any moment.


def _read(file: Path, *tensors: Tensor) -> None:
    with file.open("rb") as stream:
        for tensor in tensors:
            stream.readinto(_memory_of(tensor))


def _is_worth_keeping(tensor: Tensor, arguments: list[Any]) -> bool:
    """Whether this is a large, plain draw from the CPU's default generator."""
    is_refused = tensor.requires_grad and torch.is_grad_enabled()
    if is_refused or type(tensor) not in (Tensor, nn.Parameter):
        return False
    with unobserved():
        is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
        is_large = tensor.numel() >= _FEWEST_KEPT
        # FSDP shrinks the storage of a weight that it has set aside.
        is_plain = is_plain and tensor.untyped_storage().nbytes() >= tensor.nbytes
    return is_plain and is_large and all(isinstance(x, int | float | None) for x in arguments)
