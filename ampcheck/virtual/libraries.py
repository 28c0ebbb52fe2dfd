"""Keeps other libraries and TorchScript from calling the real CUDA runtime."""

import inspect
import os
import sys
from contextlib import AbstractContextManager
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import storage_of, tensors_in
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_users
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.placement import ALLOCATION, CPU, place_of
from ampcheck.virtual.state import VirtualGpu

_DDP = nn.parallel.DistributedDataParallel.__module__
_CUDA_VERSION = "13.0"
"""The version with which the H200 was recorded."""


def install(gpu: VirtualGpu, patches: Patches) -> None:
    if torch.version.cuda is None:
        patches.set(torch.version, "cuda", None)
        del torch.version.cuda  # Only then does Python ask the module's __getattr__.
        patches.set(torch.version, "__getattr__", _cuda_version)
    patches.set(*private.RAW_STREAM, lambda device: 0)  # bitsandbytes looks it up at import.
    # Both would keep their first answer, for whichever GPU and whoever asks next.
    patches.set(*private.known_devices(), {})
    patches.set(*private.HAS_TRITON, inspect.unwrap(getattr(*private.HAS_TRITON)))
    # Trainer and Lightning prefer Apple's GPU to CUDA where they find both.
    patches.set(torch.backends.mps, "is_available", lambda: False)
    patches.set(torch.mps, "is_available", lambda: False)
    if os.environ.get("DS_ACCELERATOR") == "cpu":  # It is how DeepSpeed installs without a GPU.
        patches.callback(os.environ.update, DS_ACCELERATOR=os.environ.pop("DS_ACCELERATOR"))
    patches.wrap(nn.Module, "__init__", _refuse_engines)
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_the_cpu_alone)
    patches.wrap(*private.MAKE_FAKE, _refuse_fake_weights)
    for kind in torch.ScriptFunction, torch.ScriptMethod:
        patches.wrap(kind, "__call__", partial(_run_script, gpu))


def engine_of(module: nn.Module) -> str | None:
    """Returns the name of the unsupported library that this module comes from, if any.

    Importing such a library is harmless. Only building one of its modules shows that it is in use.
    """
    # It would run, but with kernels and scales of its own that no check can see.
    is_from_it = type(module).__module__.startswith("transformer_engine.")
    return "Transformer Engine" if is_from_it else None


def _refuse_engines(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    if engine := engine_of(module):
        raise NotSimulated(engine)
    original(module, *args, **kwargs)


def _refuse_fake_weights(
    original: Any, converter: Any, fake_mode: Any, t: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Autograd would call the CUDA runtime for such a fake tensor, and abort the process."""
    if t.requires_grad and t.is_cuda and ALLOCATION.get(storage_of(t)):
        raise NotSimulated("tracing with fake CUDA tensors, as torch.export does")
    return original(converter, fake_mode, t, *args, **kwargs)


def _cuda_version(name: str) -> str | None:
    """What `torch.version.cuda` is on torch's CPU build. Code asks before it allows bf16 or FP8.

    torch itself gets None, and so does a library that is being imported, since either would go on
    to load CUDA's own libraries. transformers and DistributedDataParallel load nothing.
    """
    if name != "cuda":
        raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
    caller = sys._getframe(1)
    package = _package_of(caller)
    only_compares = package == "transformers" or caller.f_globals.get("__name__") == _DDP
    if only_compares or is_users(caller.f_code.co_filename):
        return _CUDA_VERSION
    bodies = (frame for frame, _ in walk_stack(caller) if frame.f_code.co_name == "<module>")
    is_being_imported = any(_package_of(body) == package for body in bodies)
    return None if is_being_imported or package in ("torch", "ampcheck") else _CUDA_VERSION


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _profile_the_cpu_alone(original: Any, *args: Any, **options: Any) -> None:
    """Limits the profiler to the CPU. Its CUDA events would print a C++ backtrace for every op."""
    options.pop("use_cuda", None)
    original(*args, **options | {"use_device": None, "use_cpu": True})


def scripts_run_op_by_op() -> AbstractContextManager[None]:
    """Turns off TorchScript's optimiser, which would fuse ops and apply CPU autocast's rules."""
    return torch.jit.optimized_execution(False)


def _run_script(gpu: VirtualGpu, original: Any, script: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a scripted function, and puts the tensors that it makes on its arguments' device.

    Scripted code does not go through the function mode, so it sees `x.device` as the CPU.
    """
    places = map(place_of, tensors_in([*args, *kwargs.values()]))
    with Patches() as patches:
        patches.callback(setattr, gpu.context, "call", gpu.context.call)
        gpu.context.call = max(places, default=CPU)
        return original(script, *args, **kwargs)
