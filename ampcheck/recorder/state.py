"""The numbers that training changes outside tensors, and the loading of a saved state."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.sites import is_users
from ampcheck.recorder.models import named_modules

SCALARS = (bool, int, float, str)
_SAMPLED = 32


def scalars_by_name(root: nn.Module) -> dict[str, Any]:
    """Returns public attributes such as `training`, or a temperature that a schedule sets."""
    return {
        f"{prefix}.{name}".removeprefix("."): value
        for prefix, module in dict(named_modules(root)).items()
        for name, value in vars(module).items()
        if type(value) in SCALARS and not name.startswith(("_", "ds_"))
    }


def global_numbers() -> dict[str, dict[str, Any]]:
    """Returns the numbers among the user's global variables, such as `step`, by their module."""
    found = {}
    for name, module in list(sys.modules.items()):
        # Through __dict__, since a library's lazy module may import something for any attribute.
        variables = getattr(module, "__dict__", {})
        if isinstance(file := variables.get("__file__"), str) and is_users(file):
            numbers = {n: v for n, v in list(variables.items()) if type(v) in (bool, int, float)}
            found["__main__" if name == "__mp_main__" else name] = numbers
    return found


def sample_of(model: nn.Module) -> Tensor:
    """Returns a few values of some weights, by which to recognise a checkpoint."""
    weights = [w for w in model.parameters() if type(w) is nn.Parameter and w.is_contiguous()]
    chosen = [w for w in weights[:: len(weights) // _SAMPLED + 1] if w.device == weights[0].device]
    values = [each.detach().view(-1)[:_SAMPLED].float() for each in chosen]
    return torch.cat(values) if values else torch.zeros(0)


def changed(first: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Returns what training has changed. The rest comes from the source, so that edits count."""
    return {name: value for name, value in now.items() if name not in first or first[name] != value}


def load_globals(numbers: dict[str, dict[str, Any]]) -> None:
    known = global_numbers()
    for module, values in numbers.items():
        if module in known:
            vars(sys.modules[module]).update(values)


def load_state(
    model: nn.Module, state: dict[str, Any], device: torch.device, was_sharded: bool
) -> list[str]:
    """Gives the modules new tensors, and returns the names of those for which they had no place.

    Each takes the dtype of the one that it replaces, since a fix may change that.
    """
    modules, misfits = dict(named_modules(model)), []
    replaced: dict[int, tuple[Tensor, Tensor]] = {}
    for full_name, saved in state.items():
        prefix, _, name = full_name.rpartition(".")
        module = modules.get(prefix)
        if module is None:
            misfits += [full_name] * isinstance(saved, Tensor)
            continue
        weights, buffers = private.tensor_tables(module)
        table = next((each for each in (weights, buffers) if name in each), vars(module))
        old = table.get(name)
        if not (isinstance(saved, Tensor) and isinstance(old, Tensor)):
            table[name] = saved.to(device) if isinstance(saved, Tensor) else saved
        elif table is weights and old.shape != saved.shape and not was_sharded:
            misfits.append(full_name)
        else:
            replaced[id(old)] = old, _in_place_of(old, saved, device)
    for module in model.modules():  # A tied weight stays tied.
        for table in *private.tensor_tables(module), vars(module):
            for name, old in list(table.items()):
                if id(old) in replaced:
                    table[name] = replaced[id(old)][1]
    return misfits


def _in_place_of(old: Tensor, saved: Tensor, device: torch.device) -> Tensor:
    new = saved.to(device if old.is_meta else old.device, old.dtype, copy=True)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
