"""Applies the autocast rules that other libraries, such as torchvision, register for their ops."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, mapped, outputs_of, tensors_in


@cache
def has_autocast_rule(op: Any) -> bool:
    if isinstance(op, private.OpOverloadPacket):
        return any(has_autocast_rule(getattr(op, name)) for name in op.overloads())
    return (
        op.namespace != "aten"
        and private.has_kernel(op.name())
        and private.has_kernel_for_key(op.name(), "AutocastCUDA")
    )


class _Probe(private.EagerDispatchMode):
    """Records the dtypes that a library's op receives after autocast has cast its inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: list[torch.dtype] = []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "prim") and not self.dtypes:
            self.dtypes = [tensor.dtype for tensor in tensors_in([*args, *kwargs.values()])]
        return op(*args, **kwargs)


def _ask_the_rule(op: Any, args: Any, kwargs: Any) -> tuple[list[torch.dtype], list[torch.dtype]]:
    """Returns the dtypes that the rule gives to the op's inputs and outputs.

    The rule acts only on CUDA tensors, so the op is called on fake ones.
    """

    def fake(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    probe = _Probe()
    with (
        private.dispatch_modes_set_aside(),
        private.no_function_modes(),
        private.FakeTensorMode(),
        probe,
    ):
        try:
            results = outputs_of(op(*mapped(fake, args), **mapped(fake, kwargs)))
        except Exception:
            # The op has no fake kernel, or a data-dependent shape. Its inputs were seen first.
            results = []
    return probe.dtypes, [result.dtype for result in results]


def run_with_its_rule(op: Any, args: Any, kwargs: Any) -> Any:
    input_dtypes, output_dtypes = _ask_the_rule(op, args, kwargs)
    if len(input_dtypes) != len(tensors_in([*args, *kwargs.values()])):
        return op(*args, **kwargs)
    args, kwargs = mapped(lambda tensor: tensor.to(input_dtypes.pop(0)), (args, kwargs))
    with private.no_autocast():
        result = op(*args, **kwargs)
    return mapped(lambda out: out.to(output_dtypes.pop(0)) if output_dtypes else out, result)
