"""Stand-ins for xformers' `memory_efficient_attention` and its common masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ampcheck.integrations.stand_ins.attention import attend
from ampcheck.integrations.stand_ins.usage import USAGE, is_before_ampere
from ampcheck.virtual.placement import is_on_gpu


class LowerTriangularMask:
    """A causal mask that is aligned to the top left."""


@dataclass
class BlockDiagonalMask:
    """Lets each of several joined sequences attend only to itself."""

    q_seqlen: Sequence[int]
    kv_seqlen: Sequence[int]
    _batch_sizes: Sequence[int] | None = None
    """How many of the sequences belong to each tensor that `split` returns."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, device: Any = None
    ) -> Self:
        return cls(q_seqlen, kv_seqlen or q_seqlen)

    def split(self, tensor: Tensor) -> list[Tensor]:
        sequences = iter(tensor.split(list(self.q_seqlen), 1))
        sizes = self._batch_sizes or [1] * len(self.q_seqlen)
        return [torch.cat([next(sequences) for _ in range(size)]) for size in sizes]

    def allowed(self, device: torch.device) -> Tensor:
        shapes = zip(self.q_seqlen, self.kv_seqlen, strict=True)
        blocks = (torch.ones(shape, dtype=torch.bool, device=device) for shape in shapes)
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
    if not USAGE.is_strict:
        return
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
