"""Gives torch's CUDA build its kernels: each runs the CPU's kernel on the same memory."""

import ctypes
import warnings

import torch
from torch import _C
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

MAY_MIX_DEVICES = {"copy_", "index", "_index_put_impl_", "fill_", "_pin_memory"}
LAUNCH_NOTHING = {
    "empty", "empty_strided", "set_", "resize_", "record_stream", "is_pinned", "is_set_to",
    "_fused_sdp_choice", "_efficientzerotensor", "_pin_memory",
}  # fmt: skip
ALSO_REPLACED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}


def on_cpu(value):
    """A CPU tensor on the same memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    memory = value.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def copied_to(device, tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    if tensor.numel():
        ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), copy.untyped_storage().nbytes())
    return copy


def require_one_device(name, tensors):
    """CPU scalars may join in, except as a fused Adam's step counts."""
    is_adam = name.startswith("_fused_adam")
    devices = {
        t.device for t in tensors if t.is_cuda or t.dim() or (is_adam and t.dtype == torch.float32)
    }
    if len(devices) > 1 and name not in MAY_MIX_DEVICES and not name.startswith("_foreach"):
        found = sorted(map(str, devices))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {found} (in {name})"
        )


def attention_weights(given):
    """In FP32, with the keys and values repeated for grouped queries. Dropout is left out."""
    query = given["query"].float()
    key, value = (
        given[name].float().repeat_interleave(query.shape[1] // given[name].shape[1], 1)
        for name in ("key", "value")
    )
    scale = given.get("scale") or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given.get("is_causal"):
        scores += torch.full(scores.shape[-2:], -torch.inf, device="cpu").triu(1)
    return torch.ops.aten._safe_softmax(scores, -1), query, key, value, scale


def fused_attention(op, given):
    """Only the result. The backward pass below does not need what a real kernel saves."""
    weights, _, _, value, _ = attention_weights(given)
    is_tensor = [str(each.type) == "Tensor" for each in op._schema.returns[1:]]
    saved = (torch.empty(0, device="cpu") if each else 0 for each in is_tensor)
    return (weights @ value).to(given["query"].dtype), *saved


def fused_attention_backward(op, given):
    weights, query, key, value, scale = attention_weights(given)
    gradient = next(iter(given.values())).float()
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_inputs = of_scores @ key * scale, of_scores.mT @ query * scale, weights.mT @ gradient
    found = [
        each.unflatten(1, (given[name].shape[1], -1)).sum(2)
        for each, name in zip(of_inputs, ("query", "key", "value"), strict=True)
    ]
    return tuple(
        each.to(given["query"].dtype) for each in [*found, of_scores][: len(op._schema.returns)]
    )


def cpu_result(op, name, args, kwargs):
    """The CPU has no cuDNN and no fused attention, and its softmax cannot change the dtype."""
    if name.startswith("_scaled_dot_product_"):
        names = (argument.name for argument in op._schema.arguments)
        compute = fused_attention_backward if name.endswith("backward") else fused_attention
        return compute(op, dict(zip(names, args, strict=False)) | kwargs)
    if name == "cudnn_batch_norm":
        return *torch.ops.aten.native_batch_norm(*args), torch.empty(
            0, dtype=torch.uint8, device="cpu"
        )
    if name == "cudnn_batch_norm_backward":
        inputs, gradient, *statistics, epsilon, _ = args
        return torch.ops.aten.native_batch_norm_backward(
            gradient, inputs, *statistics, True, epsilon, [True] * 3
        )
    if name in ("_softmax", "_log_softmax") and args[2]:
        return op(args[0].float(), args[1], False, **kwargs)
    if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:
        return op(*args[:3], args[0].dtype, **kwargs).to(args[3])
    kinds = (str(argument.type) for argument in op._schema.arguments)
    if any(k == "Tensor" and isinstance(a, int | float) for k, a in zip(kinds, args, strict=False)):
        op = op.overloadpacket  # torch has unwrapped a number, for which there is another overload.
    try:
        return op(*args, **kwargs)
    except NotImplementedError:
        if not name.startswith("avg_pool3d"):
            raise
    dtype = args[0].dtype  # Only CUDA has this kernel in 16 bits.
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
    return op(*args, **kwargs).to(dtype)


def kernel_for(op):
    name = op.overloadpacket.__name__
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]

    def run(args, kwargs):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        require_one_device(name, tensors)
        device = next((t.device for t in tensors if t.is_cuda), kwargs.get("device"))
        cpu_args, cpu_kwargs = tree_map(on_cpu, (args, kwargs))
        if "generator" in cpu_kwargs:
            cpu_kwargs["generator"] = None
        for out in outs:
            cpu_kwargs[out] = tree_map(torch.clone, cpu_kwargs[out])
        result = cpu_result(op, name, cpu_args, cpu_kwargs)
        for out in outs:
            for target, values in zip(
                tree_leaves(kwargs[out]), tree_leaves(cpu_kwargs[out]), strict=True
            ):
                on_cpu(target.resize_(values.shape)).copy_(values)
        if outs and result is not None:
            return kwargs[outs[0]] if len(outs) == 1 else tuple(kwargs[out] for out in outs)

        def on_gpu(value):
            if not isinstance(value, torch.Tensor):
                return value
            if cpu_args and value is cpu_args[0] and op._schema.is_mutable:
                return args[0]
            return copied_to(device, value)

        return tree_map(on_gpu, result)

    def kernel(*args, **kwargs):
        with (
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
            _C._DisableAutocast(),
            _C._AutoDispatchBelowADInplaceOrView(),
        ):
            return run(args, kwargs)

    return kernel


LIBRARY = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    for qualified in _C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if not qualified.startswith("aten::") or name in LAUNCH_NOTHING:
            continue
        if (
            _C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA")
            or qualified in ALSO_REPLACED
        ):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                LIBRARY.impl(op, kernel_for(op), "CUDA", allow_override=True)
torch.cuda._sleep = lambda cycles: None
_C._jit_set_texpr_fuser_enabled(False)  # It would compile kernels of its own.
