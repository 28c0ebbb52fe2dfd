"""Reading a profiler's kernels, on the names and times that an H200 gave."""

import csv
import json
from collections import Counter
from math import prod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from checking import examine, write_model
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from ampcheck import virtual_gpu
from ampcheck.hardware.catalog import find_profile
from ampcheck.performance import kernels, timing
from ampcheck.performance.kernels import Kernels, Unit, kernels_in, unit_of
from ampcheck.performance.tracing import Tracer

pytestmark = pytest.mark.usefixtures("virtual_gpus_are_detected")

RECORDING = Path(__file__).parents[2] / "recordings/steps/ops.csv"
ROWS = list(csv.DictReader(RECORDING.read_text().splitlines()))
MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm")
SIMT = "cutlass::Kernel2<cutlass_80_simt_sgemm_128x256_8x4_nt_align1>"
POINTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>"
NVJET = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"


def units(keep):
    """Of the kernels that took 20 µs or more: the longest of a smaller op may be a helper."""
    slow = (row for row in ROWS if int(row["gpu_us"]) >= 20 * int(row["calls"]))
    return {unit_of(row["longest_kernel"]) for row in slow if keep(SimpleNamespace(**row))}


@pytest.mark.parametrize(
    ("mode", "unit"), [("default", Unit.PLAIN), ("tf32", Unit.TF32), ("fp16", Unit.HALF)]
)
def test_a_matmuls_kernel_shows_its_mode(mode, unit):
    assert units(lambda row: row.op in MATMULS and row.mode == mode) == {unit}


def test_attention_and_convolution_are_told_apart():
    assert units(lambda row: "_cudnn_attention" in row.op) == {Unit.HALF}
    assert units(lambda row: "_efficient_attention" in row.op) == {Unit.TF32}
    assert units(lambda row: row.op == "aten::_conv_depthwise2d") == {Unit.DEPTHWISE}
    for mode, unit in ("default", Unit.TF32), ("bf16", Unit.HALF):
        wanted = ("resnet50_channels_last", mode, "aten::cudnn_convolution")
        assert units(lambda row, wanted=wanted: (row.workload, row.mode, row.op) == wanted) == {
            unit
        }


def test_no_other_op_passes_for_a_product():
    products = ("mm", "conv", "attention", "rnn")
    others = (row for row in ROWS if not any(part in row["op"] for part in products))
    assert {unit_of(row["longest_kernel"]) for row in others} == {None}


def test_the_share_from_times_is_near_the_share_of_the_arithmetic():
    """Mixtral's experts stay in FP32 under autocast, so it has both kinds."""
    ms, flops = Counter(), Counter()
    for row in ROWS:
        if (row["workload"], row["mode"], row["op"]) == ("mixtral_small", "bf16", "aten::mm"):
            left, right, *_ = json.loads(row["shapes"])
            ms[row["longest_kernel"]] += int(row["gpu_us"]) / 1e3
            flops[unit_of(row["longest_kernel"])] += int(row["calls"]) * prod(left) * right[1]
    share = Kernels(ms).tensor_core_share(find_profile("h200"))
    assert share == pytest.approx(flops[Unit.HALF] / flops.total(), abs=0.03)
    assert 0.3 < share < 0.7


def test_every_recorded_kernel_is_recognised():
    assert Kernels({row["longest_kernel"]: 1.0 for row in ROWS}).unrecognised == {}


@pytest.mark.parametrize(("card", "capability", "share"), [("t4", 75, 0), ("a100", 80, 1)])
def test_fp32_attention_uses_tensor_cores_only_from_ampere_on(card, capability, share):
    attention = f"fmha_cutlassF_f32_aligned_64x64_rf_sm{capability}"
    assert Kernels({attention: 1.0}).tensor_core_share(find_profile(card)) == share


def test_fp32_attention_on_a_t4_counts_against_its_16_bit_matmuls():
    t4 = find_profile("t4")
    found = Kernels({"turing_fp16_s1688gemm_fp16": 1.0, "fmha_cutlassB_f32_aligned_sm75": 24.0})
    expected = t4.tensor_tflops / (t4.tensor_tflops + 24 * t4.fp32_tflops)
    assert found.tensor_core_share(t4) == pytest.approx(expected) and expected < 0.5


def event(name, us, device=DeviceType.CUDA, **details):
    return FunctionEvent(0, name, 0, 0, us, device_type=device, **details)


def test_only_the_gpus_own_kernels_count():
    events = [
        event(NVJET, 3000),
        event("my_triton_kernel", 1000),
        event("aten::mm", 50, DeviceType.CPU),
        event("Optimizer.step#AdamW.step", 9000, is_user_annotation=True),
    ]
    assert kernels_in(events, steps=2).ms == {NVJET: 1.5, "my_triton_kernel": 0.5}


@pytest.fixture
def with_triton(tmp_path, monkeypatch):
    """The virtual GPU as a detected card, with a step that has no trace and these kernels."""
    monkeypatch.setattr(timing, "SECONDS", 0.0)
    monkeypatch.setattr(Tracer, "_by", mock.Mock(side_effect=RuntimeError("must be a CUDA tensor")))
    monkeypatch.setattr("ampcheck.numerics.measurements.can_profile", lambda: True)

    def check(name, *events, **settings):
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        profiler.events = lambda: events
        with virtual_gpu("h100"), mock.patch.object(kernels, "new_profiler", lambda: profiler):
            return examine(write_model(tmp_path), "bf16", "detected", [name], **settings)[name]

    return check


def test_tensor_cores_are_measured_where_there_is_no_trace(with_triton):
    healthy = with_triton("tensor_cores", event(NVJET, 100), event(POINTWISE, 900))
    assert (healthy.outcome, healthy.evidence) == ("passed", "measured")
    plain = with_triton("tensor_cores", event(NVJET, 10), event(SIMT, 900))
    assert plain.outcome == "failed" and "simt_sgemm" in plain.findings[0].message


@pytest.mark.parametrize(
    ("limit", "outcome"), [({}, "skipped"), ({"min_tensor_core_share": 0.5}, "error")]
)
def test_the_share_is_unknown_where_unrecognised_kernels_take_much_of_the_time(
    with_triton, limit, outcome
):
    verdict = with_triton("tensor_cores", event(NVJET, 100), event("my_kernel", 900), **limit)
    assert verdict.outcome == outcome and "tensor_core_share" not in verdict.metrics
    assert "unknown: 90%" in verdict.reason and "my_kernel" in verdict.reason


@pytest.mark.parametrize(("busy_us", "outcome"), [(1, "xfailed"), (10**9, "failed")])
def test_an_idle_gpu_excuses_a_step_that_has_no_trace(with_triton, busy_us, outcome):
    verdict = with_triton("speed", event("my_triton_kernel", busy_us), min_speedup=100)
    assert verdict.outcome == outcome
    assert ("too small to keep" in verdict.reason) == (outcome == "xfailed")
