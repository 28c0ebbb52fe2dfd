"""A convolution that is computed as one matrix product cannot be told from torch's own."""

from random import Random

import pytest
import torch
from torch.profiler import profile

from ampcheck.instrument import private
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.switches import restoring_tf32
from ampcheck.watch import small_images


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(small_images, "FEWEST_WEIGHTS", 1)
    with Patches() as patches:
        small_images.install(patches)
        yield


def drawn_case(seed):
    """Tensors and options. Most have few enough outputs, and some are in another memory format."""
    random, _ = Random(seed), torch.manual_seed(seed)
    axes = range(random.choice([1, 2, 2, 3]))
    kernel, stride, dilation = ([random.randint(1, most) for _ in axes] for most in (3, 2, 2))
    padding = [random.randint(0, 2) for _ in axes]
    image = [
        max(1, dilation[a] * (kernel[a] - 1) + random.randint(1, 3) - 2 * padding[a]) for a in axes
    ]
    channels = random.choice([1, 3, 8])
    tensors = [torch.randn(random.randint(1, 3), channels, *image)]
    tensors += [torch.randn(512, channels, *kernel), torch.randn(512)][: random.randint(1, 2)]
    if len(axes) == 2 and random.random() < 0.3:
        which = random.randint(0, 1)
        tensors[which] = tensors[which].clone(memory_format=torch.channels_last)
    return tensors, {"stride": stride, "padding": padding, "dilation": dilation}


def results(tensors, options, dtype):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
    output = getattr(torch, f"conv{leaves[0].dim() - 2}d")(*leaves, **options)
    gradient = (torch.arange(output.numel()) % 7 - 3).view(output.shape).to(dtype)
    return output, *torch.autograd.grad(output, leaves, gradient)


def is_by_product(tensors, options, dtype):
    with profile() as profiler:
        results(tensors, options, dtype)
    return "aten::index_select" in {event.name for event in profiler.events()}


def test_values_gradients_and_strides_are_torchs(request):
    cases = [drawn_case(seed) for seed in range(60)]
    expected = [results(*case, torch.float32) for case in cases]
    request.getfixturevalue("installed")
    for case, wanted in zip(cases, expected, strict=True):
        seen = results(*case, torch.float32)
        torch.testing.assert_close(seen, wanted, check_stride=True, rtol=1e-4, atol=2e-3)
    assert 8 < sum(is_by_product(*case, torch.float32) for case in cases[:20]) < 20


def test_bfloat16_is_rounded_once(installed, monkeypatch):
    monkeypatch.setattr(private, "onednn_multiplies_bf16", lambda: True)
    # Sums of small integers are exact in FP32, in any order.
    shapes = (2, 64, 3, 3), (128, 64, 3, 3), (128,)
    case = [torch.randint(-9, 10, shape) for shape in shapes], {"padding": 1}
    assert is_by_product(*case, torch.bfloat16)
    exact = [each.bfloat16() for each in results(*case, torch.float64)]
    torch.testing.assert_close(list(results(*case, torch.bfloat16)), exact, rtol=0, atol=0)


def test_neither_autocast_nor_a_lower_matmul_precision_reaches_it(installed):
    images, weight = torch.randn(1, 32, 3, 3), torch.randn(64, 32, 3, 3, requires_grad=True)
    output = torch.conv2d(images, weight, padding=1)
    [plain] = torch.autograd.grad(output, weight, output, retain_graph=True)
    with torch.autocast("cpu"):
        assert torch.autograd.grad(output, weight, output)[0].equal(plain)
    with restoring_tf32():
        torch.set_float32_matmul_precision("medium")
        assert not is_by_product([images, weight], {}, torch.float32)


@pytest.mark.parametrize(
    "images, bias, options",
    [
        (torch.ones(1, 5, 3, 3), None, {}),
        (torch.ones(1, 4, 2, 2), None, {}),
        (torch.ones(1, 4, 3, 3).double(), None, {}),
        (torch.ones(1, 4, 3, 3), torch.ones(1), {}),
        (torch.ones(1, 4, 3, 3), None, {"stride": 0}),
        (torch.ones(1, 4, 5, 5), None, {"padding": -1}),
    ],
)
def test_a_mistake_gets_torchs_own_error(request, images, bias, options):
    def error():
        with pytest.raises(RuntimeError) as raised:
            torch.conv2d(images, torch.ones(64, 4, 3, 3), bias, **options)
        return str(raised.value)

    expected = error()
    request.getfixturevalue("installed")
    assert error() == expected
