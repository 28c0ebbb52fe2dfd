"""Carries the recorder into the ranks that a script starts by itself."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ampcheck.hooks.patching import Patches

Recording = Callable[[], AbstractContextManager[Any]]


def record_spawned(patches: Patches, recording: Recording, on_start: Callable[[], None]) -> None:
    """Each process of `torch.multiprocessing.spawn` runs inside `recording`, which is pickled."""

    def start(original: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_start()
        return original(partial(_run_recorded, recording, fn), *args, **kwargs)

    # The module of this name is hidden by its own function `spawn`.
    for owner in sys.modules["torch.multiprocessing.spawn"], torch.multiprocessing:
        patches.wrap(owner, "start_processes", start)


def _run_recorded(recording: Recording, function: Callable[..., Any], *args: Any) -> Any:
    with recording():
        return function(*args)
