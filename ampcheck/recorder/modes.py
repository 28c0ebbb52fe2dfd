"""A torch function mode that can be switched on and off at any point of the user's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from ampcheck.hooks import private
from ampcheck.virtual.functions import Functions


class SwitchedMode(TorchFunctionMode):
    """It lies beneath the user's own modes, since a `with` block ends by removing the top one."""

    def switch_on(self) -> None:
        with _stack_of_modes() as modes:
            if self not in modes:
                lower = [n for n, mode in enumerate(modes, 1) if _stays_beneath(mode)]
                modes.insert(max(lower, default=0), self)

    def switch_off(self) -> None:
        if private.count_function_modes():
            with _stack_of_modes() as modes:
                if self in modes:
                    modes.remove(self)


def _stays_beneath(mode: Any) -> bool:
    """torch insists that the mode of `set_default_device` is the lowest, and the virtual GPU's mode
    stands for the device."""
    return private.is_default_device_mode(mode) or isinstance(mode, Functions)


@contextmanager
def _stack_of_modes() -> Iterator[list[Any]]:
    """This thread's function modes from the bottom up, as a list to edit."""
    modes = [private.pop_function_mode() for _ in range(private.count_function_modes())][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            private.push_function_mode(mode)
