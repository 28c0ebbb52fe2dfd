"""Stand-ins for xformers' `memory_efficient_attention` and its common masks."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor

from ampcheck.integrations.stand_ins.attention import attend
from ampcheck.integrations.stand_ins.usage import USAGE, is_before_ampere
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.placement import is_on_gpu


class _NamesWhatItLacks(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotSimulated(f"xformers' {cls.__name__}.{name}")


class _Mask(metaclass=_NamesWhatItLacks):
    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)


class LowerTriangularMask(_Mask):
    """A causal mask that is aligned to the top left."""


class BlockDiagonalMask(_Mask):
    """Lets each of several joined sequences attend only to itself."""

    def __init__(self, q_seqlen: Sequence[int], kv_seqlen: Sequence[int]) -> None:
        self.q_seqlen, self.kv_seqlen = q_seqlen, kv_seqlen
        self._batch_sizes: Sequence[int] | None = None
        """How many of the sequences belong to each tensor that `split` returns."""
        self._is_causal = False

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, device: Any = None
    ) -> Self:
        return cls(q_seqlen, kv_seqlen or q_seqlen)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        mask = cls.from_seqlens([each.shape[1] for each in tensors for _ in range(len(each))])
        mask._batch_sizes = [len(each) for each in tensors]
        return mask, torch.cat([each.flatten(0, 1) for each in tensors])[None]

    def make_causal(self) -> Self:
        mask = copy(self)
        mask._is_causal = True
        return mask

    def split(self, tensor: Tensor) -> list[Tensor]:
        sequences = iter(tensor.split(list(self.q_seqlen), 1))
        sizes = self._batch_sizes or [1] * len(self.q_seqlen)
        return [torch.cat([next(sequences) for _ in range(size)]) for size in sizes]

    def allowed(self, device: torch.device) -> Tensor:
        shapes = zip(self.q_seqlen, self.kv_seqlen, strict=True)
        blocks = (torch.ones(shape, dtype=torch.bool, device=device) for shape in shapes)
        blocks = (block.tril() if self._is_causal else block for block in blocks)
        return torch.block_diag(*blocks)  # type: ignore[no-any-return, no-untyped-call]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | LowerTriangularMask | BlockDiagonalMask | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The inputs are (batch, length, dim), with heads before `dim`, and groups before those."""
    _check(query, key, value, attn_bias)
    inputs = [each.reshape(*each.shape[:2], -1, each.shape[-1]) for each in (query, key, value)]
    options: dict[str, Any] = {"is_causal": isinstance(attn_bias, LowerTriangularMask)}
    if isinstance(attn_bias, BlockDiagonalMask):
        options["allowed"] = attn_bias.allowed(query.device)
    elif isinstance(attn_bias, Tensor):
        options["bias"] = attn_bias.reshape(len(attn_bias), -1, *attn_bias.shape[-2:])
    result = attend(*inputs, scale=scale, dropout=p, **options)
    return result.reshape(*query.shape[:-1], -1).to(output_dtype or query.dtype)


def _check(query: Tensor, key: Tensor, value: Tensor, bias: object) -> None:
    USAGE.libraries.add("xformers")
    if not is_on_gpu(query):
        raise NotImplementedError("The inputs of memory_efficient_attention must be on CUDA.")
    heads = query.shape[2:-1]
    if isinstance(bias, Tensor) and bias.dim() != 3 + len(heads):
        wanted = [len(query), *heads, query.shape[1], key.shape[1]]
        raise ValueError(
            f"Invalid shape for attention bias: {list(bias.shape)} (expected {wanted})"
        )
    if not USAGE.is_strict:
        return
    if isinstance(bias, Tensor) and bias.stride(-2) * bias.itemsize % 16:
        raise NotImplementedError(
            f"The rows of attn_bias must be aligned to 16 bytes, and its strides are "
            f"{bias.stride()}. Slice it from a tensor whose last dimension is a multiple of 8."
        )
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError("Query/Key/Value should all have the same dtype")
    if isinstance(bias, Tensor) and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - it should have the same dtype as the query")
    if query.dtype == torch.bfloat16 and is_before_ampere():
        raise NotImplementedError("memory_efficient_attention in bf16 needs Ampere GPUs or newer.")


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


_MASKS = LowerTriangularMask, BlockDiagonalMask
MODULES = {
    "xformers": (),
    "xformers.ops": (memory_efficient_attention, LowerTriangularMask, unbind),
    "xformers.ops.fmha": (memory_efficient_attention, *_MASKS),
    "xformers.ops.fmha.attn_bias": _MASKS,
}
