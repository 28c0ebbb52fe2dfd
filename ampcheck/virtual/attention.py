"""Computes `scaled_dot_product_attention` as CUDA's backends do.

All backends keep the scores in FP32. With 16-bit queries, they differ on two kinds of mask. cuDNN
is the default on Hopper and on data-centre Blackwell cards.

    Mask                         cuDNN                                  efficient  math
    Boolean, a row all False     attends to all keys before torch 2.12  zeros      zeros
    FP32, outside autocast       misread as 16-bit before torch 2.14    raises     right

The first change is PyTorch's pull request 177868, and the second is 191612. torch 2.11's behaviour
was recorded on an H200. The release of each change is inferred from the date of its pull request,
and what cuDNN computes after them has not been recorded.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck.hardware.attention import Attention
from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF, aten, by_name, dtype_name, mapped, tensors_in, widened
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.virtual.placement import CPU, check_mix, place_of
from ampcheck.virtual.state import VirtualGpu

ATTENTION = aten.scaled_dot_product_attention.default
FLEX = "flex_attention"
EMPTY_ROWS, MISREAD_MASK = "empty attention rows", "misread attention mask"
"""What `VirtualGpu.notice` is told when cuDNN gives other values than the other backends would."""


def attention(gpu: VirtualGpu, *args: Any, **kwargs: Any) -> Any:
    given = by_name(ATTENTION, args, kwargs)
    mask = given.get("attn_mask")
    check_mix(ATTENTION, args, tensors_in(given.values()), place_of(args[0]))
    if not torch.backends.cuda.math_sdp_enabled() and not _backend(gpu, given):
        raise RuntimeError("No available kernel. Aborting execution.")
    dtype = args[0].dtype
    accepted = mask is None or mask.dtype in (torch.bool, torch.float32, dtype)
    is_16_bit = dtype in HALF and accepted and len({each.dtype for each in args[:3]}) == 1
    if is_16_bit:
        if mask is not None:
            given["attn_mask"] = _mask_as_read(gpu, given, mask)
        given = mapped(widened, given)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        result = private.decomposed(ATTENTION, **given)
    if not is_16_bit:
        return result
    rounded = result.to(dtype)
    if enabled_backends() != {"math"} and not private.is_functorch_wrapper(result):
        # A fused kernel's backward reads the result as it was stored. Where the values share a
        # large offset, that rounding is most of the error in the gradients of queries and keys.
        with unobserved():
            result.data.copy_(rounded)
    return rounded


def jagged_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Attention within each sequence of nested tensors, for which only CUDA has fused kernels."""
    sequences = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    results = [
        F.scaled_dot_product_attention(*(each[None] for each in sequence), *args, **kwargs)[0]
        for sequence in sequences
    ]
    values = torch.cat([result.transpose(0, 1) for result in results])
    lengths = [result.shape[1] for result in results]
    return torch.nested.nested_tensor_from_jagged(
        values, query.offsets(), min_seqlen=min(lengths), max_seqlen=max(lengths)
    ).transpose(1, 2)


def is_jagged(query: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Whether this is attention over packed sequences: batch, heads, a ragged length, features."""
    return (
        getattr(query, "layout", None) == torch.jagged
        and query.dim() == 4
        and isinstance(query.shape[2], torch.SymInt)
        and query.lengths() is None
    )


def install_flex_attention(gpu: VirtualGpu, patches: Patches) -> None:
    """Replaces `flex_attention`, whose kernel needs a compiler, by torch's plain implementation."""
    operator, plain, skips_compiling, indexing = private.flex_attention_parts()

    def in_fp32(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Any:
        result, *statistics = plain(*mapped(widened, (query, key, value)), *args)
        return result.to(query.dtype), *statistics

    def call(original: Any, self: Any, *args: Any) -> Any:
        if place_of(args[0]) == CPU:
            return original(self, *args)
        inputs = args[:3]
        if (
            torch.is_autocast_enabled("cuda")
            and private.DispatchKey.AutocastCUDA in self.py_kernels
        ):
            inputs = mapped(lambda tensor: tensor.to(torch.get_autocast_dtype("cuda")), inputs)
        with private.no_autocast():
            return gpu.fused[FLEX](*inputs, *args[3:])

    gpu.fused[FLEX] = in_fp32
    patches.wrap(type(operator), "__call__", call)
    patches.set(*skips_compiling, True)
    patches.set(*indexing, aten.index.Tensor)  # Its own has a gradient only when compiled.


def enabled_backends() -> frozenset[str]:
    cuda = torch.backends.cuda
    switches = {
        "cudnn": cuda.cudnn_sdp_enabled(),
        "flash": cuda.flash_sdp_enabled(),
        "efficient": cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    return frozenset(name for name, is_on in switches.items() if is_on)


def kind_of_call(given: dict[str, Any]) -> Attention:
    """Describes a call of `scaled_dot_product_attention`, whose arguments are given by name."""
    inputs = query, key, value = given["query"], given["key"], given["value"]
    mask = given.get("attn_mask")
    has_equal_dimensions = query.dim() == key.dim() == value.dim()
    return Attention(
        dtype=dtype_name(query.dtype),
        head_size=query.shape[-1],
        has_mask=mask is not None,
        enabled=enabled_backends(),
        dimensions=query.dim() if has_equal_dimensions else 0,
        value_size=value.shape[-1],
        grouped=query.shape[-3:-2] != key.shape[-3:-2],
        needs_gradient=torch.is_grad_enabled() and any(each.requires_grad for each in inputs),
        mask_needs_gradient=mask is not None and mask.requires_grad,
        strided_inputs=any(each.stride(-1) != 1 for each in inputs),
        strided_mask=mask is not None and mask.stride(-1) != 1,
        causal=bool(given.get("is_causal")),
        is_square=query.shape[-2] == key.shape[-2],
        single_query=query.shape[-2] == 1,
        single_key=key.shape[-2] == 1,
        dropout=given.get("dropout_p", 0.0),
        deterministic=torch.get_deterministic_debug_mode() == 2,
    )


def _backend(gpu: VirtualGpu, given: dict[str, Any]) -> str | None:
    """Returns the backend that the card would choose.

    Call it only where the answer matters, because the run can then no longer be shared between
    cards.
    """
    gpu.consult("capability")
    gpu.consult("cudnn")
    return kind_of_call(given).choice(gpu.profile)


def _mask_as_read(gpu: VirtualGpu, given: dict[str, Any], mask: Tensor) -> Tensor:
    if private.is_functorch_wrapper(mask):  # Under vmap, no branch can depend on its values.
        return mask
    if mask.dtype == torch.bool and gpu.profile.torch_release < (2, 12):
        with unobserved():
            has_empty_rows = not mask.any(-1).all()
        if has_empty_rows and _backend(gpu, given) == "cudnn":
            # These releases give cuDNN -65,504 for False, not -inf, and softmax takes no notice of
            # a constant that is added to a whole row.
            gpu.notice(EMPTY_ROWS)
            # This mask is the kernel's own. Nothing in uninitialised memory is taken for one of the
            # user's constants, so it is not compared with FP32's mask.
            return torch.empty_like(mask).copy_(mask | ~mask.any(-1, keepdim=True))
    elif mask.dtype == torch.float32:
        backend = _backend(gpu, given)
        if backend == "efficient":
            raise RuntimeError("invalid dtype for bias - should match query's dtype")
        if backend == "cudnn" and gpu.profile.torch_release < (2, 14):
            gpu.notice(MISREAD_MASK)
            halves = mask.detach().flatten().contiguous().view(given["query"].dtype)
            return halves[: mask.numel()].view(mask.shape)
    return mask
