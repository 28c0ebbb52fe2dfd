"""The rules of CUDA's kernels, on sums that can be checked by hand, and in forms that the
recorded probes do not cover. In bfloat16, 256 + 1 is 256."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck import virtual_gpu

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def gpu():
    with virtual_gpu("h100") as opened, torch.device("cuda"):
        yield opened


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def first(*shape):
    """An index that sends everything to the first place."""
    return torch.zeros(shape, dtype=torch.long)


def gradient(function, *shape):
    function(x := ones(*shape).requires_grad_()).sum().backward()
    return x.grad


def upsampled(mode, size, **options):
    def function(x):
        return F.interpolate(x, size, mode=mode, **options)

    return gradient(function, 1, 1, *[1] * len(size))


STALLING = {
    "index_add_": lambda: zeros(2, 1).index_add_(1, first(1024), ones(2, 1024)),
    "index_add out": lambda: torch.index_add(zeros(1), 0, first(1024), ones(1024), out=zeros(0)),
    "scatter_add_": lambda: zeros(2, 1, 3).scatter_add_(1, first(2, 1024, 3), ones(2, 1024, 3)),
    "expanded index": lambda: zeros(1, 3).scatter_add(0, first(1).expand(1024, 3), ones(1024, 3)),
    "scatter_": lambda: zeros(1).scatter_(0, first(1024), 1, reduce="add"),
    "scatter_reduce": lambda: zeros(1).scatter_reduce(0, first(1024), ones(1024), "sum"),
    "wide indexing": lambda: gradient(lambda x: x[first(1024)], 1, 33),
    "cumsum_": lambda: ones(1024, 2).cumsum_(0)[-1],
    "cumsum to 16 bits": lambda: torch.ones(1024, 2).cumsum(0, dtype=torch.bfloat16)[-1],
    "addbmm_": lambda: zeros(1, 1).addbmm_(ones(1024, 1, 1), ones(1024, 1, 1)),
    "linear": lambda: upsampled("linear", [1024]),
    "antialiased": lambda: upsampled("bilinear", [32, 32], antialias=True),
    "max of a bag": lambda: gradient(
        lambda x: F.embedding_bag(first(1024, 1), x, mode="max"), 1, 2
    ),
    "adaptive pooling": lambda: gradient(lambda x: F.adaptive_avg_pool1d(x, 1024), 1, 1),
    "loss of images": lambda: F.nll_loss(-ones(1024, 1, 1, 1), first(1024, 1, 1), reduction="sum"),
}
EXACT = {
    "narrow indexing": lambda: gradient(lambda x: x[first(1024)], 1, 32),
    "indexing the last dimension": lambda: gradient(lambda x: x[:, first(1024)], 64, 1),
    "embedding": lambda: gradient(lambda x: F.embedding(first(1024), x), 1, 64),
    "cumsum of rows": lambda: ones(2, 1024).cumsum(1)[:, -1],
    "nearest": lambda: upsampled("nearest-exact", [8, 8, 16]),
    "loss": lambda: F.nll_loss(-ones(1024, 1), first(1024), reduction="sum"),
}


@pytest.mark.parametrize("name", STALLING | EXACT)
def test_a_sum_of_1024_ones_stalls_where_cuda_keeps_it_in_16_bits(name):
    result = (STALLING | EXACT)[name]()
    assert result.is_cuda
    assert result.unique().tolist() == [256 if name in STALLING else 1024]


def test_deterministic_algorithms_sum_narrow_slices_in_fp32():
    torch.use_deterministic_algorithms(True)
    try:
        assert STALLING["scatter_add_"]().unique().tolist() == [1024]
    finally:
        torch.use_deterministic_algorithms(False)


SHORT_SUMS = {
    "index_add": lambda x: x.index_add(-1, torch.tensor([3, 0, 3]), x[..., :3], alpha=2),
    "scatter mean": lambda x: x.scatter_reduce(
        2, first(1, 2, 4, 3), x[:1, :2, :4, :3], "mean", include_self=False
    ),
    "embedding": lambda x: F.embedding(torch.arange(80).view(2, 40) % 5, x[0, 0], padding_idx=1),
    "cumsum": lambda x: x.cumsum(-1) + x.cumsum(1) + x.flatten().cumsum(0).view_as(x) / 100,
    "cumprod": lambda x: (x + 0.5).cumprod(-1) + x.logcumsumexp(2),
    "bicubic": lambda x: F.interpolate(x, scale_factor=(0.6, 1.7), mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, (2, 3), mode="bicubic", antialias=True),
    "trilinear": lambda x: F.interpolate(x[None], (4, 7, 9), mode="trilinear", align_corners=True),
    "pooling": lambda x: F.avg_pool3d(x, (2, 3, 4), (1, 2, 3), 1, True, count_include_pad=False),
    "divisor": lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    "loss": lambda x: F.nll_loss(x, torch.arange(110).view(2, 5, 11) % 3, ignore_index=1),
}


@pytest.mark.parametrize("name", SHORT_SUMS)
def test_short_sums_and_their_gradients_are_right_within_rounding(name):
    torch.manual_seed(0)
    values, found = torch.rand(2, 3, 5, 11).half(), []
    for dtype in torch.float16, torch.float64:
        result = SHORT_SUMS[name](x := values.to(dtype, copy=True).requires_grad_())
        weights = torch.arange(result.numel()).view_as(result) % 7 + 1
        found.append(
            [result.double(), torch.autograd.grad((result * weights).sum(), x)[0].double()]
        )
    for rounded, exact in zip(*found, strict=True):
        assert (rounded - exact).norm() < 4 * torch.finfo(torch.float16).eps * exact.norm()


@pytest.mark.parametrize(
    "bad",
    [
        lambda: zeros(2).index_add(0, torch.tensor([0, -1]), ones(2)),
        lambda: zeros(2, 3).index_add(0, first(2), ones(2, 1)),
        lambda: zeros(2).scatter_add(0, first(3), ones(2)),
        lambda: ones(1).add_(ones(2), alpha=2),
    ],
)
def test_a_rule_does_not_accept_what_torch_refuses(bad):
    with pytest.raises((RuntimeError, IndexError)):
        bad()


def test_a_scalar_is_rounded_on_the_gpu_and_not_on_the_host():
    x, large = ones(2, dtype=torch.float16) / 1024, torch.tensor(2.0**17)
    assert (x * large).isinf().all() and x.clone().div_(large.long()).eq(0).all()
    for product in x * large.cpu(), large.cpu() * x, (x * 0).sub_(x, alpha=-(2.0**17)):
        assert product.tolist() == [128, 128]
    assert (ones(1, dtype=torch.float16) * -60000).add_(70000).item() == 10000


def test_an_optimizers_decay_is_not_rounded_before_it_is_applied():
    momentum = torch.arange(128.0, 256).bfloat16()
    expected = (momentum.float() * 0.9).bfloat16()
    torch._foreach_mul_([momentum], 0.9)
    assert momentum.equal(expected)


def test_batch_norm_saves_fp32_statistics_and_still_updates_its_running_ones():
    norm, x = nn.BatchNorm1d(1, momentum=0.5).half(), torch.tensor([[1.0], [3.0]]).half()
    norm(x)
    assert (norm.running_mean.item(), norm.running_var.item()) == (1, 1.5)
    saved = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 0.0)[1:]
    assert [(each.dtype, each.item()) for each in saved] == [(torch.float32, 2), (torch.float32, 1)]


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda: ones(1, dtype=torch.float16).fill_(1e9), "without overflow"),
        (lambda: ones(2).normal_(generator=torch.Generator()), "'cuda' device type for generator"),
        (lambda: torch.rand(2, device="cpu", generator=torch.Generator("cuda")), "'cpu' device"),
        (lambda: torch.histogram(torch.ones(2)), "'CUDA' backend"),
        (lambda: ones(2).tensor_split(first(1)), "to be on cpu"),
        (lambda: ones(2, 2).to_sparse() @ ones(2, 2), "addmm_sparse_cuda"),
        (lambda: torch.mm(ones(2, 2), ones(2, 2), out_dtype=torch.float16), "out_dtype must be"),
    ],
)
def test_what_cuda_refuses_raises_as_it_does(refused, message):
    with pytest.raises(RuntimeError, match=message):
        refused()


def test_out_dtype_keeps_the_sum_in_fp32():
    row = ones(1, 1, 257)
    assert torch.bmm(row, row.mT, out_dtype=torch.float32).item() == 257


def test_only_cudnn_before_torch_2_12_lets_a_fully_masked_row_attend(gpu):
    gpu.profile = replace(gpu.profile, torch_release=(2, 11))
    q, events = ones(1, 1, 2, 8), []
    gpu.notice = events.append

    def rows(mask):
        return F.scaled_dot_product_attention(q, q, q, mask)[0, 0, :, 0].tolist()

    assert (rows(torch.eye(2).bool()), gpu.consulted, events) == ([1, 1], set(), [])
    mask = torch.tensor([[True, False], [False, False]])
    assert (rows(mask), events) == ([1, 1], ["empty attention rows"])
    assert "capability" in gpu.consulted
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert rows(mask) == [1, 0]
    with virtual_gpu(replace(gpu.profile, torch_release=(2, 12))):
        assert rows(mask) == [1, 0]
    with virtual_gpu("a100"):
        assert rows(mask) == [1, 0]
        with pytest.raises(RuntimeError, match="invalid dtype for bias"):
            rows(torch.zeros(2, 2))


@pytest.mark.parametrize(("minor", "is_misread"), [(13, True), (14, False)])
def test_cudnn_misreads_an_fp32_mask_before_torch_2_14(gpu, minor, is_misread):
    gpu.profile = replace(gpu.profile, torch_release=(2, minor))
    q, values = ones(1, 1, 2, 8), torch.tensor([[0.0], [1.0]]).bfloat16().repeat(1, 1, 1, 8)
    result = F.scaled_dot_product_attention(q, q, values, torch.tensor([[-64.0, 0], [-64.0, 0]]))
    assert bool((result != 1).any()) == is_misread
