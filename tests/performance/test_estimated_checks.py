"""`memory`, `speed` and `tensor_cores` on GPUs that are not there."""

from importlib.util import find_spec

import pytest
import torch
from checking import by_test, examine, marked_lines, write_model

import ampcheck
from ampcheck.performance.advice import gain_text

CHECKS = ("memory", "speed", "tensor_cores")

WIDE = """
    def make_model():
        with torch.device("meta"):
            return nn.Sequential(nn.Linear(16, 2048), nn.Linear(2048, 2048), nn.Linear(2048, OUT))

    OUT = 8
    AMPCHECK = {"batch_size": 16384}
"""
HALF_OUTSIDE_AUTOCAST = (
    WIDE
    + """
    def train_step(model, batch, optimizer, scaler):
        hidden = model[:2](batch[0])  # fault
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model[2](hidden), batch[1])
        return finish(loss, optimizer, scaler)
"""
)


def convolutions(layer, channels, dims, extra=""):
    return f"""
        def make_model():
            layers = [nn.{layer}({channels}, {channels}, 3, padding=1{extra}) for _ in range(3)]
            return nn.Sequential(*layers).to(memory_format=LAYOUT)

        def make_data():
            return [torch.randn(2, {channels}, *[32] * {dims}).contiguous(memory_format=LAYOUT)]

        def compute_loss(model, batch):
            return model(batch).square().sum()  # Its gradient has the layout of the result.

        LAYOUT = torch.channels_last if FIXED else torch.contiguous_format
        AMPCHECK = {{"batch_size": {2048 if dims == 2 else 32}}}
    """


@pytest.fixture
def check(tmp_path):
    def check(changes="", profile="a100", mode="fp16", fixed=False, **settings):
        return examine(write_model(tmp_path, changes, fixed), mode, profile, CHECKS, **settings)

    return check


def outcomes(verdicts):
    return [verdict.outcome for verdict in verdicts.values()]


def finding(verdict, code):
    [found] = [finding for finding in verdict.findings if finding.code == code]
    return found


def test_a_large_step_passes_with_labelled_estimates(check):
    verdicts = check(WIDE, "t4")
    memory, speed, tensor_cores = (verdict.metrics for verdict in verdicts.values())
    assert outcomes(verdicts) == ["passed"] * 3
    assert {verdict.evidence for verdict in verdicts.values()} == {"estimated"}
    assert "±" in verdicts["memory"].reason and "±" in verdicts["speed"].reason
    assert memory["peak_mib"] < memory["baseline_peak_mib"]
    assert memory["peak_mib"] < memory["device_mib"]
    assert 16384 < memory["baseline_max_batch"] < memory["max_batch"]
    assert speed["speedup"] == pytest.approx(speed["baseline_step_ms"] / speed["step_ms"])
    assert 2 < speed["speedup"] < 65 / 8.14
    assert tensor_cores["tensor_core_share"] == 1


def test_fp16_without_tensor_cores_is_xfailed_and_still_saves_memory(tmp_path):
    old = ("k80", "m60", "p100", "gtx1080ti", "gtx1660")
    path = write_model(tmp_path, WIDE)
    tests = by_test(ampcheck.check(path, profiles=old, modes="fp16", checks=CHECKS))
    for profile in old:
        verdicts = {name: tests[f"{name}[{profile}-fp16]"] for name in CHECKS}
        assert outcomes(verdicts) == ["passed", "xfailed", "xfailed"]
        assert "no Tensor Cores" in verdicts["speed"].reason
        assert 0.8 < verdicts["speed"].metrics["speedup"] < 1.2
        memory = verdicts["memory"].metrics
        assert memory["peak_mib"] < memory["baseline_peak_mib"]


def test_conv3d_is_xfailed_only_with_the_old_cudnn(check):
    old, new = (check(convolutions("Conv3d", 32, 3), name) for name in ("v100_cudnn7", "v100"))
    assert (outcomes(old), outcomes(new)) == (["passed", "xfailed", "xfailed"], ["passed"] * 3)
    assert "7.6.3" in old["speed"].reason and "7.6.3" in old["tensor_cores"].reason


