"""`virtual_gpu`, which installs all parts of the virtual GPU and removes them afterwards."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike

import torch

from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import events, private
from ampcheck.integrations import deepspeed, huggingface, triton
from ampcheck.integrations.stand_ins import deepspeed_ops
from ampcheck.virtual import autocast, compiled, fused, graphs, libraries, transfers
from ampcheck.virtual.functions import Functions
from ampcheck.virtual.kernels import Kernels
from ampcheck.virtual.limits import untested_torch
from ampcheck.virtual.queries import Queries
from ampcheck.virtual.real_tensors import bytes_on_real_gpus, move_leftovers_to_real_gpus
from ampcheck.virtual.rules.products import WITH_OUT_DTYPE, product_with_out_dtype
from ampcheck.virtual.state import VirtualGpu

_open: list[VirtualGpu] = []


def active_gpu() -> VirtualGpu | None:
    """Returns the virtual GPU that is open in this process, if there is one."""
    return _open[-1] if _open else None


@contextmanager
def virtual_gpu(profile: Profile | str | PathLike[str], count: int = 1) -> Iterator[VirtualGpu]:
    """Runs CUDA code on the CPU, as `count` GPUs of this profile would run it.

        with ampcheck.virtual_gpu("t4"):
            assert torch.ones(2).cuda().is_cuda

    `profile` is the name of a built-in profile, or the path of a profile's file. torch is left as
    it was found.
    """
    if not isinstance(profile, Profile):
        profile = find_profile(str(profile))
    if profile.is_cpu:
        raise InputError("virtual_gpu needs the profile of a GPU, such as t4, and not cpu.")
    if count < 1:
        raise InputError(f"virtual_gpu needs a count of 1 or more, not {count}.")
    if warning := untested_torch():
        warnings.warn(warning, stacklevel=3)
    outer = active_gpu()
    with _replacing(outer, profile, count) if outer else _opening(profile, count) as gpu:
        yield gpu


@contextmanager
def _opening(profile: Profile, count: int) -> Iterator[VirtualGpu]:
    gpu = VirtualGpu(profile, count)
    gpu.may_meet_real_tensors = bool(bytes_on_real_gpus())

    @contextmanager
    def in_this_thread() -> Iterator[None]:
        with (
            private.including_key(autocast.KEY),
            Kernels(gpu),
            Functions(gpu),
            libraries.scripts_run_op_by_op(),
        ):
            yield

    with gpu.patches as patches:
        # First, because it imports torch._dynamo, which keeps what it finds in torch.cuda.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        compiled.follow_compiled_calls(patches)
        _open.append(gpu)
        patches.callback(_open.pop)
        patches.callback(setattr, gpu, "is_open", False)
        Queries(gpu).install(patches)
        autocast.Autocast(gpu).install(patches)
        fused.install(gpu, patches)
        patches.kernels("CPU", {op: partial(product_with_out_dtype, op) for op in WITH_OUT_DTYPE})
        graphs.install(patches)
        libraries.install(gpu, patches)
        huggingface.install(patches)
        deepspeed.treat_gloo_as_nccl(patches)
        deepspeed_ops.install(patches, refuses_others=True)
        triton.install(gpu, patches)
        transfers.install(gpu, patches)
        events.BACKWARD.subscribe(patches, events.HookOrder.DEVICE, Functions(gpu).during_backward)
        patches.in_new_threads(in_this_thread)
        patches.enter_context(in_this_thread())
        yield gpu


@contextmanager
def _replacing(gpu: VirtualGpu, profile: Profile, count: int) -> Iterator[VirtualGpu]:
    """Handles nesting: the open virtual GPU takes on the inner profile until the block ends."""
    before = gpu.profile, gpu.count, gpu.consulted, gpu.is_in_a_check
    gpu.profile, gpu.consulted, gpu.is_in_a_check = profile, set(), False
    gpu.resize(count)
    try:
        yield gpu
    finally:
        gpu.profile, gpu.count, gpu.consulted, gpu.is_in_a_check = before


@contextmanager
def open_device(profile: Profile, count: int = 1) -> Iterator[torch.device]:
    """Makes the profile's device the current one: the CPU, a real GPU or a virtual GPU."""
    index = profile.device_index
    if profile.is_cpu:
        yield torch.device("cpu")
    elif not profile.real:
        with virtual_gpu(profile, max(count, index + 1)) as gpu, torch.cuda.device(index):
            gpu.is_in_a_check = True
            yield torch.device("cuda", index)
    elif index == 0 and not torch.cuda.is_initialized():
        # It is current already. CUDA is left for a script to start: until then the script may
        # change CUDA_VISIBLE_DEVICES, and a device mesh chooses the rank's GPU.
        yield torch.device("cuda", index)
    else:
        if active_gpu() is None:
            move_leftovers_to_real_gpus()
        with torch.cuda.device(index):
            yield torch.device("cuda", index)
