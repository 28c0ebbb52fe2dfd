"""Replaces a function of torch's with one that is called in exactly the same way."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from ampcheck.hooks.patching import Patches

_signature_of_torchs = cache(inspect.signature)


def _count_parameters(function: Callable[..., Any]) -> int:
    """`inspect.signature` is slow, and opening a virtual GPU asks this of a hundred functions."""
    if inspect.isfunction(function):
        return function.__code__.co_argcount
    return len(inspect.signature(function).parameters)


def replace_function(patches: Patches, owner: Any, name: str, answer: Callable[..., Any]) -> None:
    """Makes `owner.name` call `answer`, if the installed torch has such a function.

    The caller's arguments are bound to torch's own signature, so its keywords and defaults hold in
    every release. `answer` is given as many of them as it takes, by position:

        replace_function(patches, torch.cuda, "set_rng_state", lambda state: ...)
        torch.cuda.set_rng_state(new_state=state, device=0)
    """
    if (original := getattr(owner, name, None)) is None:
        return
    signature, count = _signature_of_torchs(original), _count_parameters(answer)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return answer(*list(bound.arguments.values())[:count])

    # Not `functools.wraps`: code that unwraps a function would get past the stand-in.
    stand_in.__name__, stand_in.__doc__ = name, original.__doc__
    stand_in.__signature__ = signature  # type: ignore[attr-defined]
    patches.set(owner, name, stand_in)
