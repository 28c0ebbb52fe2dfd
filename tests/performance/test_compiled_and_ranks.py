"""Traces of compiled steps, what each block is for, and the memory of one rank among several."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

from ampcheck import virtual_gpu
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import MODES
from ampcheck.performance.cost.capture import capture, state_of
from ampcheck.performance.cost.memory import live_peak, memory_split, step_memory
from ampcheck.performance.cost.ranks import Layers, Ranks, layers_of
from ampcheck.performance.cost.rules import work_of

H200, BF16 = find_profile("h200"), MODES["bf16"]
ROWS, WIDTH = 512, 64
HIDDEN_BYTES = ROWS * WIDTH * 2


class Gate(nn.Module):
    """An activation that is written out by hand, so that eager mode keeps several results."""

    def forward(self, x):
        return x * torch.tanh(x + x * x * x)


def layers(depth=4):
    pairs = ((nn.Linear(WIDTH, WIDTH, bias=False), Gate()) for _ in range(depth))
    return nn.Sequential(*(nn.Sequential(*pair) for pair in pairs))


def traced_steps(model, wrap=lambda model: model):
    with virtual_gpu(H200), capture(torch.device("cuda")) as captured:
        with captured.recorder.paused():
            forward, batch = wrap(model.cuda()), torch.ones(ROWS, WIDTH, device="cuda")
        captured.recorder.adopt(state_of(model))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in "warm-up", "steady":
            captured.recorder.mark_steady()
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(batch).sum()
            loss.backward()
            optimizer.step()
        return captured.recorder.trace()


def steady_calls(trace):
    return [trace.calls[number] for number in trace.steady_ops]


def test_a_compiled_layer_keeps_only_what_its_matmuls_read_and_write():
    def growth(wrap):
        return live_peak(traced_steps(layers(8), wrap)) - live_peak(traced_steps(layers(4), wrap))

    weights = WIDTH * WIDTH * (4 + 8 + 2)  # The weight, AdamW's two moments and autocast's copy.
    assert growth(torch.compile) == 4 * (2 * HIDDEN_BYTES + weights)
    assert growth(lambda model: model) == 4 * (4 * HIDDEN_BYTES + weights)


def test_a_compiled_activation_is_one_kernel_each_way():
    calls = steady_calls(traced_steps(layers(), torch.compile))
    assert not {"tanh", "tanh_backward", "mul"} & {call.name for call in calls}
    fused = [call for call in calls if call.name == "compiled" and call.outputs]
    moved = [work_of(call).kernels[0].bytes / HIDDEN_BYTES for call in fused]
    assert moved.count(2) == 4  # Forward reads the matmul's result, and writes its own.
    assert moved.count(3) >= 3  # Backward reads that again, and the gradient.


def test_a_library_is_told_that_it_is_being_compiled():
    answers = []

    class Asking(nn.Linear):
        def forward(self, x):
            answers.append(torch.compiler.is_compiling())
            return super().forward(x)

    traced_steps(nn.Sequential(Asking(WIDTH, 8), torch.compile(Asking(8, 8))))
    assert answers == [False, True] * 2


def test_flex_attention_keeps_no_scores():
    class Attending(nn.Linear):
        def forward(self, x):
            heads = super().forward(x)[None, None]
            return torch.compile(flex_attention)(heads, heads, heads)

    trace = traced_steps(Attending(WIDTH, 16))
    assert {"attention", "attention_backward"} <= {call.name for call in trace.calls}
    assert live_peak(trace) < ROWS * ROWS * 2


def test_composite_ops_are_taken_apart_under_inference_mode():
    with virtual_gpu(H200), capture(torch.device("cuda")) as captured, torch.inference_mode():
        x = torch.ones(2, 2, 8, 8, device="cuda")
        F.scaled_dot_product_attention(F.linear(x, x[0, 0]), x, x)
        calls = captured.recorder.trace().calls
    assert {"mm", "attention"} <= {call.name for call in calls}
    assert not any(work_of(call).guessed for call in calls)


def test_memory_is_split_by_what_each_block_is_for():
    trace, weights = traced_steps(layers()), 4 * WIDTH * WIDTH * 4
    split = memory_split(trace, BF16)
    assert split[:3] == (1.5 * weights, weights, 2 * weights)
    assert 16 * HIDDEN_BYTES < split.activations < live_peak(trace) < sum(split)


def test_the_layers_that_fsdp_would_gather():
    model = nn.ModuleDict({"embed": nn.Embedding(100, WIDTH), "body": layers()})
    assert layers_of(model) == Layers(largest=WIDTH * WIDTH, rest=100 * WIDTH)


def test_ddp_adds_its_buckets_and_fsdp_divides_the_state():
    model = layers(16)
    trace, weights = traced_steps(model), 16 * WIDTH * WIDTH * 4
    ddp, fsdp = (Ranks(count=8, sharded=s, layers=layers_of(model)) for s in (False, True))
    alone, replicated = (step_memory(trace, H200, BF16, r).peak_mib for r in (Ranks(), ddp))
    assert replicated - alone == pytest.approx(weights / 2**20)
    split = memory_split(trace, BF16, fsdp)
    assert (split.gradients, split.optimizer) == (weights / 8, 2 * weights / 8)
    # Three layers and one layer's gradient in 16 bits, and two reduce-scatters in FP32.
    assert split.weights == weights / 8 + WIDTH * WIDTH * (4 * 2 + 2 * 4)


def test_a_storage_that_is_emptied_and_refilled_counts_only_while_it_is_full():
    with virtual_gpu(H200), capture(torch.device("cuda")) as captured:
        first, second = (torch.ones(1000, device="cuda").untyped_storage().resize_(0) for _ in "12")
        for storage in first, second:
            storage.resize_(6000).resize_(0)
        assert live_peak(captured.recorder.trace()) == 6000
