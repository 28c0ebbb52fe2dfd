"""Copies a model so that calling the copy leaves the original as it is.

The copy shares the memory of the weights, and of large buffers. Everything else that the model
holds is its own: its attributes, queues, caches, generators and closures.
"""

import copy
import enum
import random
import weakref
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import storage_of, widened
from ampcheck.hooks.tags import Tag
from ampcheck.recorder.classes import ClassAttributes
from ampcheck.recorder.plain import Missing
from ampcheck.recorder.tape import CannotRepeat
from ampcheck.recorder.values import Copier, container_of

OWNER = Tag[object]("copied_by")
"""Marks each storage that a `ModelCopier` has made, and that may therefore be written."""
_LARGEST_COPIED = 2**26
"""In elements. BatchNorm writes its buffers without declaring it, so sharing them is not safe."""
_UNCHANGING = (type, ModuleType, enum.Enum, frozenset, numpy.generic, numpy.dtype, numpy.ufunc)
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)


class ModelCopier(Copier):
    """Makes the copies for one play of a step.

    In a job, a copy has no hooks, and an object that cannot be copied is `Missing` from it. A
    replay's process is ampcheck's own, so there a copy keeps both. With `widens`, it is in FP32.
    """

    def __init__(self, is_in_job: bool, widens: bool = False) -> None:
        super().__init__(self._stand_in)
        self._is_in_job, self._widens = is_in_job, widens
        self.leaves: list[Tensor] = []
        """The copies that take gradients."""
        self.classes = ClassAttributes()
        self.mark = object()
        """The `OWNER` of the storages that this copier has made."""

    def copy(self, value: Any) -> Any:
        if issubclass(type(value), nn.Module):
            value = private.inside_compiled(value) or value
        is_code = issubclass(type(value), type | FunctionType)
        is_new = self.classes.add(value if is_code else type(value))
        if is_new and self._is_in_job and (name := self.classes.changeable()):
            raise CannotRepeat(f"a copy of its model would share the class attribute {name}")
        return super().copy(value)

    def enters(self, kind: type) -> bool:
        return container_of(kind) is not None

    def module(self, original: nn.Module) -> nn.Module:
        copied = self.copy(original)
        if not isinstance(copied, nn.Module):
            raise CannotRepeat("its model cannot be copied")
        for module in copied.modules():
            private.leave_uncompiled(module)
            for hooks in private.hook_tables(module) if self._is_in_job else ():
                hooks.clear()
        return copied

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter):
            if self._is_in_job:
                raise CannotRepeat(f"it has tensors of the subclass {type(tensor).__name__}")
            return tensor
        with torch.no_grad():
            other = tensor.detach()
            if type(tensor) is Tensor and tensor.numel() <= _LARGEST_COPIED:
                other = other.clone()
                OWNER.set(storage_of(other), self.mark)
            other = widened(other) if self._widens else other
        if type(tensor) is nn.Parameter:
            other = nn.Parameter(other, tensor.requires_grad)
        if other.requires_grad_(tensor.requires_grad).requires_grad:
            self.leaves.append(other)
        return other

    def other(self, value: Any) -> Any:
        if isinstance(value, _UNCHANGING) or type(value).__module__.startswith("torch._ops"):
            return value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, partial):
            return partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None):
            return value
        if isinstance(value, weakref.ref) and value() is not None:
            return weakref.ref(self.copy(value()))
        if isinstance(value, private.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, _GENERATORS):
            return copy.deepcopy(value)
        if type(value) is numpy.ndarray and value.size <= _LARGEST_COPIED:
            return value.copy()
        return Missing(type(value).__name__) if self._is_in_job else value

    def _function(self, function: FunctionType) -> Any:
        """A closure may hold the model, as those do with which Accelerate wraps `forward`."""
        if (uncompiled := private.function_before_compiling(function)) is not function:
            return self.copy(uncompiled)
        if not function.__closure__:
            return function
        cells = tuple(CellType() for _ in function.__closure__)
        new = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self.remember(function, new)
        new.__defaults__ = self.copy(function.__defaults__)
        new.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(new).update(self.copy(dict(vars(function))))
        for cell, old in zip(cells, function.__closure__, strict=True):
            with suppress(ValueError):  # Its variable has no value yet.
                cell.cell_contents = self.copy(old.cell_contents)
        return new
