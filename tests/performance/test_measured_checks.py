"""`memory` and `speed` on the device at hand. The virtual GPU stands in for a detected card."""

import json
import math
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from checking import examine, write_model

from ampcheck import virtual_gpu
from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.drivers.module import Module
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.detect import detect_gpu
from ampcheck.hardware.modes import MODES
from ampcheck.performance import emulation, timing
from ampcheck.performance.cost.capture import capture
from ampcheck.performance.timing import FEWEST_ROUNDS, Stopwatch, Timing
from ampcheck.performance.tracing import Tracer

pytestmark = pytest.mark.usefixtures("virtual_gpus_are_detected")

WIDE = """
    def make_model():
        return nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 4))
"""


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.0)


def on_detected(path, check, **settings):
    with virtual_gpu("t4"):
        return examine(path, "fp16", "detected", [check], **settings)[check]


def on_cpu(path, check, **settings):
    return examine(path, "bf16", "cpu", [check], **settings)[check]


def test_noise_does_not_fail_equal_speeds_and_does_not_hide_half_the_speed():
    noise = random.Random(0)

    def times(scale):
        return [scale * noise.lognormvariate(0, 0.1) for _ in range(FEWEST_ROUNDS)]

    def fails(scale):
        return Timing(step_ms=times(scale), baseline_ms=times(1)).highest_plausible < 1

    assert not any(fails(1) for _ in range(500))
    assert all(fails(2) for _ in range(500))


def test_noise_is_the_usual_rounds_and_no_outliers():
    assert Timing(step_ms=[1] * 5, baseline_ms=[2, 2.2, 1.8, 2.1, 50]).noise == pytest.approx(
        1 / 21
    )


def test_cpu_memory_is_measured_but_a_production_batch_is_not_allocated(tmp_path):
    path = write_model(tmp_path, WIDE)
    measured, estimated = on_cpu(path, "memory"), on_cpu(path, "memory", batch_size=2**24)
    assert (measured.evidence, estimated.evidence) == ("measured", "estimated")
    assert estimated.metrics["peak_mib"] > 2**24 * 256 * 2 * 2 / 2**20
    assert estimated.outcome == "passed"


def test_the_cpu_is_weighed_and_estimated_from_one_trace(tmp_path):
    with mock.patch("ampcheck.performance.tracing.capture", wraps=capture) as captures:
        verdict = on_cpu(write_model(tmp_path, WIDE), "memory")
    assert verdict.evidence == "measured" and verdict.metrics["baseline_peak_mib"] > 0
    assert captures.call_count == 2  # The mode's, and the baseline's.


@pytest.mark.parametrize(("has_bf16", "reason"), [(False, "no bf16"), (True, "too small")])
def test_no_gain_is_expected_of_this_cpu_step(tmp_path, has_bf16, reason):
    with mock.patch("ampcheck.checks._costing.cpu_has_bf16", lambda: has_bf16):
        verdict = on_cpu(write_model(tmp_path), "speed")
    assert (verdict.outcome, verdict.evidence) == ("xfailed", "measured")
    assert reason in verdict.reason and verdict.metrics["step_ms"] > 0
    assert verdict.metrics["noise"] >= 0
    assert len(verdict.series["rounds_ms"]) == (timing.FEW_ROUNDS if has_bf16 else 1)


@pytest.mark.parametrize("check", ["memory", "speed"])
def test_a_step_written_for_cuda_is_skipped_on_the_cpu(tmp_path, check):
    step = (
        "def train_step(m, b, optimizer, scaler): return finish(forward(m, b), optimizer, scaler)"
    )
    verdict = on_cpu(write_model(tmp_path, step), check)
    assert (verdict.outcome, verdict.reason) == ("skipped", "The step is written for CUDA.")


def test_a_gpus_memory_comes_from_its_allocator(tmp_path):
    verdict = on_detected(write_model(tmp_path, WIDE), "memory", batch_size=1024)
    assert (verdict.outcome, verdict.evidence) == ("passed", "measured")
    # At the peak three hidden activations live: Linear's, GELU's and its gradient.
    assert verdict.metrics["baseline_peak_mib"] == pytest.approx(3, rel=0.1)