def test_a_small_step_is_xfailed_with_a_batch_that_does_pay(check):
    small = check(WIDE, batch_size=8)["speed"]
    assert small.outcome == "xfailed" and small.metrics["speedup"] < 1
    batch = int(small.reason.partition("from batch ")[2].split()[0].replace(",", ""))
    assert check(WIDE, batch_size=batch)["speed"].outcome == "passed"
    assert check(WIDE, batch_size=batch // 2)["speed"].metrics["speedup"] < 1.1


def test_fp32_reports_metrics_and_expects_no_gain(check):
    verdicts = check(convolutions("Conv2d", 64, 2), mode="fp32")
    assert outcomes(verdicts) == ["passed", "passed", "skipped"]
    assert verdicts["speed"].metrics["speedup"] < 1  # The baseline's convolutions use TF32.


def test_the_users_own_tf32_switch_belongs_to_the_baseline(check):
    plain = check(WIDE)["speed"].metrics
    with_tf32 = check(WIDE + "    torch.set_float32_matmul_precision('high')")["speed"].metrics
    assert with_tf32["baseline_step_ms"] < plain["baseline_step_ms"] / 3
    assert torch.get_float32_matmul_precision() == "highest"


def test_work_outside_autocast_fails_with_its_layer_and_line(tmp_path):
    path = write_model(tmp_path, HALF_OUTSIDE_AUTOCAST)
    verdict = examine(path, checks=["tensor_cores"])["tensor_cores"]
    cause = verdict.findings[0]
    assert (verdict.outcome, cause.code, cause.module) == ("failed", "full-precision-matmul", "1")
    assert cause.line in marked_lines(path) and "estimated gain" in cause.fix


def test_on_a_default_gpu_only_the_users_own_limit_fails(tmp_path):
    path = write_model(tmp_path, HALF_OUTSIDE_AUTOCAST)
    limits = {"min_speedup": 2, "min_tensor_core_share": 0.5, "max_memory_mib": 100}
    for settings, outcome, severity in ({}, "passed", "warning"), (limits, "failed", "error"):
        report = ampcheck.check(path, modes="fp16", checks=CHECKS, batch_size=2**21, **settings)
        verdicts = {name: by_test(report)[f"{name}[t4-fp16]"] for name in CHECKS}
        assert outcomes(verdicts) == [outcome, "skipped", outcome]
        assert "does not fit" in verdicts["speed"].reason
        assert verdicts["memory"].findings[0].severity == severity
        assert verdicts["tensor_cores"].findings[0].severity == severity


def test_a_limit_fails_only_beyond_the_estimates_error(check):
    memory, speed, _ = (verdict.metrics for verdict in check(WIDE).values())
    ratio = memory["peak_mib"] / memory["baseline_peak_mib"]
    for excess, outcome in (1.02, "passed"), (1.3, "failed"):
        verdicts = check(
            WIDE,
            max_memory_mib=memory["peak_mib"] / excess,
            max_memory_ratio=ratio / excess,
            min_speedup=speed["speedup"] * excess,
        )
        assert outcomes(verdicts)[:2] == [outcome] * 2
        assert [f.code for f in verdicts["memory"].findings] == ["memory-limit", "memory-ratio"]
        assert verdicts["speed"].findings[0].code == "no-speedup"


def test_seven_billion_parameters_on_the_meta_device(check):
    verdicts = check("""
        def make_model():
            with torch.device("meta"):
                layers = [nn.Linear(16384, 16384, bias=False) for _ in range(26)]
                return nn.Sequential(nn.Linear(16, 16384), *layers)
    """)
    memory = verdicts["memory"]
    assert (memory.outcome, memory.findings[0].code) == ("failed", "out-of-memory")
    # Weights, gradients, AdamW's two moments, and the square roots that its foreach step makes.
    assert memory.metrics["peak_mib"] == pytest.approx(26 * 1024 * 5, rel=0.01)
    assert memory.metrics["max_batch"] == 0
    assert verdicts["speed"].metrics["step_ms"] > 0


def test_a_meta_model_that_branches_on_values_is_estimated_with_a_warning(check):
    branching = """
    def compute_loss(model, batch):
        scores = model(batch[0])
        assert scores.isfinite().all()
        return scores[scores > 0].sum()
    """
    verdict = check(WIDE + branching)["memory"]
    assert finding(verdict, "data-dependent-step").severity == "warning"


def test_30_channels_warn_today_and_fail_on_old_libraries(check):
    today, old = (
        check(convolutions("Conv2d", 30, 2), name)["tensor_cores"]
        for name in ("v100", "v100_cudnn7")
    )
    assert (today.outcome, old.outcome) == ("passed", "failed")
    for verdict in today, old:
        assert verdict.findings[0].code == "unaligned-dimension"
        assert "30 to 32" in verdict.findings[0].fix and "under 1%" not in verdict.findings[0].fix


def test_the_gain_from_padding_a_vocabulary_is_what_padding_gives(check):
    odd, padded = (check(WIDE + f"    OUT = {size}") for size in (50257, 50264))
    advice = finding(odd["tensor_cores"], "unaligned-dimension")
    gain = odd["speed"].metrics["step_ms"] / padded["speed"].metrics["step_ms"]
    assert (advice.module, advice.fix) == ("2", f"Raise 50257 to 50264 ({gain_text(gain)}).")
    assert padded["tensor_cores"].findings == ()


def test_channels_last_is_advised_until_it_is_used(check):
    first, last = (check(convolutions("Conv2d", 64, 2), fixed=f)["speed"] for f in (False, True))
    gain = first.metrics["step_ms"] / last.metrics["step_ms"]
    advised = int(finding(first, "channels-first").fix.rpartition(" ")[2].rstrip("%)."))
    assert advised == pytest.approx(100 * (gain - 1), abs=5)
    assert "channels-first" not in [finding.code for finding in last.findings]


def test_a_larger_batch_is_advised_where_fixed_costs_matter(check):
    verdict = check(WIDE, "t4", batch_size=2048)["speed"]
    assert "estimated gain" in finding(verdict, "small-batch").fix


def test_depthwise_work_is_nothing_that_the_user_can_fix(check):
    verdict = check(convolutions("Conv2d", 64, 2, ", groups=64"))["tensor_cores"]
    assert (verdict.outcome, verdict.findings[0].code) == ("xfailed", "no-tensor-core-kernel")


def test_a_slow_loader_is_named(check):
    loader = """
    def make_data():
        import time
        while True:
            time.sleep(0.002)
            yield torch.randn(32, 16), torch.zeros(32, dtype=torch.long)
    """
    verdict = check(WIDE + loader)["speed"]
    assert verdict.metrics["loader_ms"] >= 2 * 16384 / 32
    assert "AMP cannot help" in finding(verdict, "slow-data-loader").message


def test_a_step_written_for_bf16_is_estimated_in_fp16_only_on_request(tmp_path):
    step = """
        def train_step(model, batch, optimizer, scaler):
            with torch.autocast("cuda", torch.bfloat16):
                loss = compute_loss(model, batch)
            loss.backward()
            optimizer.step()
            return loss
    """
    test = f"{write_model(tmp_path, step)}::memory[a100-fp16]"
    verdicts = [ampcheck.check(test, profiles="a100", modes=m).results[0] for m in (None, "fp16")]
    assert [verdict.outcome for verdict in verdicts] == ["skipped", "passed"]


def test_an_op_without_a_rule_is_listed(check):
    loss = "def compute_loss(model, batch): return torch.linalg.svdvals(model(batch[0]).float())[0]"
    assert "_linalg_svd" in finding(check(loss)["speed"], "unpriced-op").message


def test_an_unclear_batch_dimension_matters_only_with_batch_size(check):
    data = "def make_data(): return [(torch.randn(32, 16), torch.zeros(32).long(), torch.ones(4))]"
    assert check(data)["memory"].metrics["max_batch"] is None
    refusal = check(data, batch_size=64)["memory"]
    assert refusal.outcome == "error"
    assert "(32, 16), (32,), (4,)" in refusal.reason and "Put the batch first" in refusal.reason


def test_a_data_loader_shows_the_batch_dimension_of_time_major_data(check):
    verdict = check(
        """
        def make_data():
            def collate(rows):
                return torch.stack(rows, dim=1)
            return torch.utils.data.DataLoader(torch.randn(12, 5, 16), 3, collate_fn=collate)

        def compute_loss(model, batch):
            assert len(batch) == 5
            return model(batch).sum()
        """,
        batch_size=300,
    )["tensor_cores"]
    assert verdict.metrics["gflop"] == 2 * 1500 * (2 * 16 * 32 + 3 * 32 * 4) / 1e9


@pytest.mark.parametrize(
    ("loss", "outcome", "reason"),
    [
        ("model(x[:, 1:]).sum()", "error", "fails in plain FP32 too"),
        ("model(x).view(128).sum()", "error", "not at batch_size 64"),
    ],
)
def test_a_step_that_raises(check, loss, outcome, reason):
    code = f"def compute_loss(model, batch):\n    x = batch[0]\n    return {loss}"
    for verdict in check(code, batch_size=64).values():
        assert verdict.outcome == outcome
        assert reason in verdict.reason and "model.py:" in verdict.reason


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        ("F.binary_cross_entropy(model(x).sigmoid(), x[:, :4].sigmoid())", "banned-op"),
        ("(model(x) * torch.ones(4)).sum()", "device-mismatch"),
    ],
)
def test_a_fault_that_blocks_a_check_is_told_by_runs_or_else_by_that_check(tmp_path, loss, code):
    step = f"def compute_loss(model, batch):\n    x = batch[0]\n    return {loss}  # fault"
    path = write_model(tmp_path, step)
    for verdict in examine(path, checks=CHECKS, batch_size=64).values():
        assert (verdict.outcome, verdict.findings[0].code) == ("failed", code)
        assert verdict.findings[0].line in marked_lines(path)
    _, *blocked = examine(path, checks=["runs", *CHECKS], batch_size=64).values()
    assert [(v.outcome, "`runs`" in v.reason) for v in blocked] == [("skipped", True)] * 3


def test_four_bit_layers_are_priced_as_unpacking_and_a_matmul(check):
    if find_spec("bitsandbytes") is None:
        pytest.skip("needs bitsandbytes")
    quantized = """
        import bitsandbytes as bnb

        def make_model():
            frozen = bnb.nn.Linear4bit(512, 512, bias=False, compute_dtype=torch.bfloat16)
            return nn.Sequential(nn.Linear(16, 512), frozen.requires_grad_(False))
    """
    verdict = check(quantized, mode="bf16")["tensor_cores"]
    assert "unpriced-op" not in [found.code for found in verdict.findings]
    # Two products for each layer: the first has no input's gradient, and the second no weight's.
    assert verdict.metrics["gflop"] == 2 * 32 * 2 * (16 * 512 + 512 * 512) / 1e9
