"""Makes the user's autocast regions, FSDP policies, scalers and TF32 settings follow a mode."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler

from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.imports import after_import
from ampcheck.hooks.ops import HALF, dtype_name, in_backward
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.private import cpu_has_bf16
from ampcheck.hooks.sites import Site, user_site
from ampcheck.hooks.switches import restoring_tf32, set_tf32
from ampcheck.hooks.tags import Tag
from ampcheck.hooks.widening import keep_everything_fp32
from ampcheck.integrations.deepspeed import COLLECTIVES_MODULE
from ampcheck.integrations.fsdp import Policies, Sharding
from ampcheck.integrations.stand_ins import packages
from ampcheck.integrations.torchao import keep_block_formats_wide, use_float8_layers
from ampcheck.run.block_layers import use_block_scaled_layers
from ampcheck.run.record import Region
from ampcheck.run.shown_dtypes import show_asked_dtypes
from ampcheck.virtual.autocast import cache_keeps_gradients
from ampcheck.virtual.limits import unsimulated_feature


class WrittenForCuda(RuntimeError):
    """Raised when the code enables CUDA autocast on the `cpu` profile."""

    def __init__(self) -> None:
        super().__init__("The step is written for CUDA.")


def written_for_cuda(error: BaseException) -> bool:
    """Whether an error on the `cpu` profile only means that the code needs a GPU."""
    mixes_devices = "cuda:" in str(error) or "torch.cuda." in str(error)
    causes = (error, error.__cause__)
    return (
        any(isinstance(each, WrittenForCuda) for each in causes)
        or mixes_devices
        or bool(unsimulated_feature(error))
    )


def dtype_of(mode: Mode) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, mode.dtype)
    return dtype


@dataclass
class Regions:
    """Makes each autocast region follow the mode, and records how the user wrote it."""

    mode: Mode
    device_type: str
    imposes_dtype: bool
    seen: dict[Region, Site] = field(default_factory=dict)
    open: dict[int, list[bool]] = field(default_factory=dict)
    """For each thread, a stack that says whether each open region is an enabled 16-bit one."""
    main_thread: int = field(default_factory=threading.get_ident)
    main_dtype: torch.dtype | None = None
    """The dtype of the main thread's latest outermost region."""
    sharding: Sharding = field(default_factory=Sharding)
    block_scaling: Site | None = None
    """The first layer that the mode made multiply in a block-scaled format."""
    _as_written: list[torch.dtype | None] = field(default_factory=list)
    """The dtype that the code gave each open region of the main thread, or None if disabled."""

    def written_dtype(self) -> torch.dtype | None:
        """Returns the dtype in which the code expects the main thread's matmuls to run."""
        return self._as_written[-1] if self._as_written else None

    @property
    def main_thread_is_inside(self) -> bool:
        return any(self.open.get(self.main_thread, ())[-1:])

    def create(self, original: Any, region: Any, device_type: Any, *args: Any, **kw: Any) -> None:
        enabled = args[1] if len(args) > 1 else kw.get("enabled", True)
        if device_type == "cuda" and self.device_type == "cpu" and enabled:
            raise WrittenForCuda
        original(region, device_type, *args, **kw)

    def enter(self, original: Any, region: Any) -> Any:
        stack = self.open.setdefault(threading.get_ident(), [])
        written_dtype, was_enabled = region.fast_dtype, private.is_enabled(region)
        is_16_bit = was_enabled and region.fast_dtype in HALF
        is_ours = is_16_bit and region.device == self.device_type
        in_thread = threading.get_ident() != self.main_thread
        # Backward and DataParallel's threads reopen an existing region, so theirs count as nested.
        outermost = not any(stack) and not in_backward() and not in_thread
        self._note(region, in_thread, outermost)
        if is_16_bit and not self.mode.autocast:
            private.set_enabled(region, False)
        elif is_ours and outermost and self.imposes_dtype:
            region.fast_dtype = dtype_of(self.mode)
        if is_ours and outermost:
            self.main_dtype = region.fast_dtype
        if not in_thread:
            self._as_written.append(written_dtype if is_ours else None)
        stack.append(is_ours and private.is_enabled(region))
        try:
            return original(region)
        finally:
            region.fast_dtype = written_dtype
            private.set_enabled(region, was_enabled)

    def exit(self, original: Any, region: Any, *exception: Any) -> Any:
        if stack := self.open.get(threading.get_ident()):
            stack.pop()
        if threading.get_ident() == self.main_thread and self._as_written:
            self._as_written.pop()
        return original(region, *exception)

    def note_block_scaling(self) -> None:
        self.block_scaling = self.block_scaling or user_site()

    def note_policy(self, dtype: torch.dtype) -> None:
        """Records an FSDP policy with a 16-bit `param_dtype` as a region around the whole model."""
        described = Region(
            device_type=self.device_type,
            dtype=dtype_name(dtype),
            enabled=True,
            in_thread=False,
            outermost=True,
        )
        self.seen.setdefault(described, user_site())

    def _note(self, region: Any, in_thread: bool, outermost: bool) -> None:
        described = Region(
            device_type=region.device,
            dtype=dtype_name(region.fast_dtype),
            enabled=private.is_enabled(region),
            in_thread=in_thread,
            outermost=outermost,
        )
        if described not in self.seen:
            self.seen[described] = user_site()