def test_a_rocm_card_is_measured_and_its_estimates_are_skipped(tmp_path):
    with virtual_gpu("h100"):
        card = replace(detect_gpu(), name="mi210", tensor_tflops=0, rocm_architecture="gfx90a")
        with mock.patch("ampcheck.hardware.selection.detect_gpu", lambda index: card):
            checks = ["memory", "speed", "tensor_cores"]
            found = examine(write_model(tmp_path), "bf16", "detected", checks, min_speedup=0.01)
    assert [verdict.outcome for verdict in found.values()] == ["passed", "passed", "skipped"]
    assert all("runs ROCm" in verdict.reason for verdict in found.values())
    assert found["memory"].evidence == found["speed"].evidence == "measured"
    assert found["memory"].metrics["batch_size"] == 32


def test_running_out_of_memory_is_a_finding(tmp_path):
    loss = """
        from ampcheck.virtual.gpu import active_gpu

        def compute_loss(model, batch):
            if active_gpu().rounds:  # Only where the step really runs: a trace allocates nothing.
                raise torch.OutOfMemoryError("CUDA out of memory")
            return model(batch[0]).sum()
    """
    memory, speed = (on_detected(write_model(tmp_path, loss), name) for name in ("memory", "speed"))
    assert (memory.outcome, memory.findings[0].code) == ("failed", "out-of-memory")
    assert (speed.evidence, speed.findings[0].code) == ("estimated", "out-of-memory")


def test_a_step_with_a_cuda_extension_is_measured_without_an_estimate(tmp_path, monkeypatch):
    loss = """
        def compute_loss(model, batch):
            if len(batch[0]) > 1000:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return model(batch[0]).float().mean()
    """
    path = write_model(tmp_path, loss)
    refusal = RuntimeError("x must be a CUDA tensor")
    monkeypatch.setattr(Tracer, "_by", mock.Mock(side_effect=refusal))
    memory, speed = on_detected(path, "memory"), on_detected(path, "speed", min_speedup=100)
    assert (memory.outcome, memory.evidence) == ("passed", "measured")
    assert memory.metrics["peak_mib"] > 0 and memory.metrics["max_batch"] is None
    assert (speed.outcome, speed.evidence) == ("failed", "measured")
    assert "cannot simulate a CUDA extension" in on_detected(path, "tensor_cores").reason
    too_large = on_detected(path, "memory", batch_size=2000)
    assert (too_large.outcome, too_large.findings[0].code) == ("failed", "out-of-memory")


@pytest.mark.parametrize(
    ("fp16_ms", "outcome", "seconds", "rounds"),
    [
        (5, "passed", 0.19, 12),
        (5, "passed", 0, 5),  # No further round could change that verdict.
        (10.2, "passed", 0, 9),
        (20, "failed", 0, 9),
    ],
)
def test_a_gpu_is_timed_in_alternating_synchronized_rounds(
    tmp_path, monkeypatch, fp16_ms, outcome, seconds, rounds
):
    """The clock moves only on `synchronize`, as if the kernels ran after their launch."""
    monkeypatch.setattr(timing, "SECONDS", seconds)
    path = write_model(
        tmp_path,
        """
        def compute_loss(model, batch):
            torch.cuda.queued(torch.is_autocast_enabled("cuda"))
            return F.cross_entropy(model(batch[0]), batch[1])
        """,
    )
    queue, order, clock = [], [], [0.0]

    def synchronize(device=None):
        clock[0] += sum(fp16_ms if mixed else 10 for mixed in queue) / 1e3
        order.extend(queue)
        queue.clear()

    with (
        virtual_gpu("t4"),
        mock.patch("torch.cuda.queued", queue.append, create=True),
        mock.patch("torch.cuda.synchronize", synchronize),
        mock.patch("ampcheck.performance.timing.perf_counter", lambda: clock[0]),
    ):
        fast_host = replace(detect_gpu(), host_us_per_op=0.01, bandwidth_gb_s=0.1)
        with mock.patch("ampcheck.hardware.selection.detect_gpu", lambda index: fast_host):
            verdict = examine(path, "fp16", "detected", ["speed"])["speed"]
    assert (verdict.outcome, verdict.evidence) == (outcome, "measured")
    assert verdict.metrics["speedup"] == pytest.approx(10 / fp16_ms)
    assert len(verdict.series["rounds_ms"]) == rounds
    assert order[-2 * rounds :] == [False, True] * rounds


