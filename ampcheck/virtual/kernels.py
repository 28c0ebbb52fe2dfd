"""The kernel side of the virtual GPU, through which every aten op passes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.float8 import PRODUCTS
from ampcheck.hooks.ops import (
    PLAIN_VIEWS,
    Op,
    OpMode,
    aten,
    by_name,
    in_backward,
    is_composite,
    makes_new_tensors,
    outputs_of,
    pass_on,
    tensors_in,
)
from ampcheck.virtual import compiled, fused, rules
from ampcheck.virtual.autocast import ENDS_IN_A_MATMUL
from ampcheck.virtual.limits import NotSimulated, refuse_nested
from ampcheck.virtual.memory import bytes_refused_by_host, bytes_requested
from ampcheck.virtual.placement import CPU, check_mix, place_of
from ampcheck.virtual.rules.float8 import has_block_scales
from ampcheck.virtual.state import VirtualGpu

_CPU_DEVICE = torch.device("cpu")
_LIFT = aten.lift_fresh.default
_PACK = aten._pack_padded_sequence.default
_DISTANCES = aten._euclidean_dist.default
_DROPOUT = aten.native_dropout.default


class Kernels(OpMode):
    """A dispatch mode that takes the place of CUDA's kernels.

    It refuses an op whose inputs are on different devices, computes the op by CUDA's rules, and
    marks the results as being on the same virtual GPU as the inputs.
    """

    def __init__(self, gpu: VirtualGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gpu = self.gpu
        if not gpu.is_open:
            return op(*args, **kwargs)
        if op in PLAIN_VIEWS and args[0].layout == torch.strided and not args[0].is_nested:
            gpu.context.last = place_of(args[0])  # Its result shares the storage, and so the place.
            return pass_on(op, args, kwargs)
        tensors = tensors_in(args) + tensors_in(kwargs.values()) if kwargs else tensors_in(args)
        refuse_nested(tensors)
        if is_composite(op):
            with self:
                return fused.run_composite(gpu, op, *args, **kwargs)
        place = self._place(op, args, tensors)
        if kwargs.get("pin_memory"):  # From a hook inside an op, where `Functions` cannot see it.
            kwargs = {**kwargs, "pin_memory": False}
        device = kwargs.get("device")
        if device is not None and device.type != "cpu":
            if device.type != "cuda":
                return op(*args, **kwargs)
            place, kwargs = gpu.place_named(device) or 0, {**kwargs, "device": _CPU_DEVICE}
        if place == CPU:
            return op(*args, **kwargs)
        if gpu.is_in_a_check:
            result = self._compute(op, args, kwargs, tensors)
        else:
            result = self._compute_if_it_fits(op, args, kwargs, tensors, place)
        if op in ENDS_IN_A_MATMUL and gpu.context.matmul_dtype is not None:
            result = result.to(gpu.context.matmul_dtype)
        if makes_new_tensors(op):
            self._put_results(op, args, result, place)
        return result

    def run_higher_order(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.gpu.is_open and any(place_of(tensor) != CPU for tensor in tensors_in(args)):
            raise NotSimulated(f"the operator {op.__name__}")
        return op(*args, **kwargs)

    def _place(self, op: Op, args: tuple[Any, ...], tensors: list[Tensor]) -> int:
        context = self.gpu.context
        if context.call is not None and (context.forced or not tensors or op is _LIFT):
            return context.call
        if not tensors:
            return context.last if in_backward() else CPU
        places = set(map(place_of, tensors))
        context.last = place = max(places)
        if len(places) > 1 and context.checked:
            check_mix(op, args, tensors, place)
        return place

    def _compute_if_it_fits(
        self, op: Op, args: Any, kwargs: Any, tensors: list[Tensor], place: int
    ) -> Any:
        # Results are counted once they exist. A factory is refused beforehand, because tests ask
        # one for more than the card has on purpose, and filling that could exhaust the host.
        if size := bytes_requested(op, args, kwargs):
            self.gpu.require_room(size, place)
        try:
            return self._compute(op, args, kwargs, tensors)
        except RuntimeError as error:
            if (refused := bytes_refused_by_host(error)) is None:
                raise
            self.gpu.require_room(refused, place)
            raise NotSimulated("a tensor that is too large for this machine's memory") from error

    def _compute(self, op: Op, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if not self.gpu.rounds:
            if op in PRODUCTS and has_block_scales(by_name(op, args, kwargs)):
                raise NotSimulated("the time and memory of the MX and NVFP4 formats")
            return pass_on(op, args, kwargs)
        if op is _DROPOUT:
            return fused.native_dropout(*args, **kwargs)
        if op is _DISTANCES:  # Its kernel is a recipe with a matmul, which may use TF32.
            with self:
                return private.run_shared_kernel(op, *args)
        if region := compiled.compiled_region():
            eagerly = partial(rules.run_as_cuda, self.gpu, op, args, kwargs, tensors)
            return compiled.run_compiled(region, op, args, kwargs, eagerly)
        return rules.run_as_cuda(self.gpu, op, args, kwargs, tensors)

    def _put_results(self, op: Op, args: Any, result: Any, place: int) -> None:
        outputs = outputs_of(result)
        if op is _PACK:
            del outputs[1]  # Batch sizes stay on the CPU.
        if len(outputs) > 1 and op.__name__.startswith("_foreach"):
            sources = next(value for value in args if isinstance(value, list))
            for source, output in zip(sources, outputs, strict=True):
                self.gpu.put(output, place_of(source))
            return
        for output in outputs:
            self.gpu.put(output, place)
