"""A few thousand numbers that stand in for a tensor of any size.

A sketch is a count sketch: each element is added to one of its numbers, with a fixed random sign.
It is linear, so the difference of two sketches is the sketch of the difference, and its norm is the
tensor's within a few percent. A tensor that is small enough is its own sketch.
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
"""A block of signs is then 1 MB, which stays in the cache."""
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
    with unobserved():
        return _sketch_on_device(tensor, largest_exact).to("cpu", copy=True)


def _sketch_on_device(tensor: Tensor, largest_exact: int) -> Tensor:
    """Every element needs a sign of its own: with one a row, a low-rank tensor's rows cancel.

    A table of them all would be as large as the tensor. So each block of rows takes its signs from
    one small table, and the block's sum is then given further signs.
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
    """The sketch of each, for one wait on each device."""
    with unobserved():
        found = {name: _sketch_on_device(tensor, LARGEST_EXACT) for name, tensor in tensors.items()}
        for device in {values.device for values in found.values()}:
            own = {name: values for name, values in found.items() if values.device == device}
            parts = torch.cat(list(own.values())).cpu().split([len(v) for v in own.values()])
            # Copies, since a view would be pickled with all the rest.
            found |= {name: part.clone() for name, part in zip(own, parts, strict=True)}
        return found


def norms(tensors: Iterable[Tensor]) -> list[float]:
    """The exact norm of each, for one wait on each device. Finite where every element is."""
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
    """Of a sketch, once its run is over. `norms` is for tensors that a run still watches."""
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def total(tensor: Tensor) -> float:
    """Finite where every element is."""
    with unobserved():
        return float(_flat(tensor).sum(dtype=torch.float32))


def zero_shares(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """The share of zeros in a sample of each, for one wait on each device."""
    with unobserved():
        flats = {name: _flat(tensor) for name, tensor in tensors.items()}
        samples = {name: flat[:: len(flat) // 65536 * 2 + 1] for name, flat in flats.items()}
        counts = _read({name: sample.count_nonzero() for name, sample in samples.items()})
        return {name: 1 - counts[name] / max(len(sample), 1) for name, sample in samples.items()}


def checksum(tensor: Tensor) -> int:
    """Changes when any bit does, short of a coincidence."""
    return checksums({"": tensor})[""]


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """That of each, for one wait on each device."""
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
