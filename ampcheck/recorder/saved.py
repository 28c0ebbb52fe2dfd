"""A module's state and inputs as plain data, and the call of a module from such data.

The recorder makes that call once before it saves an incident, to be sure that the data holds the
fault. A replay makes the same call on the current code.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ampcheck.hooks import private
from ampcheck.hooks.ops import dtype_name, outputs_of
from ampcheck.hooks.sites import Site
from ampcheck.recorder.draws import GivenDraws
from ampcheck.recorder.inspection import Look, stored_values
from ampcheck.recorder.models import named_modules
from ampcheck.recorder.tape import Context
from ampcheck.recorder.undo import Undo
from ampcheck.run.batches import map_batch, tensors_of

_SCALARS = (bool, int, float, str)


def on_cpu(tensor: Tensor) -> Tensor:
    """A plain copy. Saving a view would save the whole tensor that it is a view of."""
    return stored_values(tensor.detach()).as_subclass(Tensor).to("cpu", copy=True)


def as_plain_data(value: Any) -> Any:
    """What `torch.load(weights_only=True)` opens. Other objects, such as a cache, become None."""
    if isinstance(value, Tensor):
        return on_cpu(value)
    if type(value) in (*_SCALARS, torch.Size, torch.dtype):
        return value
    if isinstance(value, Mapping):
        return {key: as_plain_data(each) for key, each in value.items() if type(key) in _SCALARS}
    if isinstance(value, list | tuple):
        items = [as_plain_data(each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return None


def bytes_of(value: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_of(value))


def tensors_by_name(root: nn.Module) -> dict[str, Tensor]:
    """Weights, buffers and plain tensor attributes. FSDP1 keeps its weights as the last kind."""
    found = {}
    for prefix, module in named_modules(root):
        for table in *private.tensor_tables(module), vars(module):
            for name, value in table.items():
                if isinstance(value, Tensor) and name != "_flat_param":
                    found[f"{prefix}.{name}".removeprefix(".")] = value
    return found


def scalars_by_name(root: nn.Module) -> dict[str, Any]:
    """Public attributes such as `training`, or a temperature that a schedule sets."""
    return {
        f"{prefix}.{name}".removeprefix("."): value
        for prefix, module in named_modules(root)
        for name, value in vars(module).items()
        if type(value) in _SCALARS and not name.startswith("_")
    }


def copy_of_state(root: nn.Module) -> dict[str, Tensor]:
    copies: dict[int, Tensor] = {}  # A tied weight is copied, and so saved, only once.
    tensors = tensors_by_name(root)
    for tensor in tensors.values():
        if id(tensor) not in copies:
            copies[id(tensor)] = on_cpu(tensor)
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def load_state(
    root: nn.Module, state: dict[str, Any], device: torch.device, keeps_dtypes: bool
) -> list[str]:
    """Gives the modules new tensors, and returns the names of those for which they had no place.

    With `keeps_dtypes`, each takes the dtype of the one that it replaces, which a fix may change.
    """
    modules, misfits = dict(named_modules(root)), []
    for full_name, saved in state.items():
        prefix, _, name = full_name.rpartition(".")
        module = modules.get(prefix)
        if not isinstance(saved, Tensor):
            if module is not None:
                vars(module)[name] = saved
        elif module is None or not _load_tensor(module, name, saved, device, keeps_dtypes):
            misfits.append(full_name)
    return misfits


def _load_tensor(
    module: nn.Module, name: str, saved: Tensor, device: torch.device, keeps_dtypes: bool
) -> bool:
    weights, buffers = private.tensor_tables(module)
    table = next((each for each in (weights, buffers, vars(module)) if name in each), None)
    if table is None:
        # FSDP1's weights are attributes that exist only once it has gathered them.
        table = vars(module)
    old: Any = table.get(name)
    is_weight = table is weights and old is not None
    if keeps_dtypes and is_weight and old.shape != saved.shape:
        return False
    dtype = old.dtype if keeps_dtypes and isinstance(old, Tensor) else saved.dtype
    if isinstance(old, Tensor) and not old.is_meta:
        device = old.device
    new = saved.to(device, dtype, copy=True)
    table[name] = nn.Parameter(new, old.requires_grad) if is_weight else new
    return True


class _Trace(TorchFunctionMode):
    """A digest of the functions that run, their dtypes and their constants. A fix changes it."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = hashlib.sha256()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := outputs_of(result):
            constants = [v for v in (*args, *(kwargs or {}).values()) if type(v) in (int, float)]
            call = getattr(func, "__name__", ""), [each.dtype for each in outputs], constants
            self.digest.update(repr(call).encode())
        return result


@dataclass(kw_only=True)
class SavedCall:
    """One call of a module. Each field is plain data, and `vars` of it is what is saved."""

    state: dict[str, Any]
    """The module's tensors, and those of its scalars that training has changed, by name."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    draws: list[Tensor]
    autocast: dict[str, str]
    """The dtype of each device type for which autocast was enabled."""
    backward: bool
    """Whether the fault is in the backward pass, which then starts from gradients of one."""

    def context(self, device: torch.device, recorded_on: str) -> Context:
        dtype = self.autocast.get(recorded_on)
        return Context(True, {device.type: getattr(torch, dtype)} if dtype else {})

    def run(
        self, look: Look, module: nn.Module, site: Site, device: torch.device, context: Context
    ) -> str:
        """Calls the module, which already has the saved state. Returns a digest of what ran."""
        with (undo := Undo()).opened():
            undo.adopt(module)
            args, kwargs = map_batch(lambda t: t.to(device, copy=True), (self.args, self.kwargs))
            if self.backward:
                args, kwargs = map_batch(lambda t: _differentiable(t, undo), (args, kwargs))
            with GivenDraws(self.draws), look.watching():
                # The inputs were saved after the module's hooks, FSDP's among them, had run.
                with context.entered(), _Trace() as trace:
                    results = tensors_of(look.call(module.forward, site, args, kwargs))
                look.judge(results)
                if self.backward and not look.has_failed:
                    look.differentiate(results, undo.leaves)
        return trace.digest.hexdigest()


def _differentiable(tensor: Tensor, undo: Undo) -> Tensor:
    return undo.stand_in(tensor.requires_grad_()).clone() if tensor.is_floating_point() else tensor


def autocast_names(context: Context) -> dict[str, str]:
    return {kind: dtype_name(dtype) for kind, dtype in context.autocast.items()}
