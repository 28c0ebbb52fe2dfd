"""Reads, sets and restores torch's global settings, such as TF32 and the default dtype."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ampcheck.hooks import private

_PRECISIONS = [("generic", "all")] + [
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
]


def _switches() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    cuda = torch.backends.cuda
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (private.default_device, private.set_default_device),
        (cuda.math_sdp_enabled, cuda.enable_math_sdp),
        (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        *private.library_switches,
    ]


def _restore(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    if read() != value:
        write(value)


@contextmanager
def restoring_tf32() -> Iterator[None]:
    """Restores the TF32 settings on exit.

    torch has a legacy and a new set of them. Writing a legacy one also changes the new ones, so the
    new ones are restored last.
    """
    with ExitStack() as stack:
        for key in reversed(_PRECISIONS):
            read = partial(private.get_fp32_precision, *key)
            stack.callback(_restore, read, partial(private.set_fp32_precision, *key), read())
        for read_old, write_old in (
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
            (private.get_cudnn_tf32, private.set_cudnn_tf32),
        ):
            try:
                stack.callback(write_old, read_old())
            except RuntimeError:
                continue  # torch refuses to read a legacy setting that contradicts the new one.
        yield


def set_tf32(matmul: bool, convolution: bool) -> None:
    """Allows or forbids TF32 in cuBLAS matmuls and in cuDNN convolutions."""
    torch.set_float32_matmul_precision("highest")
    private.set_cublas_tf32(matmul)
    private.set_cudnn_tf32(convolution)


def tf32_switches() -> tuple[bool, bool]:
    """Returns whether matmuls and convolutions may use TF32 now, in the order of `set_tf32`."""
    backends: Any = torch.backends
    libraries = backends.cuda.matmul, backends.cudnn.conv
    return libraries[0].fp32_precision == "tf32", libraries[1].fp32_precision == "tf32"


@contextmanager
def restoring_switches() -> Iterator[None]:
    """Restores torch's global settings on exit."""
    with restoring_tf32(), ExitStack() as stack:
        for read, write in _switches():
            stack.callback(_restore, read, write, read())
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Makes the FP32 matmuls and convolutions inside use all of their factors' bits."""
    with restoring_tf32():
        set_tf32(False, False)
        yield
