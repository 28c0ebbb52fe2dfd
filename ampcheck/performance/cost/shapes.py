"""Finds the shapes and strides of an op's results from its meta kernel, and caches them."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, op_name

# These ops' real kernels preserve channels_last, but their meta kernels do not always.
_KEEP_CHANNELS_LAST = ("convolution", "batch_norm", "pool", "upsample")


class Layout(NamedTuple):
    """A tensor's shape, strides and dtype."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(
        cls, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> "Layout":
        dims = list(range(len(shape)))
        strides, step = [0] * len(shape), 1
        for dim in reversed([0, *dims[2:], 1] if channels_last else dims):
            strides[dim], step = step, step * max(shape[dim], 1)
        return cls(tuple(shape), tuple(strides), dtype)

    @property
    def storage_bytes(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def channels_last(self) -> bool:
        if len(self.shape) not in (4, 5) or self.strides[1] != 1:
            return False
        return self.strides[-1] >= self.shape[1] > 1


def map_layouts(function: Callable[[Layout], Any], value: Any) -> Any:
    if isinstance(value, Layout):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)(map_layouts(function, item) for item in value)
    return value


def result_layouts(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the op's result with a `Layout` in place of each tensor, without computing it."""
    name = op_name(op)
    if name.startswith("_foreach_") and name not in ("_foreach_norm", "_foreach_max"):
        return [Layout.of(tensor) for tensor in next(a for a in args if isinstance(a, list))]
    if name == "mkldnn_rnn_layer":
        raise NotImplementedError("Only oneDNN itself knows the size of its workspace.")
    if name == "_grouped_mm":  # Its meta kernel supports only bfloat16.
        return _grouped_product(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
    if name == "_ctc_loss":  # It has no meta kernel.
        return _alignment_table(args[0], args[1])
    if name == "_ctc_loss_backward":
        return Layout.contiguous(args[1].shape, args[1].dtype)
    return _ask_meta_kernel(op, described(args), described(list(kwargs.items())))


def _grouped_product(left: Tensor, right: Tensor, offsets: Any) -> Layout:
    groups = [] if left.dim() != right.dim() else [len(left if left.dim() == 3 else offsets)]
    return Layout.contiguous((*groups, left.shape[-2], right.shape[-1]), left.dtype)


def _alignment_table(scores: Tensor, targets: Tensor) -> tuple[Layout, Layout]:
    """Returns the layouts of CTC's losses and alignment table.

    Targets that are concatenated in one row are assumed to be equally long.
    """
    steps, batch = scores.shape[:2]
    labels = targets.numel() // max(batch, 1)
    table = Layout.contiguous((batch, steps, 2 * labels + 1), scores.dtype)
    return Layout.contiguous((batch,), scores.dtype), table


def described(value: Any) -> Hashable:
    """Returns an op's arguments as a cache key, with a `Layout` in place of each tensor."""
    if isinstance(value, Tensor):
        return Layout.of(value)
    if isinstance(value, (list, tuple)):
        return tuple([described(item) for item in value])
    if isinstance(value, (bool, float)):
        return _Scalar(type(value), value)
    return None if isinstance(value, torch.Generator) else value


class _Scalar(NamedTuple):
    """A scalar with its type. 1, 1.0 and True are equal as cache keys, but promote differently."""

    kind: type
    value: Any


def _on_meta(value: Any) -> Any:
    if isinstance(value, Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    if isinstance(value, _Scalar):
        return value.value
    return [_on_meta(item) for item in value] if isinstance(value, tuple) else value


@lru_cache(maxsize=20_000)
def _ask_meta_kernel(op: Op, args: tuple[Any, ...], items: tuple[Any, ...]) -> Any:
    kwargs = dict(_on_meta(items))
    if any(a.name == "device" and a.kwarg_only for a in private.schema_of(op).arguments):
        kwargs["device"] = torch.device("meta")
        kwargs.pop("pin_memory", None)
    with warnings.catch_warnings(action="ignore"):
        layouts = _layouts_of(op(*_on_meta(args), **kwargs))
    keeps = any(word in op_name(op) for word in _KEEP_CHANNELS_LAST)
    if keeps and any(isinstance(arg, Layout) and arg.channels_last for arg in args):
        return map_layouts(_as_channels_last, layouts)
    return layouts


def _layouts_of(result: Any) -> Any:
    if isinstance(result, Tensor):
        return Layout.of(result)
    if isinstance(result, (list, tuple)):
        items = [_layouts_of(item) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result


def _as_channels_last(layout: Layout) -> Layout:
    if len(layout.shape) not in (4, 5):
        return layout
    return Layout.contiguous(layout.shape, layout.dtype, channels_last=True)
