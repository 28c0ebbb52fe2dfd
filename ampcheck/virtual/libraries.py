"""Keeps other libraries, and TorchScript, from reaching past the virtual GPU."""

import inspect
import sys
from contextlib import AbstractContextManager
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import tensors_in
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_users
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.placement import CPU, place_of
from ampcheck.virtual.state import VirtualGpu

# DeepSpeed would run, but with master weights and a loss scale of its own that no check can see.
_ENGINES = {"deepspeed.runtime.": "DeepSpeed", "transformer_engine.": "Transformer Engine"}
_CUDA_VERSION = "13.0"
"""That of the recorded GPU."""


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
    patches.wrap(nn.Module, "__init__", _refuse_engines)
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_the_cpu_alone)
    for kind in torch.ScriptFunction, torch.ScriptMethod:
        patches.wrap(kind, "__call__", partial(_run_script, gpu))


def engine_of(module: nn.Module) -> str | None:
    """Importing these libraries is harmless, and others do so. Building their modules is use."""
    origin = type(module).__module__
    return next((name for prefix, name in _ENGINES.items() if origin.startswith(prefix)), None)


def _refuse_engines(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    if engine := engine_of(module):
        raise NotSimulated(engine)
    original(module, *args, **kwargs)


def _cuda_version(name: str) -> str | None:
    """What `torch.version.cuda` is on torch's CPU build. Code asks before it allows bf16 or FP8.

    torch itself gets None, and so does a library that is being imported, since either would go on
    to load CUDA's own libraries. transformers is an exception: it only remembers the answer.
    """
    if name != "cuda":
        raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
    caller = sys._getframe(1)
    package = _package_of(caller)
    if package == "transformers" or is_users(caller.f_code.co_filename):
        return _CUDA_VERSION
    bodies = (frame for frame, _ in walk_stack(caller) if frame.f_code.co_name == "<module>")
    is_being_imported = any(_package_of(body) == package for body in bodies)
    return None if is_being_imported or package in ("torch", "ampcheck") else _CUDA_VERSION


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _profile_the_cpu_alone(original: Any, *args: Any, **options: Any) -> None:
    """With no driver, the profiler's CUDA events fail for every op, each with a C++ backtrace."""
    options.pop("use_cuda", None)
    original(*args, **options | {"use_device": None, "use_cpu": True})


def scripts_run_op_by_op() -> AbstractContextManager[None]:
    """TorchScript's optimiser would fuse ops and resolve autocast as for CPU tensors."""
    return torch.jit.optimized_execution(False)


def _run_script(gpu: VirtualGpu, original: Any, script: Any, *args: Any, **kwargs: Any) -> Any:
    """Scripted code sees `x.device` as the CPU, so what it makes goes where its arguments are."""
    places = map(place_of, tensors_in([*args, *kwargs.values()]))
    with Patches() as patches:
        patches.callback(setattr, gpu.context, "call", gpu.context.call)
        gpu.context.call = max(places, default=CPU)
        return original(script, *args, **kwargs)
