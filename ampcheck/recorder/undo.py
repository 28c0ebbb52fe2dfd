"""Lets a model be called again inside a running job, and leaves no trace of that call."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, OpMode, is_view, mutates, outputs_of, storage_of, written
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.tags import Tag
from ampcheck.integrations.fsdp import fsdp1_wrappers, is_sharded
from ampcheck.recorder.tape import CannotRepeat, RandomState

_MOST_SAVED_BYTES = 2**30
_LARGEST_STATISTICS = 2**20
"""In elements. BatchNorm writes its buffers without declaring it, so small buffers are copied."""
_MADE_UNDER = Tag[object]("made_in_repeat")


class HoldsCollectives(CannotRepeat):
    """The call talks to other ranks, so it would hang unless they all make it too."""

    def __init__(self) -> None:
        super().__init__("its model talks to other ranks, and not all of them could repeat it")


def is_collective(op: Op) -> bool:
    return "c10d" in op.namespace


class Undo(OpMode):
    """While it is open, whatever a module changes is put back afterwards.

        with Undo().opened():
            model(batch)  # BatchNorm's statistics, counters and generators stay as they were.

    That covers the attributes of each module that is called, tensors that are written in place,
    and random generators. Weights get stand-ins that share their memory, so that a backward pass
    reaches neither their gradients nor DDP's hooks.
    """

    def __init__(self, allows_collectives: bool = False) -> None:
        super().__init__()
        self.allows_collectives = allows_collectives
        self.leaves: list[Tensor] = []
        """The stand-ins that take gradients."""
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._adopted: set[int] = set()
        self._restoring = ExitStack()
        self._token = object()
        self._saved_bytes = 0
        self._is_sharded = False

    @contextmanager
    def opened(self) -> Iterator["Undo"]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(RandomState().restore)
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(self._restoring)
            stack.enter_context(register_module_forward_pre_hook(self._before_call))
            stack.enter_context(self)
            yield self

    def _before_call(self, module: nn.Module, inputs: Any) -> None:
        if id(module) not in self._adopted:
            if is_sharded(module) and not self.allows_collectives:
                raise HoldsCollectives
            self.adopt(module)

    def adopt(self, root: nn.Module) -> None:
        """Notes the state of a module and of all that it holds. Calling a module does this too."""
        sharded = is_sharded(root)
        for module in root.modules():
            if id(module) not in self._adopted:
                self._adopted.add(id(module))
                self._keep_attributes(module)
                self._swap_tensors(module, swaps_weights=not sharded)
        if sharded and self.allows_collectives:
            self._is_sharded = True
            self._restoring.callback(_reshard, root)

    def _keep_attributes(self, module: nn.Module) -> None:
        names = vars(module)
        for holder in names, *names.values():
            if isinstance(holder, list):
                self._restoring.callback(holder.__setitem__, slice(None), list(holder))
            elif isinstance(holder, dict) and type(holder).__module__ in _PLAIN_MODULES:
                self._restoring.callback(_refill, holder, dict(holder))
        if isinstance(module, torch.jit.ScriptModule):  # Its tables are not dicts.
            for table in private.tensor_tables(module):
                for name, tensor in table.items():
                    self._restoring.callback(table.__setitem__, name, tensor)

    def _swap_tensors(self, module: nn.Module, swaps_weights: bool) -> None:
        weights, buffers = private.tensor_tables(module)
        for name, weight in weights.items():
            if swaps_weights and weight is not None:
                weights[name] = self.stand_in(weight)
        for name, buffer in buffers.items():
            if buffer is not None and buffer.numel() <= _LARGEST_STATISTICS:
                buffers[name] = self.stand_in(buffer)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What to use in place of one of the job's tensors: a copy, or for a weight an alias."""
        if id(tensor) not in self._stand_ins:
            with torch.no_grad():
                if not isinstance(tensor, nn.Parameter):
                    other = tensor.clone().requires_grad_(tensor.requires_grad)
                    _MADE_UNDER.set(storage_of(other), self._token)
                elif type(tensor) is nn.Parameter and tensor.requires_grad:
                    other = nn.Parameter(tensor.data)
                else:
                    return tensor
            self._stand_ins[id(tensor)] = tensor, other
            self._stand_ins[id(other)] = other, other
            if other.requires_grad:
                self.leaves.append(other)
        return self._stand_ins[id(tensor)][1]

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_collective(op) and not self.allows_collectives:
            raise HoldsCollectives
        for value in *args, *kwargs.values():
            if isinstance(value, private.Generator):
                self._restoring.callback(value.set_state, value.get_state())
        if is_view(op):
            return op(*args, **kwargs)
        if mutates(op):
            for tensor in written(op, args, kwargs):
                self._save(tensor)
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        for tensor in outputs_of(result):
            _MADE_UNDER.set(storage_of(tensor), self._token)
        return result

    def _save(self, tensor: Tensor) -> None:
        # FSDP gathers each layer's weights in place, and frees them again by itself.
        if self._is_sharded or _MADE_UNDER.get(storage_of(tensor)) is self._token:
            return
        self._saved_bytes += tensor.numel() * tensor.element_size()
        if self._saved_bytes > _MOST_SAVED_BYTES:
            raise CannotRepeat("its forward pass overwrites more than 1 GiB of the job's tensors")
        self._restoring.callback(_write_back, tensor, tensor.detach().clone())


_PLAIN_MODULES = ("builtins", "collections")
"""A library's own kind of dict may refuse to be cleared."""


def _refill(holder: dict[Any, Any], contents: dict[Any, Any]) -> None:
    holder.clear()
    holder.update(contents)


def _write_back(tensor: Tensor, values: Tensor) -> None:
    with unobserved():
        tensor.data.copy_(values)


def _reshard(model: nn.Module) -> None:
    """FSDP leaves its root gathered after a forward pass, and would then miss the next update."""
    with unobserved():
        for _, wrapper in fsdp1_wrappers(model):
            private.reshard_fsdp1(wrapper)
        for module in model.modules():
            if isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule):
                module.reshard()