_WAS_ENABLED = Tag[bool]("was_enabled")


def _made_disabled(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    _WAS_ENABLED.set(scaler, scaler.is_enabled())
    private.set_enabled(scaler, False)


def _with_unit_scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
    if _WAS_ENABLED.get(scaler) and not scaler.is_enabled() and isinstance(outputs, torch.Tensor):
        private.show_unit_scale(scaler, outputs.device)
    return original(scaler, outputs)


def _usual_state(original: Any, scaler: GradScaler) -> dict[str, Any]:
    """A disabled scaler's state is empty, but code that enabled it may read its scale there."""
    if scaler.is_enabled() or not _WAS_ENABLED.get(scaler):
        return dict(original(scaler))
    enabled = copy(scaler)
    private.set_enabled(enabled, True)
    return {**original(enabled), "scale": scaler.get_scale()}


def _without_onednn(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls an LSTM with oneDNN disabled.

    CPU autocast passes a bf16 LSTM to oneDNN even on processors for which oneDNN has no kernel.
    """
    before = private.get_onednn()
    private.set_onednn(False)
    try:
        return original(*args, **kwargs)
    finally:
        private.set_onednn(before)


def _refuse_deepspeed(patches: Patches, module: Any) -> None:
    """On a CPU it would compile its own collectives, and is not what anyone's cluster runs."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise WrittenForCuda

    patches.set(module.TorchBackend, "__init__", refuse)


def apply_tf32(mode: Mode) -> None:
    """Overrides the user's TF32 settings in `fp32` and `tf32`. Other modes only set defaults."""
    if not mode.is_16_bit and mode != BASELINE:
        set_tf32(mode.tf32_matmul, mode.tf32_convolution)


@contextmanager
def precision(
    mode: Mode,
    device_type: str,
    imposes_dtype: bool = True,
    without_casts: tuple[str, ...] = (),
    widens: bool = True,
    shows_dtypes: bool = False,
) -> Iterator[Regions]:
    """Makes the code inside run in `mode`, and yields a record of its autocast regions.

        with precision(MODES["bf16"], "cuda"):
            with torch.autocast("cuda", torch.float16):  # Runs in bfloat16.
                ...

    Without `imposes_dtype`, regions and FSDP policies keep the dtype that the user wrote.
    `without_casts` names the casts of an FSDP policy to leave in FP32.

    With `widens`, `fp32` and `tf32` also upcast the code's own 16-bit tensors. That takes a
    dispatch mode, which slows every op and stops Dynamo from compiling. With `shows_dtypes`, those
    tensors still seem to have the dtype that the code asked for.
    """
    # Call it now: its first call opens a region, which must not count as the user's.
    cache_keeps_gradients()
    regions = Regions(mode, device_type, imposes_dtype)
    with Patches() as patches:
        patches.enter_context(restoring_tf32())
        set_tf32(mode.tf32_matmul, mode.tf32_convolution)
        events.AUTOCAST_MADE.subscribe(patches, HookOrder.MODE, regions.create)
        events.AUTOCAST_ENTERED.subscribe(patches, HookOrder.MODE, regions.enter)
        events.AUTOCAST_LEFT.subscribe(patches, HookOrder.MODE, regions.exit)
        dtype = dtype_of(mode) if imposes_dtype else None
        Policies(dtype, regions.note_policy, without_casts, regions.sharding).install(patches)
        packages.follow_mode(patches, mode.is_16_bit)
        if not mode.scales_loss:
            events.SCALER_MADE.subscribe(patches, HookOrder.MODE, _made_disabled)
            events.SCALER_SCALES.subscribe(patches, HookOrder.MODE, _with_unit_scale)
            patches.wrap(GradScaler, "state_dict", _usual_state)
        if widens and not mode.is_16_bit and mode != BASELINE:
            keep_everything_fp32(patches, mode.float8_rounding)
            keep_block_formats_wide(patches)
            if shows_dtypes:
                show_asked_dtypes(patches, regions.written_dtype)
        if mode.scales_blocks:
            use_block_scaled_layers(patches, mode, regions.note_block_scaling)
        elif mode.layer_format:
            use_float8_layers(patches, mode)
        if device_type == "cpu":
            after_import(patches, COLLECTIVES_MODULE, partial(_refuse_deepspeed, patches))
        if device_type == "cpu" and mode.is_16_bit and not cpu_has_bf16():
            patches.wrap(*private.LSTM, _without_onednn)
        yield regions
