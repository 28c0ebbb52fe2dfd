"""What an op's schema says about its arguments."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch

from ampcheck.virtual.ops import Op, op_name

# These share their input's storage, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}


@cache
def is_view(op: Op) -> bool:
    """Whether the op touches only shapes and strides."""
    changes_view = torch.Tag.inplace_view in op.tags
    return op.is_view or changes_view or op_name(op) in _UNDECLARED_VIEWS


@cache
def is_pointwise(op: Op) -> bool:
    """In-place variants often lack their op's tags, so the plain op's overloads are asked."""
    packet = getattr(torch.ops.aten, op_name(op).removesuffix("_"), op.overloadpacket)
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


@cache
def argument_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def by_name(op: Op, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(op), args, strict=False)) | dict(kwargs)


@cache
def returns_only_arguments(op: Op) -> bool:
    return op._schema.is_mutable and all(result.alias_info for result in op._schema.returns)
