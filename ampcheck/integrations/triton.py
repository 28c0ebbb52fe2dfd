"""Runs Triton kernels through Triton's own interpreter, which needs no GPU.

Each launch becomes one op, `ampcheck::triton_kernel`. Dispatch modes then see that its tensors were
written to, and the cost model sees that there is work whose time it cannot estimate.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import mapped, tensors_in
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.placement import CPU, place_of
from ampcheck.virtual.state import VirtualGpu

# The functions of CUDA's libdevice that torch has under the same names. The interpreter lacks them.
_LIBDEVICE = """
    exp exp2 expm1 log log2 log10 log1p pow sqrt rsqrt erf erfc erfinv lgamma floor ceil trunc
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
"""
_launching = threading.local()
# The interpreter keeps the running program's index in a global.
_interpreter_lock = threading.Lock()
torch.library.define("ampcheck::triton_kernel", "(Tensor(a!)[] tensors) -> ()")
torch.library.impl("ampcheck::triton_kernel", "CPU", lambda tensors: _launching.interpret())


def install(gpu: VirtualGpu, patches: Patches) -> None:
    # If Triton is installed, Dynamo has already imported it.
    if "triton.runtime.jit" not in sys.modules:
        return
    from triton.runtime import Autotuner, JITFunction

    patches.set(JITFunction, "run", lambda *args, **kwargs: _launch(gpu, *args, **kwargs))
    patches.wrap(Autotuner, "run", _with_first_config)


def _interpreted(kernel: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(kernel.fn)


def _with_first_config(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Skips autotuning, since all configurations give the same result and timing needs a GPU."""
    with Patches() as patches:
        patches.set(tuner, "configs", tuner.configs[:1])
        return original(tuner, *args, **kwargs)


def _launch(gpu: VirtualGpu, kernel: Any, *args: Any, **kwargs: Any) -> None:
    tensors = [tensor.detach() for tensor in tensors_in([*args, *kwargs.values()])]
    if any(place_of(tensor) == CPU and tensor.numel() for tensor in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    # While a step is traced, tensors have no values to compute with.
    run: Callable[[], None] = partial(_interpret, kernel, args, kwargs)
    _launching.interpret = run if gpu.rounds else lambda: None
    try:
        torch.ops.ampcheck.triton_kernel(tensors)
    finally:
        del _launching.interpret


def _interpret(kernel: Any, args: Any, kwargs: Any) -> None:
    """Runs the kernel in Triton's interpreter.

    The interpreter would read bfloat16 values as integers. So bfloat16 storages are passed as FP32
    copies, which are rounded and copied back when the kernel ends.
    """
    from triton.language.extra import libdevice
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpreterBuilder

    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def as_fp32(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.bfloat16:
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            whole = tensor.detach().as_strided([storage.nbytes() // 2], [1], 0).data
            copies[storage.data_ptr()] = whole, whole.float()
        wide = copies[storage.data_ptr()][1]
        return wide.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    with _interpreter_lock, unobserved(), Patches() as patches:
        patches.set(InterpreterBuilder, "get_bf16_ty", _refuse_bfloat16)
        # A kernel can call other kernels, some of them as methods, as in `row.sum()`.
        patches.set(JITFunction, "__call__", lambda self, *a, **k: _interpreted(self)(*a, **k))
        patches.set(JITFunction, "__get__", _as_method)
        for name in _LIBDEVICE.split():
            function = partial(_elementwise, getattr(torch, name))
            if kernel.fn.__globals__.get(name) is getattr(libdevice, name):
                patches.set(sys.modules[kernel.fn.__module__], name, function)
            patches.set(libdevice, name, function)
        _interpreted(kernel).run(*mapped(as_fp32, args), **mapped(as_fp32, kwargs))
        for whole, wide in copies.values():
            whole.copy_(wide)


def _elementwise(function: Callable[..., Tensor], *operands: Any) -> Any:
    from triton.language import tensor
    from triton.runtime.interpreter import TensorHandle

    blocks = [each for each in operands if isinstance(each, tensor)]
    values = [each.handle.data if isinstance(each, tensor) else each for each in operands]
    result = function(*map(torch.tensor, values)).numpy()
    largest = max(blocks, key=lambda block: block.handle.data.size)
    return tensor(TensorHandle(result, largest.dtype), largest.type)


def _as_method(function: Any, instance: Any, kind: Any = None) -> Any:
    return function if instance is None else partial(function, instance)


def _refuse_bfloat16(builder: Any) -> None:
    raise NotSimulated("a Triton kernel that computes in tl.bfloat16")
