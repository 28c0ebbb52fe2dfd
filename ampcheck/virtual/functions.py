"""The Python side of the virtual GPU, which shows `cuda` where torch itself sees the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ampcheck.hooks import private
from ampcheck.hooks.ops import in_backward, tensors_in, wraps_tensors
from ampcheck.virtual import attention, extensions, real_tensors, spectral, streams
from ampcheck.virtual.placement import CPU, device_at, place_of
from ampcheck.virtual.state import VirtualGpu
from ampcheck.virtual.tensor_methods import METHODS, as_pinned

_CPU_AUTOCAST = private.DispatchKeySet(private.DispatchKey.AutocastCPU)
_CPU_DEVICE = torch.device("cpu")
_CONSTRUCTORS = private.tensor_constructors()
_MAY_SHARE_MEMORY = {torch.as_tensor, torch.asarray}
_FROM_DATA = _MAY_SHARE_MEMORY | {torch.tensor, torch.sparse_coo_tensor}
_GETTER = type(Tensor.shape.__get__)  # type: ignore[attr-defined]
_LIBRARY_OP = (private.OpOverload, private.OpOverloadPacket)
# These move their small arguments to the right device themselves.
_UNCHECKED = {
    torch.nn.functional.ctc_loss,
    torch.ctc_loss,
    torch.tensor_split,
    Tensor.tensor_split,
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
}


class Functions(TorchFunctionMode):
    """A torch function mode that translates devices between Python code and torch.

    It answers questions such as `x.device` from the tensor's place. It replaces `device="cuda"` by
    the CPU, and notes on which virtual GPU the results belong.
    """

    def __init__(self, gpu: VirtualGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        gpu = self.gpu
        if not gpu.is_open:
            if func is Tensor.pin_memory:  # A loader's thread may outlive the GPU that it pins for.
                return args[0]
            return func(*args, **kwargs)
        if gpu.may_meet_real_tensors:
            args, kwargs = real_tensors.replaced_by_copies(gpu, func, args, kwargs)
        if types and any(map(_has_its_own_functions, types)) and private.subclasses_override():
            if func is F.scaled_dot_product_attention and attention.is_jagged(*args, **kwargs):
                with self:
                    return attention.jagged_attention(*args, **kwargs)
            return NotImplemented  # The subclass goes first, and so its code sees `cuda` too.
        if func in METHODS:
            with private.no_function_modes():
                result = METHODS[func](gpu, *args, **kwargs)
            if result is not NotImplemented:
                return _as_subclass(result, args, types)
        if type(func) is _GETTER:
            return func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            made = self.__torch_function__(func, types, args, {**kwargs, "pin_memory": False})
            return as_pinned(made)
        device = kwargs.get("device")
        if device == _CPU_DEVICE and isinstance(func, private.OpOverload) and in_backward():
            device = None  # A subclass passes on what autograd takes for the device of its input.
        if device is None and func in _CONSTRUCTORS:
            device = private.default_device()
        if device is not None and (place := gpu.place_named(device)) is not None:
            return self._make(func, args, {**kwargs, "device": "cpu"}, place)
        return self._call(func, args, kwargs)

    def _make(self, func: Any, args: Any, kwargs: Any, place: int) -> Any:
        if func in _MAY_SHARE_MEMORY:
            return self.gpu.moved(self._call(func, args, kwargs), place)
        _check_generator(kwargs, args, place)
        with self.gpu.making_at(place):
            result = func(*args, **kwargs)
        if func in _FROM_DATA:
            self.gpu.put(result, place)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        context = self.gpu.context
        if context.forced:
            return func(*args, **kwargs)
        before = context.call, context.checked
        context.call = place = _place_of_call(func, args, kwargs)
        context.checked = func not in _UNCHECKED
        try:
            _check_generator(kwargs, args, place)
            if place == CPU:
                return func(*args, **kwargs)
            if torch.is_autocast_enabled("cpu"):
                with private.excluding_keys(_CPU_AUTOCAST):
                    return self._call_on_gpu(func, args, kwargs, place)
            return self._call_on_gpu(func, args, kwargs, place)
        finally:
            context.call, context.checked = before

    def _call_on_gpu(self, func: Any, args: Any, kwargs: Any, place: int) -> Any:
        if func in spectral.TRANSFORMS and spectral.is_16_bit(args, kwargs):
            return spectral.transform(func, args, kwargs)
        if (
            isinstance(func, _LIBRARY_OP)
            and torch.is_autocast_enabled("cuda")
            and extensions.has_autocast_rule(func)
        ):
            return extensions.run_with_its_rule(func, args, kwargs)
        if func is Tensor.__repr__:
            with self:
                return private.tensor_text(*args, **kwargs)
        if func is Tensor.__format__ and args[0].dim() and not args[1]:
            with self:
                return str(args[0])
        result = func(*args, **kwargs)
        if func is Tensor.__deepcopy__:
            self.gpu.put(result, place)
        return result

    def during_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a backward pass with this mode active again.

        torch leaves a function mode while it handles a call, and that includes `backward`. But
        hooks and custom backward functions are the user's code, and must see `cuda` too.
        """
        context = self.gpu.context
        before = context.call, context.checked
        context.call, context.checked = None, False
        try:
            with self:
                return run(*args, **kwargs)
        finally:
            context.call, context.checked = before


@cache
def _has_its_own_functions(kind: Any) -> bool:
    return wraps_tensors(kind) and kind.__torch_function__ is not private.no_function_override


def _check_generator(kwargs: Any, args: Any, place: int) -> None:
    generator = kwargs.get("generator")
    if isinstance(generator, private.Generator):
        tensors = tensors_in([*args, *kwargs.values()])
        if not any(tensor.is_meta for tensor in tensors) and "meta" not in str(
            kwargs.get("device")
        ):
            streams.check_generator(generator, device_at(place).type)


def _place_of_call(func: Any, args: Any, kwargs: Any) -> int:
    if func in _CONSTRUCTORS and not (func in _FROM_DATA and args and isinstance(args[0], Tensor)):
        return CPU
    with private.no_function_modes():
        for tensor in tensors_in(args) or tensors_in(kwargs.values()):
            if (place := place_of(tensor)) != CPU:
                return place
    return CPU


def _as_subclass(result: Any, args: Any, types: Any) -> Any:
    """Gives a moved tensor the subclass and the attributes of the original, as torch does."""
    if not types or type(result) is not Tensor or type(args[0]) not in types:
        return result
    with private.no_function_modes():
        converted = result.as_subclass(type(args[0]))
    vars(converted).update(vars(args[0]))
    return converted
