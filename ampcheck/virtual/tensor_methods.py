"""Replacements for the tensor methods that ask where a tensor is, or that move it.

Each takes the virtual GPU and then the call's arguments. If it returns NotImplemented, torch's own
method runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import storage_of, tensors_in
from ampcheck.hooks.tags import Tag
from ampcheck.virtual.placement import CPU, device_at, place_of
from ampcheck.virtual.state import VirtualGpu

_PINNED = Tag[bool]("pinned")
METHODS: dict[Any, Callable[..., Any]] = {}
_TENSOR: Any = Tensor


def _replaces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        METHODS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


def _on_gpu(answer: Callable[[int], Any]) -> Callable[..., Any]:
    def method(gpu: VirtualGpu, input: Tensor) -> Any:
        place = place_of(input)
        return NotImplemented if place == CPU else answer(place)

    return method


METHODS[_TENSOR.device.__get__] = _on_gpu(device_at)
METHODS[_TENSOR.is_cuda.__get__] = _on_gpu(lambda place: True)
METHODS[_TENSOR.is_cpu.__get__] = _on_gpu(lambda place: False)
METHODS[Tensor.get_device] = METHODS[torch.get_device] = _on_gpu(lambda place: place)  # type: ignore[attr-defined]
METHODS[Tensor.is_pinned] = lambda gpu, tensor, device=None: bool(_PINNED.get(storage_of(tensor)))


def _with_indices_as_cuda(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Spells a bare device index as "cuda:N". torch refuses the index on a machine with no GPU."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": f"cuda:{kwargs['device']}"}
    return args, kwargs


@_replaces(torch.device)
def _device(gpu: VirtualGpu, *args: Any, **kwargs: Any) -> torch.device:
    args, kwargs = _with_indices_as_cuda(args, kwargs)
    return torch.device(*args, **kwargs)


@_replaces(private.parse_to)
def _parse_to(gpu: VirtualGpu, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _with_indices_as_cuda(args, kwargs)
    device, *rest = private.parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and not args[0].is_meta:
        device = device_at(place_of(args[0]))
    return device, *rest


@_replaces(Tensor.to)
def _to(gpu: VirtualGpu, tensor: Tensor, /, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if "tensor" in kwargs:  # `x.to(tensor=other)`
        args = (kwargs.pop("tensor"), *args)
    flags = [value for value in args if isinstance(value, bool)]
    if len(flags) == 2:
        args, copy = args[:-1], flags[1]
    device, dtype, _, memory_format = _parse_to(gpu, *args, **kwargs)
    place = None if device is None else gpu.place_named(device)
    if place is None:
        return NotImplemented
    return gpu.moved(tensor, place, dtype=dtype, copy=copy, memory_format=memory_format)


@_replaces(Tensor.cuda)
def _cuda(gpu: VirtualGpu, tensor: Tensor, device: Any = None, *_: Any, **kwargs: Any) -> Any:
    device = "cuda" if device is None else device
    return _to(gpu, tensor, device, memory_format=kwargs.get("memory_format"))


@_replaces(Tensor.cpu)
def _cpu(gpu: VirtualGpu, tensor: Tensor, **kwargs: Any) -> Tensor:
    return gpu.moved(tensor, CPU, **kwargs)


@_replaces(Tensor.type_as)
def _type_as(gpu: VirtualGpu, tensor: Tensor, other: Tensor) -> Any:
    return _to(gpu, tensor, other)


@_replaces(Tensor.type)
def _type(gpu: VirtualGpu, tensor: Tensor, dtype: Any = None, *_: Any, **kwargs: Any) -> Any:
    place = place_of(tensor)
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda.") if place != CPU else NotImplemented
    if isinstance(dtype, torch.dtype):
        return NotImplemented
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    target = (gpu.context.current if place == CPU else place) if ".cuda." in name else CPU
    return gpu.moved(tensor.type(name.replace(".cuda.", ".")), target)


@_replaces(Tensor.numpy, Tensor.__array__)
def _numpy(gpu: VirtualGpu, tensor: Tensor, *args: Any, force: bool = False, **kwargs: Any) -> Any:
    place = place_of(tensor)
    if place != CPU and not force:
        raise TypeError(
            f"can't convert cuda:{place} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return NotImplemented


@_replaces(Tensor.pin_memory)
def _pin_memory(gpu: VirtualGpu, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if place_of(tensor) != CPU:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return as_pinned(tensor.clone())


def as_pinned(tensor: Tensor) -> Tensor:
    """Makes `is_pinned` true of a CPU tensor. Nothing is really pinned."""
    _PINNED.set(storage_of(tensor), True)
    return tensor


@_replaces(_TENSOR.grad.__get__)
def _grad(gpu: VirtualGpu, tensor: Tensor) -> Any:
    """Puts a gradient on its parameter's device, since autograd may have made it outside any op."""
    if (tensor.is_leaf or tensor.retains_grad) and (gradient := tensor.grad) is not None:
        gpu.put(gradient, place_of(tensor))
    return NotImplemented


@_replaces(_TENSOR.data.__get__)
def _data(gpu: VirtualGpu, tensor: Tensor) -> Any:
    if tensor.layout == torch.strided:
        return NotImplemented
    data = tensor.data  # With no storage, it shares no place either.
    gpu.put(data, place_of(tensor))
    return data


@_replaces(_TENSOR.data.__set__)
def _set_data(gpu: VirtualGpu, tensor: Tensor, data: Tensor) -> Any:
    if tensor.layout != torch.strided:
        gpu.put(tensor, place_of(data))
    return NotImplemented


@_replaces(torch.tensor_split, Tensor.tensor_split)
def _split(gpu: VirtualGpu, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    for indices in tensors_in([*args, *kwargs.values()]):
        if (place := place_of(indices)) != CPU:
            raise RuntimeError(
                f"tensor_split expected tensor_indices_or_sections to be on cpu, "
                f"but it's on cuda:{place}"
            )
    return NotImplemented


@_replaces(private.pack_padded_sequence)
def _pack(gpu: VirtualGpu, tensor: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    if (place := place_of(lengths)) != CPU:
        raise RuntimeError(
            f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:{place} tensor"
        )
    return NotImplemented


@_replaces(private.pad_packed_sequence)
def _pad(gpu: VirtualGpu, data: Tensor, *args: Any) -> Any:
    with gpu.making_at(place_of(data)):
        padded, lengths = private.pad_packed_sequence(data, *args)
    gpu.put(lengths, CPU)
    return padded, lengths
