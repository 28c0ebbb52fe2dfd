"""Simulates cuFFT's 16-bit transforms, which the CPU does not have."""

import math
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import mapped, tensors_in
from ampcheck.hooks.private import torch_release

TRANSFORMS = {
    getattr(torch.fft, f"{inverse}{kind}fft{rank}"): f"{inverse}{kind}fft{rank}"
    for inverse in ("", "i")
    for kind in ("", "r", "h")
    for rank in ("", "2", "n")
} | {torch.stft: "stft", Tensor.stft: "stft"}
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}
if torch_release() >= (2, 14):
    _WIDER[torch.bfloat16] = torch.float32


def is_16_bit(args: Any, kwargs: Any) -> bool:
    """Whether all inputs are 16-bit. An FP32 window widens the signal, so it makes this false."""
    tensors = tensors_in([*args, *kwargs.values()])
    return bool(args and tensors) and all(tensor.dtype in _WIDER for tensor in tensors)


def transform(function: Any, args: Any, kwargs: Any) -> Tensor:
    """Runs a 16-bit FFT. float16 accepts only powers of two. bfloat16 accepts any size and returns
    FP32, as torch's op_db lists.
    """
    signal = args[0]
    result: Tensor = function(*mapped(_widened, args), **mapped(_widened, kwargs))
    if signal.dtype == torch.bfloat16:
        return result
    sizes = _signal_sizes(TRANSFORMS[function], signal, result, args[1:], kwargs)
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of {sizes}"
        )
    # cuFFT stores the plain sums in 16 bits, and torch normalises them afterwards.
    parts = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
    sums = parts.detach() * _divisor(TRANSFORMS[function], math.prod(sizes), args, kwargs)
    parts = parts + torch.where(sums.half().isinf(), sums.sign() * math.inf, 0)
    result = torch.view_as_complex(parts) if result.is_complex() else parts
    return result.to(_NARROWER[result.dtype])


def _divisor(name: str, size: int, args: Any, kwargs: Any) -> float:
    """Returns the number by which the transform is divided to normalise it."""
    if name == "stft":
        return math.sqrt(size) if kwargs.get("normalized") else 1
    norm = (args[3] if len(args) > 3 else kwargs.get("norm")) or "backward"
    if norm == "ortho":
        return math.sqrt(size)
    return size if name.startswith("i") == (norm == "backward") else 1


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER[tensor.dtype])


def _signal_sizes(name: str, signal: Tensor, result: Tensor, args: Any, kwargs: Any) -> list[int]:
    if name == "stft":
        return [args[0]]
    lengths = args[0] if args else kwargs.get("n", kwargs.get("s"))
    dims = args[1] if len(args) > 1 else kwargs.get("dim")
    lengths = [lengths] if isinstance(lengths, int) else lengths
    if dims is None:
        rank = {"t": 1, "2": 2}.get(name[-1]) or len(lengths or signal.shape)
        dims = range(-rank, 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    sizes = [result.shape[dim] for dim in dims]
    if name.startswith(("rfft", "ihfft")):  # These return half of the last dimension.
        sizes[-1] = lengths[-1] if lengths and lengths[-1] != -1 else signal.shape[dims[-1]]
    return sizes
