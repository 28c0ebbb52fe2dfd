"""Inspectors that add a known rounding error to an FP32 run, to see how much it matters."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import (
    Op,
    argument_names,
    is_view,
    mapped,
    mutates,
    outputs_of,
    overloads,
    pass_on,
    storage_of,
    tensors_in,
)
from ampcheck.hooks.patching import unobserved
from ampcheck.run.watch.choices import has_plain_values
from ampcheck.run.watch.inspection import Inspector

_LAST_BITS = 0b111
_SUMS = overloads(
    "sum mean var var_mean linalg_vector_norm cumsum dot vdot mv addmv mm addmm bmm baddbmm "
    "convolution convolution_backward"
)
_ACTIVATIONS = overloads("tanh.default sigmoid.default _softmax.default _log_softmax.default")
_FROM_THEIR_RESULT = overloads(
    "tanh_backward.default sigmoid_backward.default _softmax_backward_data.default "
    "_log_softmax_backward_data.default"
)


class CoarseFp32(Inspector):
    """Cuts the last three bits off every FP32 result.

    That changes a real value by a millionth. A value that is only FP32's rounding error, such as
    `softmax(x).sum() - 1`, changes entirely.
    """

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = pass_on(op, args, kwargs)
        if is_view(op) or mutates(op) or not (inputs := tensors_in(args)):
            return result
        with unobserved():
            for output in outputs_of(result):
                is_new = not any(storage_of(output) is storage_of(tensor) for tensor in inputs)
                if is_new and output.dtype == torch.float32 and has_plain_values(output):
                    output.view(torch.int32).bitwise_and_(~_LAST_BITS)
        return result

    def wants_update(self, tensors: list[Tensor]) -> bool:
        return False

    def result(self) -> None:
        """The run's values are all that is wanted."""


class ExactSums(Inspector):
    """Computes every sum and product of matrices in float64, and rounds it once.

    A long sum of like signs has an error that is the same from any nearby weights.
    """

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        if op not in _SUMS or dtypes != {torch.float32} or any(map(_is_given, kwargs.values())):
            return pass_on(op, args, kwargs)
        return mapped(Tensor.float, op(*mapped(Tensor.double, args), **kwargs))

    def wants_update(self, tensors: list[Tensor]) -> bool:
        return False

    def result(self) -> None:
        """The run's values are all that is wanted."""


def _is_given(argument: Any) -> bool:
    """Whether a keyword fixes the result's dtype, as `dtype` and `out` do."""
    return isinstance(argument, torch.dtype | Tensor)


class RoundedActivations(Inspector):
    """Rounds the results of tanh, sigmoid and softmax, either at once or for their derivatives.

    Where such a function is flat, its 16-bit result hardly varies, and a derivative like
    1 - tanh**2 has a large relative error. That is so in any 16-bit code.
    """

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in _FROM_THEIR_RESULT:
            self._round(args[argument_names(op).index("output")])
        result = pass_on(op, args, kwargs)
        if op in _ACTIVATIONS and self.given.values["at_once"]:
            self._round(result)
        return result

    def _round(self, tensor: Tensor) -> None:
        with unobserved():
            tensor.copy_(tensor.to(getattr(torch, self.given.values["dtype"])))

    def result(self) -> None:
        """The run's values are all that is wanted."""
