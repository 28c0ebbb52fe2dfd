"""Temporary patches to torch, which are undone on exit."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from ampcheck.hooks import private

_ABSENT = object()


class Patches(ExitStack):
    """An ExitStack of monkey patches, which are undone in reverse order when it closes.

    with Patches() as patches:
        patches.set(torch.cuda, "is_available", lambda: True)
    """

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute of a class, module or object until the patches are closed."""
        # This uses __dict__ because the torch.backends modules forward attribute writes elsewhere.
        before = vars(owner).get(name, _ABSENT)
        if isinstance(owner, type):
            write, erase = setattr, delattr
        else:
            write, erase = _write_entry, _erase_entry  # type: ignore[assignment]
        write(owner, name, value)
        if before is _ABSENT:
            self.callback(erase, owner, name)
        else:
            self.callback(write, owner, name, before)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Calls `around(original, *args, **kwargs)` in place of a function or method."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def kernels(
        self, key: str, kernels: dict[Any, Callable[..., Any]], with_keyset: bool = False
    ) -> None:
        """Registers Python kernels for aten ops on one dispatch key.

        With `with_keyset`, each kernel receives the call's dispatch key set as its first argument.
        """
        library = self.enter_context(private.scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):
            for op, kernel in kernels.items():
                library.impl(op, kernel, key, with_keyset=with_keyset, allow_override=True)

    def in_new_threads(self, enter: Callable[[], AbstractContextManager[Any]]) -> None:
        """Runs every thread that starts from now on inside the context that `enter` returns.

        torch's modes are thread-local, so each new thread must enter them itself.
        """

        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            run = thread.run

            def run_inside() -> None:
                with enter():
                    run()

            thread.run = run_inside  # type: ignore[method-assign]
            original(thread)

        self.wrap(threading.Thread, "start", start)


def _write_entry(owner: Any, name: str, value: Any) -> None:
    vars(owner)[name] = value


def _erase_entry(owner: Any, name: str) -> None:
    vars(owner).pop(name, None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Disables torch modes, autocast, autograd, vmap and tracing, for ampcheck's own arithmetic."""
    # Pop the modes rather than disable Python dispatch, because a DTensor crashes without it.
    modes = [private.pop_dispatch_mode() for _ in range(private.count_dispatch_modes())]
    if tracer := private.jit_tracer():
        private.set_jit_tracer(None)
    try:
        with private.no_function_modes(), private.no_autocast(), torch.no_grad():
            if private.in_torch_func():
                with private.outside_torch_func():
                    yield
            else:
                yield
    finally:
        if tracer:
            private.set_jit_tracer(tracer)
        for mode in reversed(modes):
            private.push_dispatch_mode(mode)
