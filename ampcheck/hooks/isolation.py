"""Seeds the random generators, and restores the global state that a user's code may change."""

import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.switches import restoring_switches

if find_spec("numpy"):
    import numpy  # noqa: F401  (A model may import it late, and must find it seeded.)


def seed_everything(seed: int) -> None:
    """Seeds the generators of Python, torch and NumPy, and those of CUDA if it is initialized."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if module := sys.modules.get("numpy"):
        module.random.seed(seed % 2**32)


def derived_seed(seed: int, purpose: str, number: int = 0) -> int:
    """Returns a reproducible 32-bit seed that differs for each purpose and number."""
    return random.Random(f"{seed} {purpose} {number}").getrandbits(32)


def save_random_state() -> Callable[[], None]:
    """Saves the state of every random generator, and returns a function that restores it.

    Each state is restored to the generator object that it came from. `torch.cuda.set_rng_state`
    would instead give a virtual GPU's state, which is really the CPU's, to whichever GPU is active
    by then.
    """
    generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate)]
    for generator in torch.default_generator, *torch.cuda.default_generators:
        generators.append((generator.get_state, generator.set_state))
    if module := sys.modules.get("numpy"):
        generators.append((module.random.get_state, module.random.set_state))
    with unobserved():
        states = [(restore, read()) for read, restore in generators]

    def restore_all() -> None:
        with unobserved():
            for restore, state in reversed(states):
                restore(state)

    return restore_all


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seeds all generators. On exit, restores their state and torch's global settings."""
    with ExitStack() as stack:
        stack.callback(save_random_state())
        stack.enter_context(restoring_switches())
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        seed_everything(seed)
        yield
