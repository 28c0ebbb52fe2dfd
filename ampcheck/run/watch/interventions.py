"""Deliberate changes to a run: a control's noise, injected overflows, and lines kept in FP32."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.isolation import derived_seed
from ampcheck.hooks.ops import (
    HALF,
    Op,
    OpMode,
    aten,
    current_node,
    in_backward,
    is_capturing,
    is_pointwise,
    is_view,
    last_node_number,
    mapped,
    mutates,
    tensors_in,
    widened,
)
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import norms, total
from ampcheck.hooks.switches import without_tf32
from ampcheck.run.plan import Plan
from ampcheck.run.watch.state import RunState
from ampcheck.run.weights import local
from ampcheck.virtual.arithmetic import CONVOLUTIONS, MATMULS, MAY_USE_TF32


class OverflowInjector:
    """Injects a plan's overflows into the gradients, and tracks whether they are still there."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self._reached: set[tuple[str, int]] = set()
        self._overflowed: set[str] = set()

    def hook(self) -> None:
        """Registers hooks that inject the overflows during the backward pass.

        Clipping and DistributedDataParallel then see them as they would see a real overflow.
        """
        state = self.state
        for name in {overflow.parameter for overflow in state.plan.overflows}:
            # A frozen weight cannot take a hook. `inject_where_missed` handles it later.
            if name in state.tensors.keys() - state.shards and state.tensors[name].requires_grad:
                register = state.tensors[name].register_post_accumulate_grad_hook
                state.patches.enter_context(register(partial(self._inject, name)))

    def inject_in_shards(self) -> None:
        """Injects overflows into sharded gradients. Call it after backward has reduced them."""
        state = self.state
        for name in {overflow.parameter for overflow in state.plan.overflows} & state.shards.keys():
            if state.tensors[name].grad is not None:
                self._inject(name, state.tensors[name])

    def inject_where_missed(self, gradients: Mapping[str, Tensor]) -> None:
        """Injects into gradients that no hook saw: those assigned by hand, or outside the model."""
        for name in gradients:
            if (name, self.state.step) not in self._reached:
                self._inject(name, self.state.tensors[name])

    def _inject(self, name: str, parameter: Tensor) -> None:
        state = self.state
        due = [o for o in state.plan.overflows if (o.parameter, o.step) == (name, state.step)]
        latest = state.latest_updates.values()
        # After this step's update, a new gradient belongs to the next update.
        if not due or any(u.step == state.step and name in u.parameters for u in latest):
            return
        if is_capturing():
            return  # A replay runs no hook, so `inject_where_missed` has to do it.
        self._reached.add((name, state.step))
        # Whichever rank overflows, after the reduction only the element's owner holds it.
        if name in state.shards and not state.shards[name].has_first_element:
            return
        # After DistributedDataParallel has averaged, one rank's overflow would be on all ranks.
        for overflow in due:
            if overflow.rank in (None, state.rank) or not in_backward():
                with unobserved():
                    gradient: Any = parameter.grad
                    values = private.sparse_values(gradient) if gradient.is_sparse else gradient
                    values = local(values)
                    values[(0,) * values.dim()] = float(overflow.value)
                self._overflowed.add(name)

    def is_in(self, gradients: Mapping[str, Tensor]) -> bool:
        """Whether any of these gradients still holds an injected overflow."""
        # `!= 0` also holds for NaN. A gradient that was zeroed no longer has the overflow.
        overflowed = [gradients[name] for name in self._overflowed & gradients.keys()]
        return any(size != 0 for size in norms(overflowed))

    def forget(self, gradients: Mapping[str, Tensor]) -> None:
        self._overflowed -= gradients.keys()

    def forget_what_was_cleared(self) -> None:
        for name in list(self._overflowed):
            gradient = self.state.tensors[name].grad
            if gradient is None or math.isfinite(total(gradient)):
                self._overflowed.remove(name)


def inject_before_reduction(state: RunState, weight: Tensor, gradient: Tensor) -> Tensor | None:
    """A gradient hook for an engine, which reduces and checks gradients as soon as they arrive.

    `weight` is the tensor by which the run knows the parameter.
    """
    place = state.step, state.tensor_names.get(id(weight))
    values = [
        overflow.value
        for overflow in state.plan.overflows
        if (overflow.step, overflow.parameter) == place and overflow.rank in (None, state.rank)
    ]
    values += ["inf" for step, *_ in state.plan.forced_skips if step == state.step]
    if not values:
        return None
    gradient = gradient.clone()
    gradient[(0,) * gradient.dim()] = float(values[0])
    return gradient


