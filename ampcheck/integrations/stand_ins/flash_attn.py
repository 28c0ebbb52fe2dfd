"""Stand-ins for flash_attn 2.8's attention functions and padding helpers.

The rules are those of its README: float16 or bfloat16, Ampere or later, and heads of up to 256. Its
causal mask is aligned to the bottom right, unlike that of `scaled_dot_product_attention`.
"""

from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ampcheck.hooks.ops import HALF
from ampcheck.integrations.stand_ins.attention import attend
from ampcheck.integrations.stand_ins.usage import USAGE, is_before_ampere
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.placement import is_on_gpu

Window = tuple[int, int]
_LARGEST_HEAD = 256


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    USAGE.libraries.add("flash_attn")
    if not all(map(is_on_gpu, (q, k, v))):
        raise RuntimeError("q must be on CUDA")
    if q.shape[-1] > _LARGEST_HEAD:
        raise RuntimeError("FlashAttention forward only supports head dimension at most 256")
    if q.shape[-2] % k.shape[-2]:
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")
    if not USAGE.is_strict:
        return
    if is_before_ampere():
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if q.dtype not in HALF:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("query, key and value must have the same dtype")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    _check(q, k, v)
    if return_attn_probs:
        raise NotSimulated("flash_attn's return_attn_probs")
    if alibi_slopes is not None and alibi_slopes.dtype != torch.float32:
        raise RuntimeError("ALiBi slopes must have dtype fp32")
    queries, keys = q.shape[1], k.shape[1]
    left, right = window_size[0], 0 if causal else window_size[1]
    is_plain = left < 0 and alibi_slopes is None and not softcap
    if is_plain and (right < 0 or (causal and queries == keys)):
        return attend(q, k, v, scale=softmax_scale, dropout=dropout_p, is_causal=causal)
    # How far each key lies ahead of each query, with the last query at the last key.
    positions = torch.arange(keys - queries, keys, device=q.device)
    ahead = torch.arange(keys, device=q.device) - positions[:, None]
    allowed = (ahead >= (-left if left >= 0 else -keys)) & (
        ahead <= (right if right >= 0 else queries)
    )
    bias = None if alibi_slopes is None else -alibi_slopes[..., None, None] * ahead.abs()
    return attend(
        q, k, v, scale=softmax_scale, dropout=dropout_p, allowed=allowed, bias=bias, softcap=softcap
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    _check(q, k, v)
    if block_table is not None:
        raise NotSimulated("flash_attn's paged cache")
    if not cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32:
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must have dtype int32")
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    results = []
    for index, (queries, keys) in enumerate(spans):
        own = q[None, slice(*queries)], k[None, slice(*keys)], v[None, slice(*keys)]
        if not (own[0].numel() and own[1].numel()):
            results.append(torch.zeros_like(own[0][0]))
            continue
        options: tuple[Any, ...] = dropout_p, softmax_scale, causal, window_size, softcap
        slopes = _slopes_of(alibi_slopes, index)
        options += slopes, deterministic, return_attn_probs
        results.append(flash_attn_func(*own, *options)[0])
    joined = torch.cat(results)
    return F.pad(joined, (0, 0, 0, 0, 0, len(q) - len(joined)))


def _slopes_of(slopes: Tensor | None, example: int) -> Tensor | None:
    return slopes[example] if slopes is not None and slopes.dim() == 2 else slopes


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor:
    """Writes `k` and `v` into the caches after each example's `cache_seqlens`, and attends."""
    _check(q, k_cache, v_cache)
    if rotary_cos is not None or block_table is not None or return_softmax_lse:
        raise NotSimulated("flash_attn_with_kvcache with rotary_cos, block_table or the logsumexp")
    lengths = _for_each_example(cache_seqlens, k_cache.shape[1], len(q))
    starts = _for_each_example(cache_leftpad, 0, len(q))
    rows = range(len(q)) if cache_batch_idx is None else cache_batch_idx.tolist()
    results = []
    for index, (row, start, end) in enumerate(zip(rows, starts, lengths, strict=True)):
        if k is not None and v is not None:
            added = slice(end, end := end + k.shape[1])
            k_cache[row, added], v_cache[row, added] = k[index], v[index]
        own = q[None, index], k_cache[None, row, start:end], v_cache[None, row, start:end]
        options: tuple[Any, ...] = 0.0, softmax_scale, causal, window_size, softcap
        options += (_slopes_of(alibi_slopes, index),)
        results.append(flash_attn_func(*own, *options))
    return torch.cat(results)


def _for_each_example(given: int | Tensor | None, default: int, count: int) -> list[int]:
    if isinstance(given, Tensor):
        return given.tolist()
    return [default if given is None else given] * count


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns the kept tokens, their indices, the offsets, the longest length, and those in use."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths = kept.sum(-1, dtype=torch.int32)
    indices = kept.flatten().nonzero().flatten()
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    used = attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, offsets, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


def rearrange(*args: Any, **kwargs: Any) -> Any:
    """Code imports this function of einops from flash_attn, which depends on it."""
    return import_module("einops").rearrange(*args, **kwargs)


KERNELS = (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
MODULES = {
    "flash_attn": KERNELS,
    "flash_attn.flash_attn_interface": KERNELS,
    "flash_attn.bert_padding": (index_first_axis, pad_input, unpad_input, rearrange),
}
