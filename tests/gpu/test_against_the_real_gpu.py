"""Compares the virtual GPU with the real one. `nox -s gpu` runs it; elsewhere it is skipped."""

import copy
import os
from dataclasses import replace

import pytest
import torch
from torch import nn

from ampcheck import virtual_gpu
from ampcheck.hardware.detect import detect_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

ON_STUB = "STUB_GPUS" in os.environ
LAYERS = {
    "linear": (lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)), (32, 64)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)), (4, 8, 16, 16)),
    "conv3d": (lambda: nn.Sequential(nn.Conv3d(8, 8, 3), nn.AvgPool3d(2)), (2, 8, 8, 8, 8)),
    "attention": (lambda: nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu"), (16, 4, 64)),
    "lstm": (lambda: nn.LSTM(32, 32, 2), (8, 4, 32)),
}


def forward_and_backward(layer, x, dtype, device):
    layer, x = copy.deepcopy(layer).to(device), x.to(device)
    with torch.autocast("cuda", dtype):
        output = layer(x)
    output = output[0] if isinstance(output, tuple) else output
    weights = torch.arange(output.numel(), device=device).sin().view(output.shape)
    (output * weights).sum().backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])
    return output.detach().cpu(), gradient.cpu()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_dtypes_are_equal_and_values_agree_within_rounding(name, dtype):
    profile = detect_gpu()
    if dtype == torch.bfloat16 and not profile.has_bf16_and_tf32:
        pytest.skip("bf16 needs compute capability 8.0")
    if name == "lstm" and ON_STUB:
        pytest.skip("the stub driver has no cuDNN")
    torch.manual_seed(0)
    make_layer, shape = LAYERS[name]
    layer, x = make_layer(), torch.randn(shape)
    real = forward_and_backward(layer, x, dtype, f"cuda:{profile.device_index}")
    with virtual_gpu(replace(profile, real=False)):
        virtual = forward_and_backward(layer, x, dtype, "cuda")
    for simulated, measured in zip(virtual, real, strict=True):
        assert simulated.dtype == measured.dtype
        error = (simulated.float() - measured.float()).norm() / measured.float().norm()
        assert error < 8 * torch.finfo(dtype).eps


@pytest.mark.skipif(ON_STUB, reason="the stub driver rounds as the CPU does")
@pytest.mark.filterwarnings("ignore")
def test_the_probes_agree(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "recordings/arithmetic")
    import fidelity

    profile = detect_gpu()
    with torch.cuda.device(profile.device_index):
        real = fidelity.observe_all()
    if not profile.has_bf16_and_tf32:
        real = {key: seen for key, seen in real.items() if not key.endswith(("bfloat16", "bf16"))}
    wrong = fidelity.disagreements(real, replace(profile, real=False))
    assert len(wrong) <= len(real) * fidelity.SLACK, "\n".join(map(": ".join, wrong.items()))
