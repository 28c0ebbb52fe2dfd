"""A few thousand numbers that stand in for a tensor of any size.

A sketch is a count sketch: rows of the tensor are added with fixed random signs. It is linear, so
the difference of two sketches is the sketch of the difference, and its norm is the tensor's norm
within a few percent. A tensor that is small enough is its own sketch.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ampcheck.instrument import private
from ampcheck.instrument.patching import unobserved

WIDTH = 2039  # A prime, so that no layer's rows line up with it.
LARGEST_EXACT = 8 * WIDTH
Sketches = dict[str, Tensor]


@lru_cache(maxsize=64)
def _signs(count: int, device: torch.device) -> Tensor:
    generator = private.Generator().manual_seed(0)
    bits = torch.randint(2, (count,), generator=generator, dtype=torch.float32, device="cpu")
    signs = bits * 2 - 1
    # Their sum is made the root of their count, so that a uniform change keeps its length too.
    return (signs - signs.mean() + count**-0.5).to(device)


def _flat(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def sketch(tensor: Tensor) -> Tensor:
    with unobserved():
        flat = _flat(tensor).float()
        rows, rest = divmod(flat.numel(), WIDTH)
        if flat.numel() <= LARGEST_EXACT:
            return flat.to("cpu", copy=True)
        folded = torch.mv(flat[: rows * WIDTH].view(rows, WIDTH).T, _signs(rows, flat.device))
        folded[:rest] += flat[rows * WIDTH :]
        return folded.cpu()


def norm(values: Tensor) -> float:
    with unobserved():
        return float(torch.linalg.vector_norm(values.double()))


def total(tensor: Tensor) -> float:
    """Finite where every element is."""
    with unobserved():
        return float(_flat(tensor).sum(dtype=torch.float32))


def zero_share(tensor: Tensor) -> float:
    with unobserved():
        flat = _flat(tensor)
        sample = flat[:: flat.numel() // 65536 * 2 + 1]
        return 1 - int(sample.count_nonzero()) / max(sample.numel(), 1)


def checksum(tensor: Tensor) -> int:
    """Changes when any bit does, short of a coincidence."""
    with unobserved():
        flat = _flat(tensor).contiguous()
        word = {1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32)
        return int(flat.view(word).sum(dtype=torch.int32))
