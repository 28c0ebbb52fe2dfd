"""Sketches: a few thousand numbers that summarize a tensor of any size.

A count sketch adds each element, with a fixed random sign, to one of its buckets. It is linear, so
the difference of two sketches is the sketch of the difference, and its norm is within a few percent
of the tensor's. A small enough tensor is its own sketch.

The functions that take several tensors synchronize only once with each device.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF, aten, plain_tensors
from ampcheck.hooks.patching import unobserved

WIDTH = 2039  # A prime, so that no layer's rows line up with it.
LARGEST_EXACT = 8 * WIDTH
_BLOCK_ROWS = 128
"""With this many rows a block of signs takes 1 MB, which fits in the CPU's cache."""
Sketches = dict[str, Tensor]


@lru_cache(maxsize=64)
def _signs(rows: int, seed: int, device: torch.device) -> Tensor:
    generator = private.Generator().manual_seed(seed)
    bits = torch.randint(2, (rows, WIDTH), generator=generator, dtype=torch.float32, device="cpu")
    return (bits * 2 - 1).to(device)


def _flat(tensor: Tensor) -> Tensor:
    if _is_plain(tensor):
        return tensor.detach().reshape(-1)
    tensor = plain_tensors(tensor)[0]
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def sketch(tensor: Tensor, largest_exact: int = LARGEST_EXACT) -> Tensor:
    """Returns the tensor's sketch on the CPU.

    Up to `largest_exact` elements are kept as they are.
    """
    with unobserved():
        return _sketch_on_device(tensor, largest_exact).to("cpu", copy=True)


def _sketch_on_device(tensor: Tensor, largest_exact: int) -> Tensor:
    """Computes the sketch on the tensor's own device.

    Every element needs its own sign: with one sign per row, a low-rank tensor's rows would cancel.
    A table of all signs would be as large as the tensor. So each block of rows takes its signs from
    one small table, and each block's sum is then multiplied by further signs.
    """
    flat = _flat(tensor)
    if flat.numel() <= largest_exact:
        return flat.float()
    rows, rest = divmod(flat.numel(), WIDTH)
    signs = _signs(_BLOCK_ROWS, 0, flat.device)
    blocks = flat[: rows * WIDTH].view(rows, WIDTH).split(_BLOCK_ROWS)
    sums = [(block * signs[: len(block)]).sum(0, dtype=torch.float32) for block in blocks]
    sums.append(torch.nn.functional.pad(flat[rows * WIDTH :].float(), (0, WIDTH - rest)))
    return (torch.stack(sums) * _signs(len(sums), 1, flat.device)).sum(0)


def sketches_of(tensors: Mapping[str, Tensor]) -> Sketches:
    """Returns the sketch of each tensor, on the CPU."""
    with unobserved():
        found = {name: _sketch_on_device(tensor, LARGEST_EXACT) for name, tensor in tensors.items()}
        for device in {values.device for values in found.values()}:
            own = {name: values for name, values in found.items() if values.device == device}
            parts = torch.cat(list(own.values())).cpu().split([len(v) for v in own.values()])
            # Clone the parts, because pickling a view would save its whole storage.
            found |= {name: part.clone() for name, part in zip(own, parts, strict=True)}
        return found


def norms(tensors: Iterable[Tensor]) -> list[float]:
    """Returns the exact L2 norm of each tensor, which is finite if all its elements are."""
    with unobserved():
        flats = [tensor if _is_plain(tensor) else _flat(tensor).float() for tensor in tensors]
        found = [0.0] * len(flats)
        for device in {flat.device for flat in flats}:
            indices = [n for n, flat in enumerate(flats) if flat.device == device]
            sizes = aten._foreach_norm([flats[n] for n in indices], 2, torch.float32)
            for index, size in zip(indices, torch.stack(sizes).tolist(), strict=True):
                found[index] = size
        return found


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and (tensor.dtype == torch.float32 or tensor.dtype in HALF)


def norm(values: Tensor) -> float:
    """Returns the L2 norm of a sketch from a finished run. During a run, use `norms` instead."""
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def total(tensor: Tensor) -> float:
    """Returns the sum of the tensor in FP32, which is finite if all its elements are."""
    with unobserved():
        return float(_flat(tensor).sum(dtype=torch.float32))


def zero_shares(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Returns the fraction of zeros in each tensor, estimated from a strided sample."""
    with unobserved():
        flats = {name: _flat(tensor) for name, tensor in tensors.items()}
        samples = {name: flat[:: len(flat) // 65536 * 2 + 1] for name, flat in flats.items()}
        counts = _read({name: sample.count_nonzero() for name, sample in samples.items()})
        return {name: 1 - counts[name] / max(len(sample), 1) for name, sample in samples.items()}


def checksum(tensor: Tensor) -> int:
    """Returns a checksum that changes when any bit of the tensor does, barring a collision."""
    return checksums({"": tensor})[""]


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the checksum of each tensor."""
    sums = {}
    with unobserved():
        for name, tensor in tensors.items():
            flat = _flat(tensor).contiguous()
            word = {1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32)
            sums[name] = flat.view(word).sum(dtype=torch.int32)
        return _read(sums)


def _read(integers: Mapping[str, Tensor]) -> dict[str, int]:
    found = dict.fromkeys(integers, 0)
    for device in {each.device for each in integers.values()}:
        own = {name: each for name, each in integers.items() if each.device == device}
        found.update(zip(own, torch.stack(list(own.values())).tolist(), strict=True))
    return found