@pytest.mark.slow
def test_pytest_benchmark_saves_the_rounds(pytester):
    write_model(pytester.path)
    choice = ["--ampcheck-profile=cpu", "--ampcheck-mode=bf16", "-k", "speed"]
    reports = ["--ampcheck-json=out.json", "--benchmark-json=saved.json"]
    pytester.runpytest_subprocess("--ampcheck=model.py", *choice, *reports).assert_outcomes(
        xfailed=1
    )
    [reported] = json.loads((pytester.path / "out.json").read_text())["results"]
    [saved] = json.loads((pytester.path / "saved.json").read_text())["benchmarks"]
    assert saved["name"] == "speed[cpu-bf16]"
    assert saved["extra_info"]["speedup"] == pytest.approx(reported["metrics"]["speedup"], 0.01)


def test_a_slow_emulated_step_is_estimated_and_never_runs_in_bf16_for_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("ampcheck.checks._costing.cpu_has_bf16", lambda: False)
    monkeypatch.setattr(emulation, "_extra_ms_a_flop", lambda is_convolution: 1.0)
    monkeypatch.setattr("ampcheck.numerics.measurements.time_in_turns", None)
    verdict = on_cpu(write_model(tmp_path), "speed")
    assert (verdict.outcome, verdict.evidence) == ("xfailed", "estimated")
    # The first layer's input needs no gradient.
    flops = 2 * 32 * (2 * 16 * 32 + 3 * 32 * 4)
    assert verdict.metrics["step_ms"] - verdict.metrics["baseline_step_ms"] == pytest.approx(flops)
    assert verdict.metrics["estimate_error"] == emulation.ERROR


@pytest.mark.parametrize("is_convolution", [False, True])
def test_the_pace_of_emulation_is_sampled_in_any_grad_mode_and_draws_nothing(is_convolution):
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert math.isfinite(emulation._extra_ms_a_flop.__wrapped__(is_convolution))
    assert torch.equal(before, torch.get_rng_state())


NOTING_MODES = """
    def compute_loss(model, batch):
        torch.modes_seen.append(torch._C._len_torch_dispatch_stack())
        torch.modes_seen.append(torch._C._len_torch_function_stack())
        return F.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16"])
def test_a_step_is_timed_under_no_mode(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(torch, "modes_seen", [], raising=False)
    source = ModuleSource(path=write_model(tmp_path, NOTING_MODES))
    executor = Module(source, Settings(), tmp_path, lambda text: None)
    times = executor.drive(find_profile("cpu"), MODES[mode], Stopwatch(rounds=3), None)
    assert len(times) == 3
    assert torch.modes_seen == [0, 0] * 5  # Two warm-ups, and the three rounds.


def test_fp32_is_estimated_where_the_code_makes_16_bit_tensors_by_itself(tmp_path):
    loss = "def compute_loss(model, batch): return model(batch[0]).half().float().mean()"
    with virtual_gpu("t4"):
        own_casts = examine(write_model(tmp_path, loss), "fp32", "detected", ["memory", "speed"])
        plain = examine(write_model(tmp_path), "fp32", "detected", ["memory", "speed"])
    assert [verdict.evidence for verdict in own_casts.values()] == ["estimated"] * 2
    assert [verdict.evidence for verdict in plain.values()] == ["measured"] * 2
