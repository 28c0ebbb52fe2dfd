"""Seeding, and putting back what a user's code may change in torch."""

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
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if module := sys.modules.get("numpy"):
        module.random.seed(seed % 2**32)


def derived_seed(seed: int, purpose: str, number: int = 0) -> int:
    return random.Random(f"{seed} {purpose} {number}").getrandbits(32)


def save_random_state() -> Callable[[], None]:
    """Returns the function that restores it.

    Each state goes back to the generator that it came from. `torch.cuda.set_rng_state` would give a
    virtual GPU's state, which is the CPU's, to whichever GPU is open by then.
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
    """Seeds, and afterwards restores the random state and torch's global switches."""
    with ExitStack() as stack:
        stack.callback(save_random_state())
        stack.enter_context(restoring_switches())
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        seed_everything(seed)
        yield
