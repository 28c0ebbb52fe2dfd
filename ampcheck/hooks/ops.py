"""A dispatch mode that intercepts aten ops on any device, and functions to inspect those ops."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
Op = Any


class OpMode(private.EagerDispatchMode):
    """A dispatch mode that sees each op below autocast and autograd. Subclasses implement `run`.

    `run` receives only plain tensors. An op on a wrapper subclass such as DTensor goes to that
    class first, and `run` then sees the ops that the class runs on its inner tensors.

        class Printing(OpMode):
            def run(self, op, args, kwargs):
                print(op_name(op))
                return pass_on(op, args, kwargs)
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.is_faking():  # DTensor, for example, first tries each op on fake tensors.
            return func(*args, **(kwargs or {}))
        if types and any(map(wraps_tensors, types)) and isinstance(func, private.OpOverload):
            return NotImplemented
        with private.no_function_modes():
            if not isinstance(func, private.OpOverload):
                return self.run_higher_order(func, args, kwargs or {})
            if func in _MAY_CAST:
                with self:
                    return func.decompose(*args, **(kwargs or {}))
            return self.run(func, args, kwargs or {})

    def run_higher_order(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a higher-order operator. No mode sees the ops inside the functions that it takes."""
        return op(*args, **kwargs)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def next_mode() -> OpMode | None:
    """Returns the mode that would see the next op if it is an `OpMode`, and None otherwise."""
    count = private.count_dispatch_modes()
    mode = private.dispatch_mode_at(count - 1) if count else None
    return mode if isinstance(mode, OpMode) else None


def pass_on(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `op(*args, **kwargs)` from inside a mode's `run`, at half the usual overhead.

    It calls the next `OpMode` directly, whereas torch would convert the arguments to C++ and back.
    """
    if (mode := next_mode()) is None:
        return op(*args, **kwargs)
    private.pop_dispatch_mode()
    try:
        return mode.run(op, args, kwargs)
    finally:
        private.push_dispatch_mode(mode)


def overloads(names: str) -> frozenset[Op]:
    """Returns the aten overloads for space-separated names, such as "mm.default add".

    A name without a dot means all of its overloads. Names that the installed torch lacks are
    skipped.
    """
    found = set()
    for full_name in names.split():
        name, _, overload = full_name.partition(".")
        if packet := getattr(aten, name, None):
            known = packet.overloads()
            found |= {getattr(packet, each) for each in known if overload in ("", each)}
    return frozenset(found)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def op_name(op: Op) -> str:
    return str(op.overloadpacket.__name__)


@cache
def mutates(op: Op) -> bool:
    return bool(private.schema_of(op).is_mutable)


@cache
def makes_new_tensors(op: Op) -> bool:
    """Whether the op returns new tensors rather than the arguments that it wrote to."""
    return not any(
        value.alias_info and value.alias_info.is_write for value in private.schema_of(op).returns
    )


@cache
def is_composite(op: Op) -> bool:
    """Whether the op has no kernel of its own and decomposes into other ops.

    Dispatch modes see such ops undecomposed under `inference_mode`.
    """
    has_kernel = private.has_kernel_for_key
    name = op.name()
    return (
        private.has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


def written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that the op modifies in place."""
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(private.schema_of(op).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return tensors_in(values)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among an op's arguments, which are nested at most one level deep."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def outputs_of(result: Any) -> list[Tensor]:
    """Returns the tensors in an op's result."""
    if isinstance(result, Tensor):
        return [result]
    return tensors_in(result) if isinstance(result, (list, tuple)) else []


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Returns an op's arguments or results with `change` applied to every tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(change, item) for item in value])
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    return value


def widened(tensor: Tensor) -> Tensor:
    """Returns a 16-bit tensor as FP32, and any other tensor unchanged."""
    return tensor.float() if tensor.dtype in HALF else tensor


@cache
def wraps_tensors(kind: type) -> bool:
    """Whether this is a wrapper subclass such as DTensor, which keeps its data in inner tensors."""
    return hasattr(kind, "__tensor_flatten__")


def parts_of(wrapper: Any) -> dict[str, Tensor]:
    """Returns a wrapper subclass's inner tensors by name, or {} while it is being built."""
    try:
        parts = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    except AttributeError:
        return {}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """Returns the plain tensors that hold a wrapper subclass's values, with the main one first.

    For any other tensor, the list holds just that tensor.
    """
    if type(tensor) is Tensor or not wraps_tensors(type(tensor)):
        return [tensor]
    return [plain for part in parts_of(tensor).values() for plain in plain_tensors(part)]


def outside_transforms(tensor: Tensor) -> Tensor:
    """Returns the tensor that `vmap` or `grad` has wrapped, with any batch dimension in it."""
    while private.is_functorch_wrapper(tensor):
        tensor = private.inside_functorch_wrapper(tensor)
    return tensor


def storage_of(tensor: Tensor) -> Any:
    """Returns the storage that a tensor shares with its views, or the tensor if it has none.

    A `Tag` on the storage lives as long as the memory does.
    """
    if (kind := type(tensor)) is not Tensor and wraps_tensors(kind):
        tensor = next(iter(plain_tensors(tensor)), tensor)
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        if private.is_functorch_wrapper(tensor):
            return storage_of(private.inside_functorch_wrapper(tensor))
        return tensor


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing may then wait for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def in_backward() -> bool:
    return private.current_graph_task() != -1


def current_node() -> Any:
    """Returns the autograd node that is running, or None outside the backward pass."""
    return private.current_autograd_node()


def last_node_number() -> int:
    """Returns the sequence number of the newest autograd node: inside an op, that op's node."""
    return int(private.next_node_number()) - 1


# These share their input's storage, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}


UNINITIALISED = overloads("empty empty_like empty_strided new_empty new_empty_strided resize_ set_")
_MAY_CAST = overloads("to type_as")
"""Under `inference_mode` these reach a mode whole, and pass for views. They are split, so that
every mode sees a cast as `_to_copy`."""
PLAIN_VIEWS = overloads(
    "t.default transpose.int permute.default detach.default view.default _unsafe_view.default "
    "expand.default unsqueeze.default slice.Tensor select.int"
)
"""Common view ops, which make up half of a step's ops.

They compute nothing, so modes pass them on immediately.
"""


@cache
def is_view(op: Op) -> bool:
    """Whether the op changes only shapes and strides, and no values."""
    changes_view = torch.Tag.inplace_view in op.tags
    return op.is_view or changes_view or op_name(op) in _UNDECLARED_VIEWS


@cache
def is_pointwise(op: Op) -> bool:
    """Whether the op is elementwise.

    In-place variants often lack the pointwise tag, so this checks the out-of-place op's overloads.
    """
    packet = getattr(torch.ops.aten, op_name(op).removesuffix("_"), op.overloadpacket)
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


@cache
def argument_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in private.schema_of(op).arguments)


def by_name(op: Op, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call by their names in the op's schema."""
    return dict(zip(argument_names(op), args, strict=False)) | dict(kwargs)


@cache
def returns_only_arguments(op: Op) -> bool:
    """Whether the op mutates its arguments and returns no new tensor."""
    return private.schema_of(op).is_mutable and all(
        result.alias_info for result in private.schema_of(op).returns
    )
