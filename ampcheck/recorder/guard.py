"""Stops a step that is played inside a job, just before it would do anything not known to be safe.

Safe are ATen's ops on memory that the play has made, and Python that only computes. What the
user's code does to its own global variables cannot be seen, and is the one thing that gets through.
"""

import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

import psutil
import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    Op,
    OpMode,
    is_view,
    mutates,
    outputs_of,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.recorder.copies import OWNER, ModelCopier
from ampcheck.recorder.tape import CannotRepeat, RandomState

_SHARE_OF_FREE_MEMORY = 0.5
_TORCHS_OPS = ("aten", "prim", "profiler")
_COMPUTING = frozenset(
    [
        "builtins",
        "torch",
        "numpy",
        "math",
        "cmath",
        "itertools",
        "collections",
        "functools",
        "operator",
        "re",
        "sys",
        "time",
        "thread",
        "abc",
        "warnings",
        "weakref",
        "contextvars",
        "random",
        "bisect",
        "heapq",
        "typing",
        "sre",
    ]
)
"""The packages whose native functions may be called."""
_QUERIES = ("is_", "get_rank", "get_world_size", "_get_default_group", "_rank_not_in_group")
"""What may be called in torch.distributed. The rest may talk to other ranks, or prepare to."""
_TRUSTED = ("torch", "ampcheck")


class _Stop(BaseException):
    """It is no `Exception`, so that the user's `except Exception` lets it pass."""


class _Allowance:
    """The memory that a play may still take.

    It is apart from the `Guard`, which a storage's finalizer would keep alive with the whole copy.
    """

    def __init__(self, bytes_left: float) -> None:
        self.bytes_left = bytes_left

    def release(self, size: int) -> None:
        self.bytes_left += size


class Guard(OpMode):
    """Holds one play of a step to what is safe.

    with Guard(copier, device).watching():
        copier.module(model)(batch)  # Raises CannotRepeat before an unsafe op or call.
    """

    def __init__(self, copier: ModelCopier, device: torch.device) -> None:
        super().__init__()
        self._copier = copier
        self._allowance = _Allowance(_SHARE_OF_FREE_MEMORY * _free_bytes(device))
        self._reason: str | None = None
        self._restoring = ExitStack()
        """Puts back the generators, which belong to no tensor and cannot be copied."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        if private.has_global_module_hooks():
            raise CannotRepeat("the job has hooks on all modules")
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(RandomState().restore)
            stack.enter_context(self._restoring)
            # Backward then runs in this thread, where its calls can be seen.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self)
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._before_call)
            with suppress(_Stop):
                yield
        if self._reason is not None:
            raise CannotRepeat(self._reason)

    def _stop(self, reason: str) -> NoReturn:
        self._reason = self._reason or reason
        raise _Stop

    def _before_call(self, frame: FrameType, event: str, function: Any) -> None:
        module = frame.f_globals.get("__name__") or ""
        if event == "call" and module.startswith("torch.distributed"):
            caller = frame.f_back.f_globals.get("__name__") if frame.f_back else ""
            is_inner = str(caller).startswith("torch.distributed")
            if not (is_inner or frame.f_code.co_name.startswith(_QUERIES)):
                self._stop("its model may talk to other ranks")
        elif event == "c_call" and not module.startswith(_TRUSTED):
            is_computing = _package_of(function).lstrip("_") in _COMPUTING
            if function in (print, input) or not (is_computing or _only_parses_a_path(function)):
                self._stop(f"it calls {function.__qualname__}, which may not be safe to repeat")

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._reason is not None or op.namespace not in _TORCHS_OPS:
            self._stop(f"it runs {op}, which may not be safe to repeat")
        for generator in (v for v in (*args, *kwargs.values()) if isinstance(v, private.Generator)):
            self._restoring.callback(generator.set_state, generator.get_state())
        if mutates(op):
            owners = (OWNER.get(storage_of(tensor)) for tensor in written(op, args, kwargs))
            if any(owner is not self._copier.mark for owner in owners):
                self._stop("it writes to one of the job's tensors")
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        if not is_view(op):
            given = {id(storage_of(each)) for each in tensors_in(args)}
            for tensor in outputs_of(result):
                if id(storage_of(tensor)) not in given:
                    self._adopt(tensor)
        return result

    def _adopt(self, tensor: Tensor) -> None:
        storage, size = storage_of(tensor), tensor.numel() * tensor.element_size()
        OWNER.set(storage, self._copier.mark)
        self._allowance.bytes_left -= size
        weakref.finalize(storage, self._allowance.release, size).atexit = False
        if self._allowance.bytes_left < 0:
            self._stop("there is too little free memory to repeat it")


def _only_parses_a_path(function: Any) -> bool:
    """Whether it is a native helper of `pathlib`, with which the inspectors find a line's file."""
    is_of_os = function.__module__ == os.name
    return is_of_os and function.__name__ in ("fspath", "_path_normpath", "_path_splitroot_ex")


def _package_of(function: Any) -> str:
    """A native method belongs to the class that defines it, which may be a base class."""
    owner = function.__self__
    classes = (*type(owner).__mro__, *(owner.__mro__ if isinstance(owner, type) else ()))
    methods = (vars(each)[function.__name__] for each in classes if function.__name__ in vars(each))
    native = next((m.__objclass__ for m in methods if hasattr(m, "__objclass__")), type(owner))
    return str(function.__module__ or native.__module__).partition(".")[0]


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
