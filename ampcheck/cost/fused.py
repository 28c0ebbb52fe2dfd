"""Makes the ops that CUDA runs as one kernel appear as one in a trace, saving what CUDA saves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck.cost.recorder import Recorder
from ampcheck.cost.trace import Attention
from ampcheck.instrument import private
from ampcheck.instrument.ops import Op, aten, by_name, mapped, op_name, tensors_in
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.private import decomposed
from ampcheck.virtual.fused import ATTENTION, RECURRENT, enabled_backends
from ampcheck.virtual.state import VirtualGpu

# Values for each hidden unit and time step in cuDNN's reserve space: the gates and the states.
_RESERVED = {"lstm": 6, "gru": 5, "rnn_tanh": 2, "rnn_relu": 2}


@dataclass(frozen=True, kw_only=True)
class _Kernel:
    name: str
    options: dict[str, Any]
    recorder: Recorder
    compute: Callable[..., Sequence[Tensor]] | None
    """None on hollow tensors, where `results` is all that is needed."""
    results: Callable[[], list[Tensor]]
    """Empty tensors, laid out as CUDA lays out the results."""
    saved: Callable[[], Tensor]
    scratch: Callable[[], Tensor]


class _AsOneOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: _Kernel, *inputs: Tensor) -> Any:
        with kernel.recorder.paused():
            ctx.kernel, ctx.random_state = kernel, torch.get_rng_state()
            results, saved = kernel.results(), kernel.saved()
            if kernel.compute:
                for result, value in zip(results, kernel.compute(*inputs), strict=True):
                    result.copy_(value)
        kernel.recorder.record(kernel.name, inputs, [*results, saved], kernel.options)
        ctx.save_for_backward(*inputs, results[0], saved)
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
    """Yields each kind of attention that was asked for, and whether this GPU has it fused."""
    before, asked = dict(gpu.fused), dict[Attention, bool]()
    originals = {op: None if hollow else kernel for op, kernel in before.items()}
    gpu.fused[ATTENTION] = partial(_attention, gpu, recorder, originals[ATTENTION], asked)
    gpu.fused |= {op: partial(_recurrent, op, recorder, originals[op]) for op in RECURRENT}
    with Patches() as patches:
        patches.callback(gpu.fused.update, before)
        if hollow:
            softmaxes = {aten.softmax.int: aten._softmax, aten.log_softmax.int: aten._log_softmax}
            kernels: dict[Op, Any] = {
                op: partial(_softmax, op, kernel) for op, kernel in softmaxes.items()
            }
            patches.kernels("AutogradCPU", kernels)
        yield asked


def _softmax(op: Op, kernel: Any, tensor: Tensor, dim: int, dtype: Any = None) -> Any:
    """CUDA widens float16 inside the kernel, where the CPU makes a copy first."""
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
    query, key, value = (named.pop(name) for name in ("query", "key", "value"))
    mask = named.pop("attn_mask", None)
    dtype = str(query.dtype).removeprefix("torch.")
    kind = Attention(dtype, query.shape[-1], mask is not None, enabled_backends(), query.dim() == 4)
    asked[kind] = kind.is_fused(gpu.profile)
    if not asked[kind]:
        with sdpa_kernel(SDPBackend.MATH):
            return decomposed(ATTENTION, *args, **kwargs)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))
    (batch, heads, length, _), size = query.shape, value.shape[-1]
    like = query.new_empty(0)  # Not the query itself, which checkpointing must be free to drop.
    kernel = _Kernel(
        name="attention",
        options={"kind": kind, "causal": bool(named.get("is_causal"))},
        recorder=recorder,
        compute=original and (lambda *tensors: [original(*tensors, **named)]),
        results=lambda: [like.new_empty(batch, length, heads, size).transpose(1, 2)],
        saved=lambda: like.new_empty(batch, heads, length, dtype=torch.float32),
        scratch=lambda: like.new_empty(batch, heads, length, size, dtype=torch.float32),
    )
    return _AsOneOp.apply(kernel, query, key, value, *([] if mask is None else [mask]))[0]


def _recurrent(op: Op, recorder: Recorder, original: Any, *args: Any) -> Any:
    named = by_name(op, args, {})
    states = tensors_in([named["hx"]])
    packed, directions = "batch_sizes" in named, 1 + named["bidirectional"]
    tokens, like = tuple(args[0].shape[:-1]), args[0].new_empty(0)
    shapes = [(*tokens, directions * states[0].shape[-1]), *(state.shape for state in states)]
    reserve = (*tokens, len(states[0]) * _RESERVED[op_name(op)] * states[-1].shape[-1])
    skeleton = mapped(lambda tensor: like, args)

    def compute(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return original(*mapped(lambda _: next(remaining), skeleton))

    steps = len(named["batch_sizes"]) if packed else tokens[named["batch_first"]]
    kernel = _Kernel(
        name="rnn",
        options={"steps": steps, "weights_from": 1 + packed + len(states)},
        recorder=recorder,
        compute=original and compute,
        results=lambda: [like.new_empty(shape) for shape in shapes],
        saved=lambda: like.new_empty(reserve),
        scratch=lambda: like.new_empty(reserve),
    )
    return _AsOneOp.apply(kernel, *tensors_in(args))
