"""Records each op that CUDA runs as one fused kernel as a single op in the trace.

The CPU would decompose attention, RNNs and RMSNorm. Here they also save for the backward pass just
the tensors that CUDA's kernels save.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck.hardware.attention import Attention
from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, aten, by_name, dtype_name, mapped, op_name, tensors_in
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.private import decomposed
from ampcheck.performance.cost.recorder import Recorder
from ampcheck.virtual.attention import ATTENTION, FLEX, kind_of_call
from ampcheck.virtual.fused import RECURRENT
from ampcheck.virtual.state import VirtualGpu

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True, kw_only=True)
class _Kernel:
    """Describes one fused kernel: what it computes, returns, saves and uses as scratch space."""

    name: str
    options: dict[str, Any]
    recorder: Recorder
    compute: Callable[..., Sequence[Tensor]] | None
    """Computes the real results. It is None on hollow tensors, which need only `results`."""
    results: Callable[[], list[Tensor]]
    """Returns empty result tensors with the shapes and strides that CUDA gives them."""
    saved: Callable[[], Tensor]
    scratch: Callable[[], Tensor]
    saves_result: bool = True


class _AsOneOp(torch.autograd.Function):
    """Runs a `_Kernel`, and records one op for its forward pass and one for its backward pass."""

    @staticmethod
    def forward(ctx: Any, kernel: _Kernel, *inputs: Tensor) -> Any:
        with kernel.recorder.paused():
            ctx.kernel, ctx.random_state = kernel, torch.get_rng_state()
            results, saved = kernel.results(), kernel.saved()
            if kernel.compute:
                for result, value in zip(results, kernel.compute(*inputs), strict=True):
                    result.copy_(value)
        kernel.recorder.record(kernel.name, inputs, [*results, saved], kernel.options)
        ctx.save_for_backward(*inputs, results[0] if kernel.saves_result else None, saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        kernel, inputs = ctx.kernel, ctx.saved_tensors[:-2]
        needed = ctx.needs_input_grad[1:]
        with kernel.recorder.paused(), private.no_function_modes():
            scratch = kernel.scratch()
            if kernel.compute:
                found = _recomputed_gradients(ctx, inputs, incoming)
            else:
                found = [torch.empty_like(t) for t, n in zip(inputs, needed, strict=True) if n]
        kernel.recorder.record(f"{kernel.name}_backward", inputs, [*found, scratch], kernel.options)
        gradients = iter(found)
        return None, *(next(gradients) if need else None for need in needed)


def _recomputed_gradients(ctx: Any, inputs: Sequence[Tensor], incoming: Any) -> list[Tensor]:
    needed = ctx.needs_input_grad[1:]
    leaves = [t.detach().requires_grad_(need) for t, need in zip(inputs, needed, strict=True)]
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.set_rng_state(ctx.random_state)
        results = ctx.kernel.compute(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return list(torch.autograd.grad(results, wanted, incoming, materialize_grads=True))


@contextmanager
def fused_kernels(
    gpu: VirtualGpu, recorder: Recorder, hollow: bool
) -> Iterator[dict[Attention, bool]]:
    """Replaces the virtual GPU's fused kernels with versions that are recorded as single ops.

    Yields a dict that maps each kind of attention call that runs to whether this GPU fuses it.
    """
    before, asked = dict(gpu.fused), dict[Attention, bool]()
    originals = {op: None if hollow else kernel for op, kernel in before.items()}
    gpu.fused[ATTENTION] = partial(_attention, gpu, recorder, originals[ATTENTION], asked)
    gpu.fused[FLEX] = partial(_flex_attention, recorder, originals[FLEX])
    gpu.fused |= {op: partial(_recurrent, op, recorder, originals[op]) for op in RECURRENT}
    with Patches() as patches:
        patches.callback(gpu.fused.update, before)
        if hollow:
            softmaxes = {aten.softmax.int: aten._softmax, aten.log_softmax.int: aten._log_softmax}
            kernels: dict[Op, Any] = {
                op: partial(_softmax, op, kernel) for op, kernel in softmaxes.items()
            }
            kernels[aten.rms_norm.default] = partial(_rms_norm, recorder)
            patches.kernels("AutogradCPU", kernels)
        yield asked


def _softmax(op: Op, kernel: Any, tensor: Tensor, dim: int, dtype: Any = None) -> Any:
    """Runs softmax as CUDA does, which upcasts float16 in the kernel.

    The CPU makes a copy first.
    """
    with private.no_function_modes():
        if tensor.dtype == torch.float16 and dtype == torch.float32:
            return kernel(tensor, dim, True)
        return decomposed(op, tensor, dim, dtype)


def _attention(
    gpu: VirtualGpu,
    recorder: Recorder,
    original: Any,
    asked: dict[Attention, bool],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    named = by_name(ATTENTION, args, kwargs)
    kind = kind_of_call(named)
    query, key, value = (named.pop(name) for name in ("query", "key", "value"))
    mask = named.pop("attn_mask", None)
    asked[kind] = kind.is_fused(gpu.profile)
    if not asked[kind]:
        with sdpa_kernel(SDPBackend.MATH), recorder.labelled("fallback", kind):
            return decomposed(ATTENTION, *args, **kwargs)
    if is_unbatched := query.dim() == 3:
        query, key, value = query[None], key[None], value[None]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))
    if mask is not None and mask.requires_grad:  # The kernel writes a gradient for every score.
        mask = mask.expand(*query.shape[:3], key.shape[2])
    compute = original and (lambda *tensors: [original(*tensors, **named)])
    result = _fused_attention(recorder, kind, compute, *tensors_in([query, key, value, mask]))
    return result.squeeze(0) if is_unbatched else result


def _flex_attention(
    recorder: Recorder, original: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Records FlexAttention as a kernel like flash attention. Masked-out blocks are counted too."""
    dtype, backends = dtype_name(query.dtype), frozenset({"flash", "efficient"})
    kind = Attention(dtype, query.shape[-1], has_mask=False, enabled=backends, is_flex=True)
    compute = original and (lambda *tensors: original(*tensors, *rest)[:1])
    result = _fused_attention(recorder, kind, compute, query, key, value)
    statistics = query.new_zeros(query.shape[:3], dtype=torch.float32)
    return result, statistics, statistics