def prepare(model: nn.Module, state: RunState, seed: int, buffers: set[str]) -> None:
    """Changes the model as the plan asks, before its first step."""
    plan = state.plan
    parameters = {n: tensor for n, tensor in state.tensors.items() if n not in buffers}
    if plan.perturbation:
        seed = derived_seed(seed, "control", plan.repeat)
        _perturb(map(local, parameters.values()), plan.perturbation, seed)
        if plan.mode.epsilon < plan.perturbation:  # A retry in the mode itself already rounds.
            _round_at_layers(model, plan, seed, state.patches)
    if plan.extra_loss_scale != 1:
        for name, parameter in parameters.items():
            if parameter.requires_grad and name not in state.shards:
                parameter.register_hook(lambda gradient: gradient / plan.extra_loss_scale)


def scale_sharded_gradients(state: RunState, factor: float) -> None:
    """Multiplies the sharded gradients by `factor`.

    No hook sees a shard's gradient arrive, so the whole gradient is scaled before and after
    backward.
    """
    with unobserved():
        for name in state.shards if factor != 1 else ():
            if (gradient := state.tensors[name].grad) is not None:
                local(gradient).mul_(factor)


def _perturb(parameters: Iterable[Tensor], size: float, seed: int) -> None:
    """Multiplies each weight by a random factor within `size` of 1."""
    generator = private.Generator().manual_seed(seed)
    with unobserved():
        for parameter in parameters:
            factors = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            factors.uniform_(1 - size, 1 + size, generator=generator)
            parameter.mul_(factors.to(parameter.device))


def _round_at_layers(model: nn.Module, plan: Plan, seed: int, patches: Patches) -> None:
    """Rounds the gradient that reaches each layer, as coarsely as the mode would.

    A weight's gradient is a sum whose terms may cancel while their rounding errors do not. The same
    is true of a logged difference of two outputs, so a plan can have the outputs rounded too.
    """
    # Each control uses a different grid, so that its rounding errors differ.
    rounded = partial(_rounded, plan.perturbation, Random(seed).uniform(1, 2))

    def after_forward(module: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor) and output.dtype == torch.float32:
            if output.requires_grad:
                output.register_hook(rounded)
            if plan.rounds_outputs:
                return rounded(output)
        return None

    for module in model.modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        # Under FSDP1 the weight is a view of a flat parameter.
        has_weights |= isinstance(vars(module).get("weight"), Tensor)
        if has_weights and not isinstance(module, torch.jit.ScriptModule):
            patches.enter_context(module.register_forward_hook(after_forward))


def _rounded(size: float, grid: float, values: Tensor | None) -> Tensor | None:
    """Rounds values to the relative precision `size`, keeping FP32's range (Veltkamp splitting)."""
    with private.no_function_modes():  # Otherwise this hook would count as the user's code.
        if values is None or values.layout != torch.strided:
            return None
        exact = values.detach() * grid
        stretched = exact * (size * 2.0**24 + 1)
        error = (stretched - (stretched - exact) - exact) / grid
        return values + error.nan_to_num(0, 0, 0)


class KeepSites(OpMode):
    """Computes the plan's lines in FP32, as if the user had removed every rounding from them."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        self._state = state
        self._kept_nodes: set[int] = set()

    def _is_kept(self, site: Site) -> bool:
        sites = self._state.plan.lines_in_fp32
        return site in sites or (site.module is not None and Site(module=site.module) in sites)

    def _is_kept_product(self) -> bool:
        """No dtype carries a matmul's precision to its backward pass, so its node is noted."""
        if (node := current_node()) is not None and not torch.is_grad_enabled():
            return private.node_number(node) in self._kept_nodes
        if is_kept := self._is_kept(self._state.site().plain):
            self._kept_nodes.add(last_node_number())
        return is_kept

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        half = next((dtype for dtype in (*dtypes, kwargs.get("dtype")) if dtype in HALF), None)
        if half is None and op in MAY_USE_TF32 and self._is_kept_product():
            with without_tf32():
                return op(*args, **kwargs)
        if half is None or is_view(op):
            return op(*args, **kwargs)
        is_kept = not in_backward() and self._is_kept(self._state.site().plain)
        # A kept line returns FP32 tensors to later ops that expect 16 bits.
        is_mixed = torch.float32 in dtypes and half in dtypes and not is_pointwise(op)
        if not (is_kept or is_mixed):
            return op(*args, **kwargs)
        if mutates(op):
            dtype = tensors_in(args)[0].dtype
            others = mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, args[1:])
            return op(args[0], *others, **kwargs)
        if is_kept and kwargs.get("dtype") in HALF:
            kwargs = {**kwargs, "dtype": torch.float32}
        if op is aten._softmax.default or op is aten._log_softmax.default:
            args = (*args[:2], False)  # CUDA's `half_to_float` is for 16-bit inputs only.
        result = op(*mapped(widened, args), **kwargs)
        is_rounded = op in MATMULS | CONVOLUTIONS and not is_kept and not in_backward()
        return result.to(half) if is_rounded else result
