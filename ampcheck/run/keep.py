"""Keeps modules in FP32, for `ampcheck.keep_fp32` and for the files that `ampcheck fix` writes."""

import sys
import threading
from collections.abc import Iterable, MutableMapping
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ampcheck.cases.case import Case
from ampcheck.errors import unknown
from ampcheck.hooks.ops import HALF, widened
from ampcheck.hooks.tags import Tag
from ampcheck.integrations.fsdp import wrapped_names
from ampcheck.run.batches import map_batch, tensors_of
from ampcheck.run.plan import FixFile, Fp32Region, Submodule

Model = TypeVar("Model", bound=nn.Module)
_calls = threading.local()
_APPLIED = Tag[FixFile]("fix_file")


def keep_fp32(model: Model, *modules: str) -> Model:
    """Makes these submodules run with autocast disabled and FP32 inputs, and returns the model.

    The model is changed in place. Names are those of `model.named_modules()`, and `*` matches any
    text. A name that matches no module raises an error.

        model = ampcheck.keep_fp32(model, "head", "blocks.*.norm")
    """
    named = dict(model.named_modules())
    for pattern in modules:
        matches = [module for name, module in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise unknown("module", pattern, [name for name in named if name][:200], "the model")
        for module in matches:
            if not isinstance(module.forward, _InFp32):
                module.forward = _InFp32(module)
                module.register_forward_pre_hook(_note_call)
    return model


def keep_regions(model: Model, regions: Iterable[Fp32Region]) -> Model:
    """Applies a plan's submodules and fix files to the model. Calling it again changes nothing."""
    for region in regions:
        if isinstance(region, Submodule):
            keep_fp32(model, *wrapped_names(model, (region.name,)))
        elif isinstance(region, FixFile) and _APPLIED.get(model) != region:
            _imported(region).apply(model)
            _APPLIED.set(model, region)
    return model


def with_regions(case: Case, regions: tuple[Fp32Region, ...]) -> Case:
    """Returns the case with these regions applied in `make_model`, as a user would apply them."""
    if not regions:
        return case
    return replace(case, make_model=lambda: keep_regions(case.make_model(), regions))


@cache
def _imported(file: FixFile) -> ModuleType:
    # The module goes into sys.modules so that the model can be pickled. Its file name lies inside
    # ampcheck so that no finding points into it.
    module = ModuleType(f"_amp_fix_{abs(hash(file))}")
    sys.modules[module.__name__] = module
    exec(compile(file.text, Path(__file__).with_name("amp_fix.py"), "exec"), vars(module))
    return module


def _note_call(module: nn.Module, inputs: Any) -> None:
    """Records which module is called, since DataParallel's replicas share one `forward`."""
    _calls.module = module


class _InFp32:
    """Replaces a module's `forward` to run it in FP32.

    It is an object rather than a closure, so that the model can still be copied and pickled.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own_forward = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        return self.own_forward or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        called = vars(_calls).pop("module", self.module)
        forward = self.__wrapped__
        if called.forward is self and not self.own_forward:
            forward = type(called).forward.__get__(called)
        with ExitStack() as stack:
            args, kwargs = _widened(args, stack), _widened(dict(kwargs), stack)
            stack.enter_context(torch.autocast("cuda", enabled=False))
            stack.enter_context(torch.autocast("cpu", enabled=False))
            return forward(*args, **kwargs)


def _widened(value: Any, stack: ExitStack) -> Any:
    """Returns an argument with its 16-bit tensors upcast to FP32.

    A list or dict is not copied, because the module may add to it. Its entries are replaced in
    place, and restored when `stack` is closed.
    """
    if isinstance(value, tuple) and not isinstance(value, PackedSequence):
        return getattr(value, "_make", type(value))([_widened(item, stack) for item in value])
    if not isinstance(value, list | MutableMapping):
        has_half = any(tensor.dtype in HALF for tensor in tensors_of(value))
        return map_batch(widened, value) if has_half else value
    for key, item in _items(value):
        if (wide := _widened(item, stack)) is not item:
            value[key] = wide
            stack.callback(_put_back, value, wide, item)
    return value


def _put_back(container: Any, wide: Any, original: Any) -> None:
    for key, item in _items(container):
        if item is wide:
            container[key] = original


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(container) if isinstance(container, list) else container.items())
