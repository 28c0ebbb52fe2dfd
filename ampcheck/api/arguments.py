"""Finds the tensors and modules that a call of the user's function can reach, and names them."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ampcheck.api.caller import reachable, save_generators
from ampcheck.drivers.function import Call
from ampcheck.errors import InputError
from ampcheck.hooks.sites import user_site


def describe_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Call:
    """Returns the call, with a name for every tensor and module that it can reach.

    Tensors are named as in `args[0]` and `kwargs['mask']`. A second one in the same argument is
    `args[0] (2)`, and one that the function holds itself is `the function's tensor`.
    """
    roots = {
        **{f"args[{index}]": value for index, value in enumerate(args)},
        **{f"kwargs[{name!r}]": value for name, value in kwargs.items()},
    }
    found: dict[int, tuple[str, Any]] = {}
    has_captured = False
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        found[id(owner)] = "", owner
    for name, root in [*roots.items(), ("", function)]:
        reached = list(reachable([root], _is_tensor_or_module))
        # torch insists that these stay on the CPU.
        sizes = {id(each.batch_sizes) for each in reached if type(each) is PackedSequence}
        held = [
            each
            for each in reached
            if _is_tensor_or_module(each) and id(each) not in found and id(each) not in sizes
        ]
        for number, value in enumerate(held, 1):
            kind = "tensor" if isinstance(value, Tensor) else type(value).__name__
            label = name or f"the function's {kind}"
            found[id(value)] = (label if number == 1 else f"{label} ({number})"), value
        has_captured |= FunctionType in map(type, reached) and any(
            map(_is_tensor_or_module, reached)
        )
    modules = {name: value for name, value in found.values() if isinstance(value, nn.Module)}
    weights = [weight for module in modules.values() for weight in module.parameters()]
    if any(map(nn.parameter.is_lazy, weights)):
        raise InputError("The module has lazy layers. Call it once before you check it.")
    in_modules = {*map(id, weights), *(id(b) for each in modules.values() for b in each.buffers())}
    return Call(
        function=function,
        args=args,
        kwargs=kwargs,
        site=user_site(),
        tensors={
            name: value
            for name, value in found.values()
            if isinstance(value, Tensor) and id(value) not in in_modules
        },
        modules=modules,
        has_captured=has_captured,
        rewind=save_generators(function, args, kwargs),
    )


def _is_tensor_or_module(value: Any) -> bool:
    """The search does not enter a module, which moves and casts its tensors by its own rules."""
    return issubclass(type(value), Tensor | nn.Module)
