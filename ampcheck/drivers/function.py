"""Runs one call of a function or a layer, forward and backward, as a run of a single step.

The call's floating-point inputs are recorded as if they were weights. So the watcher observes
their gradients, and a control perturbs them, with no code that is special to functions.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ampcheck.drivers.runner import Runner
from ampcheck.errors import InputError
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.isolation import seed_everything
from ampcheck.hooks.ops import mapped
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, call_case
from ampcheck.run.batches import map_batch
from ampcheck.run.observations import named_tensors
from ampcheck.run.plan import Plan
from ampcheck.run.precision import dtype_of
from ampcheck.run.record import Run, SiteKind
from ampcheck.run.watch.watcher import Watcher
from ampcheck.virtual.gpu import open_device

_SEED = 0
_AT_THE_CALL = (SiteKind.MODEL_MADE, SiteKind.OPTIMIZER_MADE, SiteKind.FORWARD, SiteKind.BACKWARD)
"""What a training loop does in lines of its own, and a check of a call in the line that asks."""
_CASTS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}
"""A module's methods. Unlike `to`, they leave its complex tensors alone."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """A function with its arguments, and with every tensor and module that they can reach."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    site: Site
    """The user's line that asked for the check."""
    tensors: Mapping[str, Tensor]
    """By the names that messages use. A module's own tensors are not among them."""
    modules: Mapping[str, nn.Module]
    """The module that is being checked, if there is one, has the name ""."""
    rewind: Callable[[], None]
    """Puts the function's own random generators back in the state that they had at first."""
    has_captured: bool
    """Whether a function reaches some of these through its closure or its globals."""
    has_gradients: bool = True
    constants: frozenset[str] = frozenset()
    """The floating-point tensors whose gradients are not asked for."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """The values that the runs give to each floating-point tensor, in FP32."""

    def with_inputs_rounded_to(self, dtype: torch.dtype) -> Self:
        """A reference that gets the mode's rounded inputs blames the function only for its own
        errors."""
        floating = {name: each for name, each in self.tensors.items() if each.is_floating_point()}
        inputs = {name: each.detach().to(dtype).float() for name, each in floating.items()}
        return replace(self, inputs=inputs)


class OpenDevice:
    """A device that stays open for all runs of a call, since opening it costs more than a run.

    A virtual GPU works through torch's modes, which would also slow down the comparisons between
    the runs. So inside `with OpenDevice(profile)`, the modes are active only during `in_use`.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile, self._stack = profile, ExitStack()

    def __enter__(self) -> Self:
        self._device = self._stack.enter_context(open_device(self._profile))
        self._lift_modes()
        self._stack.callback(self._restore_modes)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

    @contextmanager
    def in_use(self) -> Iterator[torch.device]:
        self._restore_modes()
        try:
            yield self._device
        finally:
            self._lift_modes()

    def _lift_modes(self) -> None:
        self._functions = [
            private.pop_function_mode() for _ in range(private.count_function_modes())
        ]
        self._kernels = [private.pop_dispatch_mode() for _ in range(private.count_dispatch_modes())]

    def _restore_modes(self) -> None:
        for mode in reversed(self._functions):
            private.push_function_mode(mode)
        for mode in reversed(self._kernels):
            private.push_dispatch_mode(mode)


class CallRunner(Runner):
    """Makes each run of one call once.

    Such a run takes milliseconds and is never timed. So unlike a case's, it needs no temporary
    folder and no lock on the GPU.
    """

    def __init__(self, call: Call, device: OpenDevice) -> None:
        self.call, self._device = call, device
        self._made, self._in_any_dtype = {}, []

    def _make(self, profile: Profile, plan: Plan, purpose: str) -> Run:
        with self._device.in_use() as device:
            return _run(self.call, plan, device)


def _run(call: Call, plan: Plan, device: torch.device) -> Run:
    # A call has no logs, training state or coverage, so the watcher need not look for any. Only
    # diagnosis uses the values that leave torch, to follow an output through `item` or NumPy.
    lean = replace(plan, has_reference=bool(plan.inspection), restarts_after_skips=False)
    watcher = Watcher(lean, _SEED, device, Path())
    watcher.run.is_call = True
    watcher.run.sites |= dict.fromkeys(_AT_THE_CALL, call.site)
    with warnings.catch_warnings(action="ignore"), watcher.watching():
        model = _CallAsModel(call, plan.mode, device)
        watcher.begin(model)
        seed_everything(_SEED)
        call.rewind()
        dtype = dtype_of(plan.mode) if plan.mode.autocast else None
        with (
            torch.set_grad_enabled(call.has_gradients),
            torch.autocast(device.type, dtype, enabled=plan.mode.autocast),
        ):
            outputs = model()
        # The watcher records the gradients that an optimizer is given.
        if (leaves := _backward(model, outputs)) and not watcher.run.overflowed_steps:
            _NoUpdate(leaves, {}).step()
        # An empty tensor has no values to compare, but it has a shape.
        watcher.end_inference(map_batch(lambda t: t if t.numel() else list(t.shape), outputs))
    if any(values.isnan().any() for values in call.inputs.values()):
        watcher.run.not_finite = None  # Missing labels may show in the result, as they do in FP32.
    watcher.run.plan = plan
    return watcher.run


