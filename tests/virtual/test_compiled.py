"""Compiled code keeps what it fuses in FP32, and flex_attention runs without a compiler."""

import threading

import pytest
import torch
from checking import examine, write_model
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from ampcheck import virtual_gpu
from ampcheck.virtual.compiled import compiled_region


def root_of_square(x):
    """300 squared is beyond float16."""
    return (x * x).sqrt()


COMPILED_EARLIER = torch.compile(root_of_square)


@pytest.fixture
def x():
    with virtual_gpu("a100"):
        yield torch.full((2, 2), 300.0, dtype=torch.float16, device="cuda", requires_grad=True)


@pytest.mark.parametrize(
    "function",
    [
        COMPILED_EARLIER,
        torch.compile(lambda x: (x * x).T[:1].float().mean(0).half().sqrt().expand(2, 2)),
        torch.compile(lambda x: x.clone().mul_(x).sqrt_()),
        torch.compile(lambda x: torch.compile(torch.square)(x).sqrt()),
        torch.compile(lambda x: checkpoint(root_of_square, x, use_reentrant=False)),
    ],
)
def test_fused_ops_do_not_round_between_them_forward_or_backward(x, function):
    result = function(x)
    assert (result.dtype, result.is_cuda, result.unique().tolist()) == (x.dtype, True, [300])
    assert torch.autograd.grad(result.sum(), x)[0].sum() == 4


@pytest.mark.parametrize(
    "function",
    [
        root_of_square,
        lambda x: torch.compile(torch.square)(x).sqrt(),
        lambda x: torch.compile(torch.sqrt)(torch.compile(torch.square)(x)),
        torch.compile(lambda x: (x * x) @ torch.full_like(x, 1e-3)),
        torch.compile(lambda x: torch.compiler.disable(root_of_square)(x)),
        torch.compile(lambda x: x.detach().mul_(x.detach()).sqrt()),
    ],
)
def test_what_is_stored_is_rounded(x, function):
    assert function(x).isinf().all()


CANCELLING = """
    def shifted(x):
        return (x + 2000) - 2000

    class Shifted(nn.Linear):
        def forward(self, x):
            return (torch.compile(shifted) if FIXED else shifted)(super().forward(x))

    make_model = lambda: Shifted(16, 4)
"""


@pytest.mark.parametrize(
    ("is_compiled", "expected"), [(True, ("passed", "simulated")), (False, ("failed", "measured"))]
)
def test_fusion_is_simulated_on_a_real_device_and_labelled_so(tmp_path, is_compiled, expected):
    model = write_model(tmp_path, CANCELLING, fixed=is_compiled)
    verdict = examine(model, profile="cpu", mode="bf16", checks=["gradients"])["gradients"]
    assert (verdict.outcome, verdict.evidence) == expected


def test_an_op_of_the_backward_pass_knows_its_region(x):
    seen = []

    def noted(tensor):
        seen.append(compiled_region())
        (result := tensor * 2).register_hook(lambda _: seen.append(compiled_region()))
        return result

    noted(torch.compile(noted)(noted(x))).sum().backward()
    assert seen[1] is not None
    assert seen == [None, seen[1], None] * 2


@pytest.mark.filterwarnings("error:flex_attention")
def test_flex_attention_is_attention_with_its_mask_and_bias():
    with virtual_gpu("a100"):
        query = torch.randn(1, 4, 16, 16, device="cuda", requires_grad=True)
        key, bias = query[:, :2], torch.randn(16, 16, device="cuda", requires_grad=True)
        causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, "cuda")
        flexible = torch.compile(flex_attention)(
            query, key, key, lambda score, b, h, q, k: score + bias[q][k], causal, enable_gqa=True
        )
        mask = bias + torch.full_like(bias, -torch.inf).triu(1)
        plain = F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
        gradients = [torch.autograd.grad(each.sum(), (query, bias)) for each in (flexible, plain)]
        torch.testing.assert_close((flexible, gradients[0]), (plain, gradients[1]))


def test_a_thread_that_outlives_the_gpu_leaves_torch_as_it_was():
    started, released = threading.Event(), threading.Event()
    with virtual_gpu("t4"):
        (thread := threading.Thread(target=lambda: (started.set(), released.wait()))).start()
        started.wait()
    released.set()
    thread.join()
    assert not is_in_torch_dispatch_mode()
