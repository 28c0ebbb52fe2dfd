"""Steps that use FP8 themselves, and the mode `fp8`."""

import sys

import pytest
import torch
from checking import assert_fault, assert_quiet, examine, write_model

from ampcheck.hardware.modes import MODES
from ampcheck.hooks.float8 import rounding_error
from ampcheck.hooks.patching import Patches
from ampcheck.integrations import torchao
from ampcheck.integrations.torch_compile import allow_compiling
from ampcheck.run.precision import precision

BY_HAND = """
    E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

    def best_scale(x, kind):
        return x.abs().max().float().clamp(min=1e-30) / torch.finfo(kind).max

    def product(left, right, kind):
        (a, a_scale), (b, b_scale) = quantised(left, kind), quantised(right.T, E4M3)
        a, b = a.contiguous(), b.contiguous().T
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return product(x, weight.T, E4M3)

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            return product(gradient, weight, E5M2), product(gradient.T, x, E5M2)

    class Layer(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight)

    def make_model():
        layers = nn.Linear(16, 32), nn.GELU(), Layer(32, 32, bias=False), nn.GELU()
        return nn.Sequential(*layers, nn.Linear(32, 4))
"""
CASTS = {
    "one scale for values and gradients": """
    def quantised(x, kind):
        scale = best_scale(x, kind) if FIXED else x.new_tensor(100.0).float()
        return (x.float() / scale).to(kind), scale  # fault
""",
    "a scale that saturates": """
    def quantised(x, kind):
        scale, top = best_scale(x, kind) / (1 if FIXED else 16), torch.finfo(kind).max
        scaled = (x.float() / scale).clamp(-top, top)  # fault
        return scaled.to(kind), scale
""",
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_badly_scaled_cast_is_located(tmp_path, cast):
    assert_fault(tmp_path, BY_HAND + cast, "gradients", "fp8-scale", "bf16", profile="h100")


def test_a_card_without_fp8_fails_a_step_that_uses_it(tmp_path):
    path = write_model(tmp_path, BY_HAND + CASTS["a scale that saturates"], fixed=True)
    verdict = examine(path, "bf16", "a100", ["runs"])["runs"]
    assert verdict.outcome == "failed" and "8.9" in verdict.reason


def test_the_mode_rounds_to_fp8_and_a_healthy_model_survives(tmp_path):
    path = write_model(tmp_path)
    in_fp8, in_bf16 = examine(path, "fp8", "h100"), examine(path, "bf16", "h100", ["gradients"])
    assert_quiet(in_fp8)
    error, bf16_error = (each["gradients"].metrics["gradient_error"] for each in (in_fp8, in_bf16))
    assert error > 4 * bf16_error


def test_the_mode_finds_an_outlier_that_flushes_a_layers_other_inputs(tmp_path):
    changes = """
        class WithOutlier(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(32, 32)
                self.layer.weight.data[:, 16:] = 0

            def forward(self, x):
                x = torch.cat([x, torch.full_like(x, 0.1 if FIXED else 1e7)], 1)
                return self.layer(x)  # fault

        def make_model():
            return nn.Sequential(WithOutlier(), nn.GELU(), nn.Linear(32, 4))
    """
    assert_fault(tmp_path, changes, "gradients", "fp8-scale", "fp8", profile="h100")


def test_the_mode_fails_a_model_that_it_cannot_convert(tmp_path):
    path = write_model(tmp_path, "def make_model():\n    return nn.Linear(16, 4)")
    verdict = examine(path, "fp8", "h100", ["runs"])["runs"]
    assert (verdict.outcome, verdict.reason) == ("failed", "No layer ran in FP8.")


@pytest.mark.parametrize("profile", ["a100", "cpu"])
def test_the_mode_is_skipped_on_a_device_without_fp8(tmp_path, profile):
    assert examine(write_model(tmp_path), "fp8", profile, ["runs"])["runs"].outcome == "skipped"


def test_the_mode_names_its_extra_when_torchao_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    verdict = examine(write_model(tmp_path), "fp8", "h100", ["runs"])["runs"]
    assert verdict.outcome == "error" and "ampcheck[fp8]" in verdict.reason


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_rounding_error_is_the_casts_within_range_and_the_same_beyond(dtype):
    values = torch.rand(1000, generator=torch.Generator().manual_seed(0)) * 400 + 0.1
    error = rounding_error(values, dtype)
    assert torch.equal(values + error, values.to(dtype).float())
    assert torch.equal(rounding_error(values * -(2.0**-40), dtype), error * -(2.0**-40))


def test_a_torchao_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    torchao._float8_forward.cache_clear()  # An earlier test may have imported it.
    verdict = examine(write_model(tmp_path), "fp8", "h100", ["runs"])["runs"]
    assert verdict.outcome == "error" and "a torchao that works with torch" in verdict.reason


def test_the_mode_fp8_compiles_into_one_graph_and_only_once():
    pytest.importorskip("torchao")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: [torch.zeros(())]  # Only the graph matters, and a CPU may lack FP8.

    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 3))
    compiled = torch.compile(lambda x: model(x).sum(), backend=backend, fullgraph=True)
    with Patches() as patches:
        allow_compiling(patches)
        for _ in range(2):  # As in two turns of a timing.
            with precision(MODES["fp8"], "cpu"), torch.autocast("cpu"):
                compiled(torch.ones(16, 16))
    [graph] = graphs
    targets = [str(node.target) for node in graph.graph.nodes]
    assert sum("linear" in target for target in targets) == 1  # The last layer's size is odd.
