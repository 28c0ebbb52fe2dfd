"""cuFFT's half precision, which the CPU lacks: powers of two only."""

from typing import Any

import torch
from torch import Tensor

TRANSFORMS = {
    getattr(torch.fft, f"{inverse}{kind}fft{rank}"): f"{inverse}{kind}fft{rank}"
    for inverse in ("", "i")
    for kind in ("", "r", "h")
    for rank in ("", "2", "n")
}
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def is_half(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in _WIDER


def half_transform(function: Any, signal: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = function(signal.to(_WIDER[signal.dtype]), *args, **kwargs)
    sizes = _signal_sizes(TRANSFORMS[function], signal, result, args, kwargs)
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of {sizes}"
        )
    return result.to(_NARROWER[result.dtype])


def _signal_sizes(name: str, signal: Tensor, result: Tensor, args: Any, kwargs: Any) -> list[int]:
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