class _CallAsModel(nn.Module):
    """A model whose parameters are copies of a call's inputs, and whose forward pass is the call.

    Its submodules are copies of the call's modules.
    """

    def __init__(self, call: Call, mode: Mode, device: torch.device) -> None:
        super().__init__()
        self._call, self._device = call, device
        self._copies = _Copies()
        dtype = dtype_of(mode) if mode.casts_model else torch.float32
        parameters, buffers = private.tensor_tables(self)
        children = {}
        for name, original in call.modules.items():
            module = self._copies.add_module(original, device, dtype)
            if name:
                children[name] = module
            else:  # Its weights and submodules keep the names by which the user knows them.
                children |= dict(module.named_children())
                parameters |= dict(module.named_parameters(recurse=False))
                buffers |= dict(module.named_buffers(recurse=False))
        private.set_children(self, children)
        for name, values in call.inputs.items():
            copied = values.to(device, dtype, copy=True)
            parameters[name] = nn.Parameter(copied, requires_grad=name not in call.constants)

    def forward(self) -> Any:
        call, (parameters, _) = self._call, private.tensor_tables(self)
        for name, tensor in call.tensors.items():
            # A further copy, because the function may change it in place, which a leaf forbids.
            source = parameters[name] if name in parameters else tensor.detach()
            self._copies.add(tensor, source.to(self._device, copy=True))
        function, args, kwargs = self._copies.of((call.function, call.args, call.kwargs))
        with self._copies.in_place_of_originals(call.has_captured):
            return call_case(_caller_at(call.site), partial(function, *args, **kwargs))


def _caller_at(site: Site) -> Callable[[Callable[[], Any]], Any]:
    """Returns a function that calls its argument, in a frame that shows as the user's line.

    A function of torch's has no Python line of its own. This gives its ops one to be blamed on.
    """
    code = (lambda function: function()).__code__
    if site.file and site.line:
        code = code.replace(co_filename=site.file, co_firstlineno=site.line)
    return FunctionType(code, globals())


class _Copies(TorchFunctionMode):
    """The copies of the user's objects on which one run works.

    `deepcopy` puts them into the arguments. It does not enter a function's closure or globals, so
    while such a function runs, this mode swaps each original that reaches torch for its copy.
    """

    def __init__(self) -> None:
        super().__init__()
        self._memo: dict[int, Any] = {}

    def add(self, original: Any, copied: Any) -> None:
        self._memo[id(original)] = copied

    def add_module(self, original: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
        module = self.of(original).to(device)
        with unobserved():
            tensors = [*module.parameters(), *module.buffers()]
            needs_cast = any(each.is_floating_point() and each.dtype != dtype for each in tensors)
        if needs_cast:
            getattr(module, _CASTS[dtype])()
        # `Module.to` changes a parameter in place, but replaces a buffer by a new tensor.
        for before, after in zip(original.buffers(), module.buffers(), strict=True):
            self.add(before, after)
        return module

    def of(self, value: Any) -> Any:
        try:
            with unobserved():
                return copy.deepcopy(value, self._memo)
        except Exception as error:
            raise InputError(
                "The function or an argument cannot be copied, and each run needs its own copy: "
                f"{type(error).__name__}: {error}"
            ) from error

    @contextmanager
    def in_place_of_originals(self, is_needed: bool) -> Iterator[None]:
        with Patches() as patches:
            if is_needed:
                patches.enter_context(self)
                events.MODULE_CALLED.subscribe(patches, HookOrder.STEPS, self._call_module)
            yield

    def _swapped(self, value: Any) -> Any:
        return self._memo.get(id(value), value)

    def _call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return original(self._swapped(module), *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*mapped(self._swapped, args), **mapped(self._swapped, kwargs or {}))


def _backward(model: nn.Module, outputs: Any) -> list[nn.Parameter]:
    """Computes the gradients, and returns the parameters for which it asked."""
    # By name, so that two functions get the same gradients for a dict in any order.
    named = sorted(named_tensors(outputs, enters_objects=True), key=lambda pair: pair[0])
    results = dict.fromkeys(tensor for _, tensor in named)
    roots = [tensor for tensor in results if tensor.requires_grad]
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not (roots and leaves):
        return []
    generator = private.Generator().manual_seed(_SEED)
    gradients = [_gradient_for(root, generator) for root in roots]
    call_case(partial(torch.autograd.backward, roots, gradients, inputs=leaves))
    return leaves


def _gradient_for(output: Tensor, generator: Any) -> Tensor:
    """A scalar is a loss, whose gradient is 1. Any other output gets a random gradient near 1 in
    size, since a gradient of all ones would vanish in a softmax or a normalisation."""
    if output.numel() == 1:
        return torch.ones_like(output)
    with unobserved():
        draws = torch.empty(output.shape, device="cpu").uniform_(-0.5, 0.5, generator=generator)
        values = (2 * draws + draws.sign() / 2).bfloat16()  # Every mode can hold these exactly.
    return values.to(output.device, output.dtype)


class _NoUpdate(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Leaves the parameters as they are."""
