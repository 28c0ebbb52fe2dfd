"""Attention on tensors of shape (batch, length, heads, dim), as flash_attn and xformers have it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ampcheck.hooks import private


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None,
    dropout: float,
    is_causal: bool = False,
    allowed: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """Computes as a fused kernel does: in the inputs' dtype, even under autocast.

    `allowed` marks the keys that each query may see. A query that may see none gives zeros.
    """
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    sees_nothing = None
    if allowed is not None:
        sees_nothing = ~allowed.any(-1, keepdim=True)
        allowed = allowed | sees_nothing
    with private.no_autocast():
        if bias is None and not softcap:
            result = F.scaled_dot_product_attention(
                query, key, value, allowed, dropout, is_causal, scale=scale
            )
        else:
            scale = query.shape[-1] ** -0.5 if scale is None else scale
            scores = query.float() @ key.float().mT * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if bias is not None:
                scores = scores + bias.float()
            if allowed is not None:
                scores = scores.masked_fill(~allowed, -torch.inf)
            result = F.dropout(scores.softmax(-1), dropout).to(value.dtype) @ value
    if sees_nothing is not None:
        result = result.masked_fill(sees_nothing, 0)
    return result.transpose(1, 2).contiguous()