def _fused_attention(recorder: Recorder, kind: Attention, compute: Any, *inputs: Tensor) -> Tensor:
    (batch, heads, length, _), size = inputs[0].shape, inputs[2].shape[-1]
    # Do not capture the query, which checkpointing must be able to free.
    like = inputs[0].new_empty(0)
    kernel = _Kernel(
        name="attention",
        options={"kind": kind},
        recorder=recorder,
        compute=compute,
        results=lambda: [like.new_empty(batch, length, heads, size).transpose(1, 2)],
        saved=lambda: like.new_empty(batch, heads, length, dtype=torch.float32),
        scratch=lambda: like.new_empty(batch, heads, length, size, dtype=torch.float32),
    )
    return _AsOneOp.apply(kernel, *inputs)[0]


def _rms_norm(
    recorder: Recorder, tensor: Tensor, shape: list[int], weight: Any = None, eps: Any = None
) -> Tensor:
    """Records RMSNorm as the one kernel that CUDA has if the weight and input share a dtype."""
    with private.no_function_modes():
        if weight is not None and weight.dtype != tensor.dtype:
            return decomposed(aten.rms_norm.default, tensor, shape, weight, eps)
        like, size = tensor.new_empty(0), tensor.shape
        kernel = _Kernel(
            name="_fused_rms_norm",
            options={"normalized_shape": tuple(shape)},
            recorder=recorder,
            compute=None,
            results=lambda: [like.new_empty(size)],
            saved=lambda: like.new_empty(size[: -len(shape)], dtype=torch.float32),
            scratch=lambda: like.new_empty(0),
            saves_result=False,
        )
        return _AsOneOp.apply(kernel, *tensors_in([tensor, weight]))[0]


def _recurrent(op: Op, recorder: Recorder, original: Any, *args: Any) -> Any:
    named = by_name(op, args, {})
    states = tensors_in([named["hx"]])
    packed, directions = "batch_sizes" in named, 1 + named["bidirectional"]
    tokens, like = tuple(args[0].shape[:-1]), args[0].new_empty(0)
    shapes = [(*tokens, directions * states[0].shape[-1]), *(state.shape for state in states)]
    # For each unit and time step, cuDNN reserves the gates, the cell of an LSTM or a GRU, and the
    # output of every layer but the last. Only the LSTM's size is checked against a recording.
    gates, layers, units = _GATES[op_name(op)], len(states[0]), states[-1].shape[-1]
    reserve = (*tokens, (layers * (gates + (gates > 1) + 1) - directions) * units)
    skeleton = mapped(lambda tensor: like, args)

    def compute(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return original(*mapped(lambda _: next(remaining), skeleton))

    def results() -> list[Tensor]:
        """Returns the empty outputs. cuDNN stores them time-major, even with `batch_first`."""
        if packed or not named["batch_first"]:
            return [like.new_empty(shape) for shape in shapes]
        batch, length, width = shapes[0]
        sequence = like.new_empty(length, batch, width).transpose(0, 1)
        return [sequence, *map(like.new_empty, shapes[1:])]

    steps = len(named["batch_sizes"]) if packed else tokens[named["batch_first"]]
    kernel = _Kernel(
        name="rnn",
        options={"steps": steps, "weights_from": 1 + packed + len(states)},
        recorder=recorder,
        compute=original and compute,
        results=results,
        saved=lambda: like.new_empty(reserve),
        scratch=lambda: like.new_empty(*tokens, layers * gates * units),
    )
    return _AsOneOp.apply(kernel, *tensors_in(args))
