"""CUDA autocast's rules, for tensors on the virtual GPU. The lists follow ATen/autocast_mode.h."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, aten, mapped, overloads, tensors_in
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.fused import RECURRENT
from ampcheck.virtual.placement import CPU, place_of
from ampcheck.virtual.state import VirtualGpu

KEY = private.DispatchKey.AutocastCUDA
_KEY_SET = private.DispatchKeySet(KEY)


def _default(names: str) -> frozenset[Op]:
    return overloads(" ".join(n if "." in n else f"{n}.default" for n in names.split()))


_LISTS = {
    "lower": _default("""
        _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input convolution cudnn_convolution
        cudnn_convolution_transpose prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
        addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
        scaled_dot_product_attention"""),
    "fp32": _default("""
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
        pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm
        rms_norm group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity
        poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div
        l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss
        soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist
        pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
        _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
        upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa linalg_matrix_sqrth"""),
    "fp32_result": _default("""
        prod prod.dim_int prod.dim_Dimname softmax.int softmax.Dimname log_softmax.int
        log_softmax.Dimname cumprod cumprod.dimname cumsum cumsum.dimname linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList sum.dim_DimnameList"""),
    "fp32_norm": _default("norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim"),
    "widest": _default("""
        addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
        scatter_add"""),
    "banned": _default("binary_cross_entropy"),
}


def _has_rule(op: Op) -> bool:
    return private.has_kernel_for_key(op.name(), "AutocastCUDA")


# An op joins only where the installed torch has a rule for it, so older releases keep theirs.
POLICIES = {op: name for name, ops in _LISTS.items() for op in ops if _has_rule(op)}
# CUDA has this rule on _cudnn_rnn, which CPU tensors never reach (cudnn/AutocastRNN.cpp).
POLICIES |= dict.fromkeys(RECURRENT, "float16")
# These have no rule, but their kernels end in a matmul that autocast lowers. It cannot reach into a
# kernel that a dispatch mode calls.
ENDS_IN_A_MATMUL = _default("affine_grid_generator linalg_pinv.atol_rtol_tensor")
POLICIES |= dict.fromkeys(ENDS_IN_A_MATMUL, "lower_result")
# This one's kernel is nothing but an addmm.
POLICIES[aten._sparse_addmm.default] = "lower"


def is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and place_of(value) != CPU
    )


class Autocast:
    """Replaces torch's CUDA autocast kernels, which would ignore the virtual GPU's CPU tensors.

    Like them, it casts each op's inputs as `POLICIES` says, and caches a weight's cast until the
    autocast region ends.
    """

    def __init__(self, gpu: VirtualGpu) -> None:
        self._context = gpu.context
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}

    def install(self, patches: Patches) -> None:
        patches.kernels("AutocastCUDA", {op: partial(self._kernel, op) for op in POLICIES})
        patches.wrap(torch, "clear_autocast_cache", self._clear)

    def _clear(self, original: Any) -> None:
        self._weights.clear()
        original()

    def _kernel(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        with private.excluding_keys(_KEY_SET), private.no_function_modes():
            if all(place_of(tensor) == CPU for tensor in tensors_in(args)):
                return op(*args, **kwargs)
            policy = POLICIES[op]
            if policy == "banned":
                raise RuntimeError(
                    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
                    "autocast."
                )
            if policy == "fp32_norm":
                return _norm(op, *args, **kwargs)
            if policy == "lower_result":
                return self._with_lower_result(op, args, kwargs)
            if policy == "fp32_result":
                chosen = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
                if is_eligible(args[0]) and not chosen:
                    kwargs["dtype"] = torch.float32
                return op(*args, **kwargs)
            cast = partial(self._cast, _dtype_for(policy, args))
            return op(*mapped(cast, args), **mapped(cast, kwargs))

    def _with_lower_result(self, op: Op, args: Any, kwargs: Any) -> Any:
        """Has the kernel round the result, so that autograd saves it in 16 bits as on CUDA."""
        if is_eligible(args[0]):
            self._context.matmul_dtype = torch.get_autocast_dtype("cuda")
        try:
            return op(*args, **kwargs)
        finally:
            self._context.matmul_dtype = None

    def _cast(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        if tensor.dtype == dtype or not is_eligible(tensor):
            return tensor
        is_weight = (
            tensor.requires_grad and tensor.is_leaf and not private.is_view_of_another(tensor)
        )
        if not (
            is_weight
            and tensor.dtype == torch.float32
            and dtype == torch.get_autocast_dtype("cuda")
            and torch.is_autocast_cache_enabled()
            and not (torch.is_inference_mode_enabled() and cache_keeps_gradients())
        ):
            return tensor.to(dtype)
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = tensor, _cached_copy(tensor, dtype)
        return self._weights[id(tensor)][1]


def _cached_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.set_grad_enabled(torch.is_grad_enabled() or cache_keeps_gradients()):
        return weight.to(dtype)


@cache
def cache_keeps_gradients() -> bool:
    """Whether a weight that autocast first casts under `no_grad` still gets gradients later.

    This differs between releases of torch. CPU autocast uses the same cache, so it is tried there.
    """
    with (
        private.no_function_modes(),
        private.no_dispatch_modes(),
        torch.inference_mode(False),
        torch.autocast("cpu", cache_enabled=True),
    ):
        weight = torch.ones(1, 1, requires_grad=True, device="cpu")
        with torch.no_grad():
            weight @ weight
        with torch.enable_grad():
            return (weight @ weight).requires_grad


def _dtype_for(policy: str, args: Any) -> torch.dtype:
    lower = torch.get_autocast_dtype("cuda")
    if policy != "widest":
        return {"lower": lower, "fp32": torch.float32, "float16": torch.float16}[policy]
    widest = lower
    for tensor in filter(is_eligible, tensors_in(args)):
        if torch.float32 in (widest, tensor.dtype):
            widest = torch.float32
        elif tensor.dtype != lower:
            raise RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")
    return widest


def _norm(op: Op, tensor: Tensor, p: Any = 2, dim: Any = (), keepdim: bool = False) -> Any:
    dtype = torch.float32 if is_eligible(tensor) else tensor.dtype
    if op is aten.norm.Scalar:
        return aten.norm.ScalarOpt_dtype(tensor, p, dtype=dtype)
    return aten.norm(tensor, p, dim, keepdim, dtype=dtype)
